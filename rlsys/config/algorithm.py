"""The `algorithm` section: its settings, its presets, and which options belong to which part."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlsys.config.options import option
from rlsys.errors import InputError

ADVANTAGES = ("group_normalized", "group_centered", "leave_one_out", "group_balanced", "gae", "supervised")
SURROGATES = ("clipped", "rec", "cispo", "sapo")
REFERENCE_KEY = "algorithm.reference.model"

_REC = {"advantage": "group_centered", "surrogate": "rec", "reduction": "token"}
_JSD = {"reference": {"beta": 0.04}}

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _JSD,
    "dr_grpo": {"advantage": "group_centered", "reduction": "constant"},
    "gspo": {"ratio": "trajectory"},
    "rloo": {"advantage": "leave_one_out", "reduction": "constant"},
    "dapo": {"reduction": "token", "clip_high": 0.28, "overlong_share": 0.2},
    "cispo": {"surrogate": "cispo", "reduction": "token"},
    "sapo": {"surrogate": "sapo"},
    "reinforce_pp": {"advantage": "group_centered", "standardize_batch": True},
    "gdpo": {"separate_rewards": True, "standardize_batch": True},
    "ppo": {"advantage": "gae", "reduction": "token", "value_clip": 0.2, **_JSD},
    "reinforce": _REC,
    "rec": {**_REC, "clip_mode": "one-side"},
    "opmd": {**_REC, "regularizer": "k2", "regularizer_coef": 0.1},
    "asymre": {**_REC, "regularizer": "forward-kl", "regularizer_coef": 0.1},
    "red_weight": {**_REC, "weight": "advantage"},
    "red_drop": {**_REC, "advantage": "group_balanced"},
    "distill": {"reduction": "token", "reference": {"divergence": "reverse_kl", "beta": 1.0}},
    "sft": {**_REC, "advantage": "supervised"},
}
# What a preset gives to the section `rollout`.
ROLLOUT_PRESETS: dict[str, dict[str, Any]] = {"dapo": {"tie_retries": 3}}

# The options that a choice reads, with their defaults. Under a choice that does not list one, it must be null.
OPTIONS_BY_CHOICE: dict[tuple[str, str], dict[str, Any]] = {
    ("surrogate", "clipped"): {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": None, "ratio": "factor"},
    ("surrogate", "rec"): {
        "clip_mode": "none",
        "weight": "none",
        "regularizer": "none",
        "regularizer_coef": 0.0,
        "temp": 1.0,
        "epsilon_low": 0.2,
        "epsilon_high": 0.2,
        "epsilon_low_prime": 0.6,
        "epsilon_high_prime": 2.0,
    },
    ("surrogate", "cispo"): {"ratio_cap": 5.0},
    ("surrogate", "sapo"): {"tau_positive": 1.0, "tau_negative": 1.05},
    ("advantage", "gae"): {"gamma": 1.0, "gae_lambda": 1.0, "value_coef": 0.5, "value_clip": None, "value_lr": "auto"},
}
# The defaults with `ratio: trajectory`, from GSPO's paper. A mean of log-ratios almost never leaves a band of 0.2.
_GSPO_CLIPS = {"clip_low": 3e-4, "clip_high": 4e-4}


@dataclass
class ReferenceConfig:
    """The penalty for diverging from the reference model."""

    # A model is recognised by content, so its path may change.
    model: str | None = option(
        None,
        "A hub name or folder, with the policy's tokens; `distill`'s teacher. null: `model.path`, or with `run.from` "
        "that run's reference.",
        may_change=True,
    )
    divergence: Literal["jsd", "reverse_kl", "forward_kl", "k1", "k2", "k3"] = option(
        "jsd", "From the reference. `reverse_kl` is KL(policy, reference); k1 to k3 estimate it from the samples."
    )
    beta: float = option(0.0, "The divergence's weight. With 0, no reference actor starts.", at_least=0)
    payload: Literal["auto", "logits", "hidden"] = option(
        "auto", "How whole distributions travel; `auto` sends hidden states above 8,192 classes.", may_change=True
    )


@dataclass
class AlgorithmConfig:
    """The objective: an advantage, a surrogate, a reduction, and their options."""

    name: str = option("grpo", "A preset. Any key beside it overrides just that key.")
    advantage: str = option("group_normalized", f"One of {', '.join(ADVANTAGES)}, or your own `file.py:function`.")
    surrogate: str = option("clipped", f"One of {', '.join(SURROGATES)}, or your own `file.py:function`.")
    advantage_args: dict[str, Any] = option(dict, "Keyword arguments for your own advantage function.")
    surrogate_args: dict[str, Any] = option(dict, "Keyword arguments for your own surrogate function.")
    timeout: float = option(
        30.0, "Seconds that your own advantage function may take for a group.", above=0, may_change=True
    )
    reduction: Literal["trajectory", "token", "constant"] = option(
        "trajectory", "Mean by trajectory, mean over all steps, or sum over trajectories x `max_new_tokens`."
    )
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    entropy_coef: float = option(0.0, "The weight of an entropy bonus.", at_least=0)
    importance_cap: int | float | Literal["auto"] | None = option(
        "auto",
        "Weigh by learner/sampler probability, cut off at this. `auto`: 2 in decoupled streaming, and for "
        "sampling with bf16 or vLLM, else off. null: off.",
        at_least=1,
    )
    importance_band: list[float] | None = option(
        None, "In place of the cap, `[low, high]`: a weight outside this range becomes 0."
    )
    importance_level: Literal["factor", "trajectory"] = option(
        "factor", "Whether that weight is each factor's own, or the product over its trajectory."
    )
    separate_rewards: bool = option(False, "Take the advantage of each reward alone, and add those with their weights.")
    standardize_batch: bool = option(False, "Give the advantages of a whole batch a mean of 0 and a deviation of 1.")
    overlong_share: float = option(
        0.0, "Over this last share of the token limit, a penalty falls from 0 to -1.", at_least=0, at_most=1
    )
    skip_truncated: bool = option(False, "Leave truncated completions out of the advantages and the loss.")
    mini_batches: int = option(1, "Updates in one pass over a batch, each on its share of the groups.", at_least=1)
    epochs: int = option(1, "Passes over a batch.", at_least=1)

    clip_low: float | None = option(None, "The ratio is clipped below 1 minus this.", at_least=0, below=1)
    clip_high: float | None = option(None, "The ratio is clipped above 1 plus this.", at_least=0)
    dual_clip: float | None = option(None, "With a negative advantage, the ratio counts up to this.", above=1)
    ratio: Literal["factor", "trajectory"] | None = option(
        None, "One ratio a factor, or one a trajectory (GSPO), which also takes `gspo`'s default clips."
    )

    clip_mode: Literal["none", "one-side", "two-side", "ring"] | None = option(None, "Which factors are masked.")
    weight: Literal["none", "importance_sampling", "advantage"] | None = option(None, "What weighs each factor.")
    regularizer: Literal["none", "k2", "forward-kl"] | None = option(None, "A pull towards the old policy.")
    regularizer_coef: float | None = option(None, "The regulariser's weight.", at_least=0)
    temp: float | None = option(None, "The `advantage` weight is exp(A / temp).", above=0)
    epsilon_low: float | None = option(None, "The band starts at 1 minus this.", above=0, at_most=1)
    epsilon_high: float | None = option(None, "The band ends at 1 plus this.", above=0)
    epsilon_low_prime: float | None = option(None, "The ring's lower part ends at 1 minus this.", above=0, at_most=1)
    epsilon_high_prime: float | None = option(None, "The ring's upper part starts at 1 plus this.", above=0)

    ratio_cap: float | None = option(None, "The ratio that weighs a factor counts up to this.", at_least=1)
    tau_positive: float | None = option(None, "How fast the gradient fades where the advantage is above 0.", above=0)
    tau_negative: float | None = option(None, "The same where it is not.", above=0)

    gamma: float | None = option(None, "The discount.", at_least=0, at_most=1)
    gae_lambda: float | None = option(None, "GAE's lambda.", at_least=0, at_most=1)
    value_coef: float | None = option(None, "The value loss's weight.", at_least=0)
    value_clip: float | None = option(None, "How far a value may move in one batch; null for no limit.", above=0)
    value_lr: int | float | Literal["auto", "policy"] | None = option(
        None, "The value head's peak learning rate. `auto`: 0.1 / its width. `policy`: `optimizer.lr`.", at_least=0
    )

    @property
    def supervised(self) -> bool:
        """Whether the steps come from the data, each with an advantage of 1."""
        return self.advantage == "supervised"

    @property
    def has_own_advantage(self) -> bool:
        """Whether the advantage is a function of the user's."""
        return ":" in self.advantage

    @property
    def distills(self) -> bool:
        """Whether the reference is a teacher, so that the job needs no reward."""
        return self.name == "distill"

    @property
    def has_regularizer(self) -> bool:
        return self.regularizer not in (None, "none")

    @property
    def holds_to_sampler(self) -> bool:
        """Whether it has REC's mask or pull, which bound the distance from the sampler, and so need that ratio."""
        return self.clip_mode not in (None, "none") or self.regularizer == "k2"

    def options_of(self, part: str) -> dict[str, Any]:
        """Returns the keyword arguments of the chosen function. `part` is "advantage" or "surrogate"."""
        options = OPTIONS_BY_CHOICE.get((part, getattr(self, part)))
        return getattr(self, f"{part}_args") if options is None else {key: getattr(self, key) for key in options}


def preset_for(user_keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the preset named in the user's `algorithm` keys, without the options of any part that they replace."""
    name = user_keys.get("name", "grpo")
    if not isinstance(name, str) or name not in PRESETS:
        raise InputError(f"algorithm.name: no preset {name!r}; choose from {', '.join(PRESETS)}")
    preset = dict(PRESETS[name])
    for (part, choice), options in OPTIONS_BY_CHOICE.items():
        dropped = options.keys() - OPTIONS_BY_CHOICE.get((part, str(user_keys.get(part, choice))), {}).keys()
        preset = {key: value for key, value in preset.items() if key not in dropped}
    return preset


def complete_algorithm(algorithm: AlgorithmConfig) -> None:
    """Fills in the defaults of the chosen advantage and surrogate. Raises InputError for an option of another one."""
    for part, built_in in (("advantage", ADVANTAGES), ("surrogate", SURROGATES)):
        chosen = getattr(algorithm, part)
        if chosen not in built_in and ":" not in chosen:
            raise InputError(f"algorithm.{part}: {chosen!r} is not one of {', '.join(built_in)}, nor file.py:function")
        if chosen in built_in and getattr(algorithm, f"{part}_args"):
            raise InputError(f"algorithm.{part}_args: only your own function takes these, and {chosen} is built in")
    if algorithm.surrogate == "clipped" and algorithm.ratio == "trajectory":
        for key, clip in _GSPO_CLIPS.items():
            if getattr(algorithm, key) is None:
                setattr(algorithm, key, clip)
    for (part, choice), options in OPTIONS_BY_CHOICE.items():
        chosen = getattr(algorithm, part)
        for key, default in options.items():
            if chosen == choice and getattr(algorithm, key) is None:
                setattr(algorithm, key, default)
            elif getattr(algorithm, key) is not None and key not in OPTIONS_BY_CHOICE.get((part, chosen), ()):
                raise InputError(f"algorithm.{key}: belongs to the {part} {choice}, but the {part} is {chosen}")
