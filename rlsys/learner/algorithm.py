"""What the config's `algorithm` section selects (advantages, step weights, objective), and the learning rates."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlsys import objectives
from rlsys.config.algorithm import SURROGATES, AlgorithmConfig
from rlsys.config.schema import Config, OptimizerConfig
from rlsys.errors import InputError, RunError
from rlsys.utils.functions import describe_exception, load_function
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.tensors import seeded
from rlsys.utils.text import shown
from rlsys.utils.waiting import CallTimeout, call_within

_AUTO_IMPORTANCE_CAP = 2.0
# AdamW moves each weight by about its rate, so a value moves by about rate x width: 0.1 an update, whatever the model.
_AUTO_VALUE_STEP = 0.1
_CONTEXT = ("named_rewards", "batch_rewards")  # the parameters that an advantage may name beside its first


class Algorithm:
    """A run's advantage and surrogate functions, built in or the user's, bound to their options."""

    def __init__(self, config: Config) -> None:
        self.config = settings = config.algorithm
        self._seed = config.run.seed
        self._max_steps = config.rollout.max_new_tokens if config.kind.writes_text else None
        self._group_size = config.rollout.group_size
        self._most_steps = (self._max_steps or 0) * (config.env.max_turns if config.env.is_on else 1)
        self.reward_weights = {str(reward.name): reward.weight for reward in config.rewards}
        self.has_critic = settings.advantage == "gae"
        self._group_advantage: Callable[..., Tensor] | None = torch.ones_like if settings.supervised else None
        self._context: list[str] = []
        if config.rewards and not (self.has_critic or settings.supervised):
            self._group_advantage = _load_part(settings, "advantage", arguments=1)
            self._context = _context_of(self._group_advantage)
        self._surrogate = _load_part(settings, "surrogate", arguments=3)
        self._is_sampled = not (settings.supervised or config.rollout.searches)
        self._is_decoupled = config.is_decoupled
        self._objective = objectives.Objective(
            self._surrogate,
            beta=settings.reference.beta,
            entropy_coef=settings.entropy_coef,
            value_coef=settings.value_coef or 0.0,
            value_clip=settings.value_clip,
            divergence_in_advantage=settings.reference.divergence == "k1",
        )

    def objective(self, *, exact_logprobs: bool) -> objectives.Objective:
        """Returns a batch's objective. `exact_logprobs`: whether sampler and learner ran the same code in float32."""
        if band := self.config.importance_band:
            return replace(self._objective, importance_band=(band[0], band[1]))
        cap = self.config.importance_cap
        if cap == "auto":
            cap = _AUTO_IMPORTANCE_CAP if self._is_sampled and (self._is_decoupled or not exact_logprobs) else None
        return replace(self._objective, importance_cap=cap)

    @property
    def needs_advantage(self) -> bool:
        """Whether a trajectory with an advantage of 0 is sure to have no gradient."""
        settings = self.config
        regularized = settings.has_regularizer and bool(settings.regularizer_coef)
        other_terms = self.has_critic or regularized or settings.reference.beta or settings.entropy_coef
        return not other_terms and settings.surrogate in SURROGATES

    def overlong_penalty(self, steps: int) -> float:
        """Returns DAPO's penalty for a trajectory's length, which falls from 0 to -1 over the end of its limit."""
        stretch = math.floor(self.config.overlong_share * self._most_steps + 1e-9)  # in whole tokens
        return min(0.0, (self._most_steps - steps) / stretch - 1) if stretch else 0.0

    def advantages(
        self,
        rewards: Sequence[float],
        batch: int,
        slot: int,
        named_rewards: Mapping[str, Sequence[float | None]] | None = None,
        batch_rewards: Tensor | None = None,
    ) -> list[float]:
        """Returns the advantages for the rewards of group `slot` in `batch`. Raises RunError if the function fails.

        With a critic they are 0 here, and are estimated later for each step. The last two arguments are for a user's
        function that names them. Without those, this group stands for the batch, and its total for each reward.
        """
        if self._group_advantage is None or not rewards:
            return [0.0] * len(rewards)
        totals = _as_tensor(rewards)
        context: dict[str, Any] = {}
        if "named_rewards" in self._context:
            named = named_rewards or dict.fromkeys(self.reward_weights, rewards)
            context["named_rewards"] = {name: _as_tensor(scores) for name, scores in named.items()}
        if "batch_rewards" in self._context:
            context["batch_rewards"] = (totals if batch_rewards is None else batch_rewards).clone()
        with seeded(stream_seed(self._seed, Stream.ADVANTAGE, batch, slot)):  # an advantage may draw at random
            result = self._call("advantage", partial(self._group_advantage, totals, **context))
        if not isinstance(result, Tensor) or result.shape != (len(rewards),) or not result.isfinite().all():
            raise RunError(
                f"algorithm.advantage: must return a tensor of {len(rewards)} finite numbers, "
                f"but for the rewards {list(rewards)} it gave {shown(result)}"
            )
        return result.tolist()

    def step_weights(self, counts: Sequence[int]) -> list[float]:
        """Returns for each trajectory of an update, given its count of steps, the weight of one step in the loss."""
        if not counts:
            return []
        max_steps = self._max_steps or max(counts)  # all videos are equally long
        return objectives.step_weights(torch.tensor(counts), self.config.reduction, max_steps=max_steps).tolist()

    def try_user_functions(self) -> None:
        """Tries users' functions on a made-up group, so that a fault raises InputError before a model loads."""
        logprobs = torch.tensor([[-1.0], [-2.0]], requires_grad=True)
        targets = objectives.StepTargets(torch.tensor([1.0, -1.0]), torch.ones(2))
        objective = objectives.Objective(self._surrogate)
        try:
            self.advantages([float(member % 2) for member in range(self._group_size)], 0, 0)
            self._call("surrogate", lambda: objective.policy_loss(objectives.StepScores(logprobs), targets).backward())
        except RunError as error:
            raise InputError(str(error).replace(": ", ": a trial call failed: ", 1)) from None

    def _call(self, part: str, call: Callable[[], Any]) -> Any:
        """Calls the `advantage` or the `surrogate`. A user's gets a time limit, and its failure is one line."""
        name = getattr(self.config, part)
        if ":" not in name:
            return call()
        try:
            return call_within(self.config.timeout, call)
        except CallTimeout as error:
            raise RunError(f"algorithm.{part}: {name} {error} (algorithm.timeout)") from None
        except (Exception, SystemExit) as error:
            raise RunError(f"algorithm.{part}: {name} {describe_exception(error)}") from None


def _load_part(settings: AlgorithmConfig, part: str, arguments: int) -> Callable[..., Any]:
    """Returns the `advantage` or `surrogate` with its options bound, checked to take `arguments` tensors."""
    name = getattr(settings, part)
    function = load_function(name, f"algorithm.{part}") if ":" in name else getattr(objectives, name)
    options = dict(settings.options_of(part))
    if name == "clipped":
        del options["ratio"]  # it chooses the ratio that the surrogate is given
    try:
        context = _context_of(partial(function, **options)) if part == "advantage" else []
        inspect.signature(function).bind(*range(arguments), **options, **dict.fromkeys(context))
    except (TypeError, ValueError) as error:
        raise InputError(f"algorithm.{part}: cannot call {name} with {arguments} tensors: {error}") from None
    return partial(function, **options)


def _context_of(advantage: Any) -> list[str]:
    """Returns the parameters of `_CONTEXT` that an advantage names, and that its bound options have not filled."""
    later = list(inspect.signature(advantage.func).parameters)[1:]
    return [name for name in _CONTEXT if name in later and name not in advantage.keywords]


def _as_tensor(rewards: Sequence[float | None]) -> Tensor:
    return torch.tensor([math.nan if reward is None else reward for reward in rewards], dtype=torch.float64)


def learning_rate(config: OptimizerConfig, batch: int, total: int) -> float:
    """Returns the learning rate for `batch`, counted from 0, in a run of `total` batches.

    The warm-up reaches `lr` on its last batch. The decay would end one batch after the run.
    """
    if batch < config.warmup_steps:
        return config.lr * (batch + 1) / config.warmup_steps
    if config.decay == "constant":
        return config.lr
    progress = (batch - config.warmup_steps) / (total - config.warmup_steps)
    remaining = 1 - progress if config.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * remaining)


def value_learning_rate(config: Config, width: int, batch: int) -> float:
    """Returns the rate of a value head with `width` inputs: `algorithm.value_lr`, under the policy's schedule."""
    peak = config.algorithm.value_lr
    if peak == "auto":
        peak = _AUTO_VALUE_STEP / width
    elif peak == "policy":
        peak = config.optimizer.lr
    assert peak is not None
    return learning_rate(replace(config.optimizer, lr=peak), batch, config.run.steps)
