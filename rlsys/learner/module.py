"""The module that DeepSpeed wraps. All use of parameters happens inside its `forward`, as ZeRO-3 needs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlsys.config.schema import Config
from rlsys.model.compiling import compiled_score_logits
from rlsys.model.head import Head
from rlsys.model.policy import Policy
from rlsys.model.tree.packing import MicroBatch
from rlsys.objectives import Objective, Statistics, StepScores, StepTargets, sampled_divergence, score_logits
from rlsys.reference.payload import Payload, choose_payload
from rlsys.utils.tensors import to_tensor

Work = Callable[[str, Head, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class LossInputs:
    """What the loss needs about a micro-batch's steps of one kind, besides their logits."""

    choices: Tensor  # [steps, factors]
    targets: StepTargets
    reference: Tensor | None  # [steps, ...], as the payload has it
    scored_before: bool  # whether `targets.old_logprobs` come from an earlier pass of the learner, not the sampler


class LearnerModule(nn.Module):
    """The policy, with a value head if `critic`, and the loss on their outputs.

    With a `reference`, the learners run that themselves. It is the policy again where that has adapters to turn off.
    """

    def __init__(self, policy: Policy, reference: Policy | None, config: Config, *, critic: bool) -> None:
        super().__init__()
        self.policy = policy
        self.reference = reference
        self._needs_entropy = bool(config.algorithm.entropy_coef)
        self._temperature = config.rollout.temperature
        self._divergence = config.algorithm.reference.divergence
        heads = policy.heads()
        self.payloads = {kind: choose_payload(config, len(head.weight)) for kind, head in heads.items()}
        self._score_logits = compiled_score_logits if policy.compiles else score_logits
        self._reference_heads: dict[str, Head] = {}
        self.value_head = None
        if critic:
            weight = next(iter(heads.values())).weight
            self.value_head = nn.Linear(weight.shape[1], 1, device=weight.device, dtype=weight.dtype)
            # Zeros: every rank starts alike, and the first advantages are the plain returns.
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def set_reference_heads(self, heads: dict[str, dict[str, Any]]) -> None:
        """Keeps the heads from `ReferenceWorker.frozen_heads`, which turn its hidden states into logits."""
        for kind, fields in heads.items():
            tensors: dict[str, Any] = {
                name: to_tensor(fields[name]).clone() for name in ("weight", "bias") if fields[name] is not None
            }
            self._reference_heads[kind] = replace(Head(**fields), **tensors).to(self.policy.device)

    def forward(self, micro: MicroBatch, work: Work, of_reference: bool = False) -> Tensor:
        """Runs the policy, or else the reference, on a micro-batch. Returns the sum of `work` over the kinds of step.

        `work` takes the kind, its head, the head's inputs for the kind's steps, and any values of the critic.
        Every head runs, even one with no steps to score.
        """
        policy = self.policy
        if self.reference:  # only here are a sharded head's weights whole
            self._reference_heads = self.reference.heads(self._temperature)
            policy = self.reference if of_reference else policy
        is_base = of_reference and policy is self.policy
        with policy.adapters.disabled() if is_base and policy.adapters else nullcontext():
            hidden = policy(micro.tree, micro.link)
        results = []
        for kind, head in policy.heads(self._temperature).items():
            states = hidden[micro.nodes[kind]]
            values = None if self.value_head is None or of_reference else self.value_head(states)[:, 0].float()
            results.append(work(kind, head, policy.head_input(kind, states), values))
        if self.reference:
            self._reference_heads = {}
        return torch.stack(results).sum()

    def loss(
        self,
        objective: Objective,
        inputs_by_kind: dict[str, LossInputs],
        statistics: Statistics,
        kind: str,
        head: Head,
        hidden: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Returns the loss of one kind's steps. With three arguments bound, it is the `work` of `forward`."""
        inputs = inputs_by_kind[kind]

        def chunk_loss(rows: slice, logits: Tensor) -> Tensor:
            reference = None if inputs.reference is None else inputs.reference[rows]
            scores = self._score(kind, logits, inputs.choices[rows], reference)
            targets = inputs.targets.select(rows)
            learner_logprobs = targets.old_logprobs if inputs.scored_before else scores.logprobs.detach()
            assert learner_logprobs is not None and targets.sampler_logprobs is not None
            statistics.pool("policy/logprob_gap", (learner_logprobs - targets.sampler_logprobs).abs().mean(-1))
            statistics.pool("policy/logprob", learner_logprobs.mean(-1))
            statistics.pool(f"{kind}/logprob", learner_logprobs)
            return objective.policy_loss(scores, targets, statistics, kind)

        loss = head.loss(hidden, chunk_loss)
        return loss if values is None else loss + objective.critic_loss(values, inputs.targets, statistics)

    def _score(self, kind: str, logits: Tensor, choices: Tensor, reference: Tensor | None) -> StepScores:
        payload = self.payloads[kind]
        score = partial(self._score_logits, logits, choices, entropy=self._needs_entropy)
        if reference is None:
            return score()
        if payload is Payload.LOGPROBS:
            scores = score()
            divergence = sampled_divergence(scores.logprobs, reference, self._divergence)
            return StepScores(scores.logprobs, divergence, scores.entropy)
        if payload is Payload.HIDDEN:
            reference = self._reference_heads[kind].logits(reference)
        classes = reference.shape[-1]
        if classes == logits.shape[-1]:
            return score(reference_logits=reference, divergence=self._divergence)
        # The policy's head is padded further, and the divergence is over the classes that both have.
        shared = logits[..., :classes].contiguous(), torch.zeros_like(choices)
        on_shared = self._score_logits(*shared, reference_logits=reference, divergence=self._divergence)
        return replace(score(), divergence=on_shared.divergence)
