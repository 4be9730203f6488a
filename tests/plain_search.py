"""Memory and search written out plainly, sharing no code with rlsys: lists, no cache, one sequence at a time."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch


@dataclass
class Beam:
    score: float
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ended: bool = False
    origin: int = 0


def frame_prefix(scene, tokens, recent):
    """All that the next code sees, after the predicted `tokens`."""
    size = len(scene.anchor)
    t = 2 + len(tokens) // size
    frames = {1: list(scene.anchor)} | {k: tokens[(k - 2) * size : (k - 1) * size] for k in range(2, t + 1)}
    kept = [k for k in range(1, t) if k == 1 or k >= t - recent]
    return [*scene.context, *(x for k in kept for x in [*frames[k], *scene.actions[k]]), *frames[t]]


@torch.no_grad()
def next_logprobs(model, ids, classes=None, temperature=1.0):
    return (
        (model(torch.tensor([ids]), use_cache=False).logits[0, -1, :classes].double() / temperature)
        .log_softmax(-1)
        .tolist()
    )


def search(predict, steps, groups, beams, penalty=0.0, ends=(), shortest=0, frame=None, commit=False):
    """Returns each group's beams, best first; each frame's parents; and the smallest margin that decided anything."""
    state, parents, margin = [[Beam(0.0, origin=g * beams)] for g in range(groups)], [], float("inf")
    for step in range(steps):
        chosen = []
        for g in range(groups):
            options = [beam for beam in state[g] if beam.ended]
            for beam in (beam for beam in state[g] if not beam.ended):
                for token, logprob in enumerate(predict(beam.tokens)):
                    if token not in ends or step >= shortest:
                        score = beam.score + logprob - (penalty * chosen.count(token) / (g * beams) if g else 0)
                        options.append(
                            Beam(score, [*beam.tokens, token], [*beam.logprobs, logprob], token in ends, beam.origin)
                        )
            options.sort(key=lambda beam: -beam.score)
            margin = min([margin, *(a.score - b.score for a, b in pairwise(options[: beams + 1]))])
            state[g] = options[:beams]
            chosen += [beam.tokens[step] for beam in state[g] if len(beam.tokens) > step]
        if frame and (step + 1) % frame == 0:
            state = [group[:1] for group in state] if commit else state
            parents.append([beam.origin for group in state for beam in group])
            for g, group in enumerate(state):
                for b, beam in enumerate(group):
                    beam.origin = g * beams + b
    return state, parents, margin
