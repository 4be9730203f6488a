"""Grouped beam search and scoring, rlsys against the straightforward method: `python -m benchmarks.world_search`.

The geometry is the published one, with random weights, in float32 on the CPU. The straightforward search prefills
every beam's whole prefix for each frame, and reorders transformers' cache at each token. Its scoring runs each frame as
a sequence of its own.
"""

import argparse
from unittest.mock import patch

import numpy as np
import torch
import transformers

from benchmarks.common import apart, timed
from rlsys.config.schema import Config, ModelConfig, RolloutConfig
from rlsys.kinds.world.config import WorldConfig
from rlsys.model.loading import load_policy
from rlsys.model.tree.packing import Direction
from rlsys.objectives import score_logits
from rlsys.rollout.proposers.search import BeamSearch
from rlsys.rollout.worker import RolloutWorker
from rlsys.trajectory import VISUAL, Request, Scene

CODES, BINS, RECENT = 4375, 256, 6
GROUPS, BEAMS, PENALTY = 4, 2, 0.1
PUBLISHED = {"layers": 12, "width": 768, "context": 1280, "frame": 80, "action": 13, "horizon": 10}
NEAR_TIE = 1e-4


def write_model(folder, layers, width):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=9008, num_attention_heads=width // 64, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def make_scene(context, frame, action, horizon):
    rng = np.random.default_rng(0)
    actions = 2 * CODES + rng.integers(BINS, size=(horizon + 1, action))
    return Scene(CODES + rng.integers(CODES, size=context), rng.integers(CODES, size=frame), actions)


def plain_prefixes(scene, frames):
    """From [beams, frames so far, codes]."""
    t, fixed = frames.shape[1] + 2, torch.tensor([*scene.context, *scene.anchor, *scene.actions[1]])
    parts = [fixed.expand(len(frames), -1)]
    for k in range(max(2, t - RECENT), t):
        parts += [frames[:, k - 2], torch.tensor(scene.actions[k]).expand(len(frames), -1)]
    return torch.cat(parts, 1)


@torch.inference_mode()
def plain_search(model, scene):
    """Returns each position's parents and tokens, and the smallest margin among its choices."""
    size, head = len(scene.anchor), model.lm_head.weight[:CODES]
    scores = torch.tensor([0, *[-torch.inf] * (BEAMS - 1)], dtype=torch.float64).repeat(GROUPS, 1)
    history, choices = torch.empty(GROUPS * BEAMS, 0, dtype=torch.long), []
    for frame in range(scene.horizon):
        inputs, cache = plain_prefixes(scene, history.view(len(history), frame, size)), None
        for position in range(size):
            output = model.model(input_ids=inputs, past_key_values=cache, use_cache=True)
            logprobs = (output.last_hidden_state[:, -1] @ head.T).log_softmax(-1).double().view(GROUPS, BEAMS, CODES)
            picks, margin, counts = [], torch.inf, torch.zeros(CODES, dtype=torch.float64)
            for g in range(GROUPS):
                totals = scores[g, :, None] + logprobs[g] - PENALTY * counts / max(1, g * BEAMS)
                best = totals.flatten().topk(BEAMS + 1)
                scores[g], margin = best.values[:BEAMS], min(margin, float(-best.values.diff().max()))
                counts += torch.bincount(best.indices[:BEAMS] % CODES, minlength=CODES)
                picks.append(g * BEAMS * CODES + best.indices[:BEAMS])
            parents, tokens = torch.cat(picks) // CODES, torch.cat(picks) % CODES
            history, inputs, cache = (
                torch.cat([history[parents], tokens[:, None]], 1),
                tokens[:, None],
                output.past_key_values,
            )
            choices.append(((parents.tolist(), tokens.tolist()), margin))
            if position < size - 1:
                cache.reorder_cache(parents)
    return choices


def our_search(worker, scene):
    choices, choose = [], BeamSearch.choose

    def recording(*arguments):
        made = choose(*arguments)
        choices.append(tuple(part.tolist() for part in made[:2]))
        return made

    with patch.object(BeamSearch, "choose", recording):
        (group,) = worker.generate([Request(0, np.r_[scene.context, scene.anchor, scene.actions[1]], 0, scene)])
    return group, choices


def plain_scoring(model, scene, codes):
    """The mean log-probability of [candidates, frames, codes], with its backward pass."""
    total = 0.0
    for frame in range(codes.shape[1]):
        for own in codes.split(1):
            ids = torch.cat([plain_prefixes(scene, own[:, :frame]), own[:, frame, :-1]], 1)
            hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state[0, -codes.shape[2] :]
            logits = hidden @ model.lm_head.weight[:CODES].T
            loss = torch.nn.functional.cross_entropy(logits, own[0, frame], reduction="sum") / codes.numel()
            loss.backward()
            total += loss.item()
    return total


def our_scoring(policy, group, budget):
    packed, total = policy.pack(group.trajectories, budget), 0.0
    losses = {}
    for direction, micro in packed.schedule():
        if direction is Direction.BACKWARD:
            losses.pop(micro).backward()
            micro.link.release()
            continue
        choices = packed.tables[VISUAL].choices[micro.rows[VISUAL]]

        def chunk_loss(rows, logits, choices=choices):
            return -score_logits(logits, choices[rows]).logprobs.sum() / len(packed.tables[VISUAL])

        losses[micro] = policy.heads()[VISUAL].loss(policy(micro.tree, micro.link)[micro.nodes[VISUAL]], chunk_loss)
        total += losses[micro].item()
    return total


def start(folder, layers, width):
    write_model(folder, layers, width)
    config = Config(
        model=ModelConfig(str(folder), "world", "fp32"),
        world=WorldConfig(frame_codes=CODES, context_codes=CODES, action_bins=BINS, recent=RECENT),
        rollout=RolloutConfig(proposer="grouped_beam", group_size=GROUPS, beams=BEAMS, diversity_penalty=PENALTY),
    )
    return config, transformers.LlamaForCausalLM.from_pretrained(folder, attn_implementation="sdpa")


def compare_searches(scratch, layers, width, **geometry):
    """rlsys searches before and after its peer, as a machine's speed drifts."""
    config, stock = start(scratch, layers, width)
    worker = RolloutWorker(config, pixels=False)
    # The allocator grows, and the kernels are chosen, on a short rehearsal.
    scene, short = make_scene(**geometry), make_scene(**geometry | {"frame": 2, "horizon": 1})
    our_search(worker, short), plain_search(stock, short)
    (_, ours), before = timed(our_search, worker, scene)
    theirs, plain = timed(plain_search, stock, scene)
    _, after = timed(our_search, worker, scene)
    differ = [at for at, (own, (other, _)) in enumerate(zip(ours, theirs, strict=True)) if own != other]
    assert not differ or theirs[differ[0]][1] < NEAR_TIE, f"the searches part at position {differ[0]}"
    return (
        f"search: rlsys {before:.0f} and {after:.0f} s, straightforward {plain:.0f} s, ratio "
        f"{2 * plain / (before + after):.2f}; the same choices at {[*differ, len(ours)][0]} of {len(ours)} positions"
    )


def compare_scoring(scratch, layers, width, **geometry):
    config, stock = start(scratch, layers, width)
    scene, policy = make_scene(**geometry), load_policy(config)
    group, _ = our_search(RolloutWorker(config, pixels=False), scene)
    codes = torch.tensor([t.ids(VISUAL) for t in group.trajectories]).view(GROUPS, scene.horizon, -1)
    our_loss, scoring = timed(our_scoring, policy, group, config.model.micro_batch_tokens)
    their_loss, plain = timed(plain_scoring, stock, scene, codes)
    ours, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (policy, stock))
    error = float((ours - theirs).norm() / theirs.norm())
    assert abs(our_loss - their_loss) < 1e-4 and error < 1e-3, (our_loss, their_loss, error)
    return (
        f"scoring: rlsys {scoring:.0f} s, straightforward {plain:.0f} s, ratio {plain / scoring:.2f}; "
        f"the gradients differ by {error:.1e} of their norm"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scoring", action="store_true", help="score the videos, with backward, in place of searching")
    for name, default in PUBLISHED.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = vars(parser.parse_args())
    print(apart(compare_scoring if arguments.pop("scoring") else compare_searches, **arguments))


if __name__ == "__main__":
    main()
