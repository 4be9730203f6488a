"""A job's settings, each with its default, its limits and its doc line. docs/config.md is generated from them."""

from dataclasses import InitVar, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlsys.config.algorithm import AlgorithmConfig
from rlsys.config.cluster import ClusterConfig, ReferenceRoleConfig
from rlsys.config.data import DataConfig, SourceConfig
from rlsys.config.options import REQUIRED, Amount, option
from rlsys.config.run import RunConfig
from rlsys.kinds import KINDS, kind_of
from rlsys.kinds.interleaved.config import InterleavedConfig
from rlsys.kinds.world.config import WorldConfig
from rlsys.utils.given_objects import GivenObjects
from rlsys.utils.model_files import locate_model

if TYPE_CHECKING:
    from rlsys.kinds.base import Kind

    KindName = str
else:
    KindName = Literal["auto", *KINDS]


_A_WEEK = 7 * 24 * 3600.0


@dataclass
class ModelConfig:
    """`model`: the policy, and how it is computed."""

    # A model is recognised by content, so its path may change.
    path: str = option(REQUIRED, "A hub name, or a folder with safetensors weights.", may_change=True)
    kind: KindName = option(
        "auto", "What the policy reads and makes. `auto` goes by the model's folder, and by the sections that are set."
    )
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "The compute type. `auto` is bf16 on hardware that has it (on a CPU, from a width of 512), else fp32; a run "
        "keeps what it began in. Master weights are always float32.",
    )
    micro_batch_tokens: int = option(
        4096,
        "Tokens in one forward pass; a shared prefix counts once. Lower it to save memory.",
        at_least=1,
        may_change=True,
    )
    activation_checkpointing: bool = option(
        False, "Recompute each layer in the backward pass, to save memory.", may_change=True
    )
    share_prefixes: bool = option(
        True, "Compute shared prefixes once. Off runs separate sequences on the model's own attention.", may_change=True
    )
    compile: bool = option(
        True,
        "Compile the layers, the head's scores and attention. On a CPU, this applies from a width of 512, where there "
        "is a C++ compiler.",
        may_change=True,
    )
    train_vision: bool = option(False, "Train a vision-language model's tower too: its encoder and projection.")
    image_processor: dict[str, Any] = option(dict, "Settings of its image processor, as `do_image_splitting: false`.")
    revisions: dict[str, str] = option(
        dict,
        "A branch, tag or commit by hub name, for the policy and reward models. A run keeps the commits of its start.",
        may_change=True,
    )

    def folder(self) -> Path:
        """Returns the folder with the model's files. A hub model that is not in the cache is fetched first."""
        return locate_model(self.path, "model.path", self.revisions)


@dataclass
class LoraConfig:
    """`lora`: the adapters that are trained in place of the whole model."""

    rank: int = option(0, "The adapters' rank. 0 trains the whole model.", at_least=0, at_most=512)
    alpha: float = option(32.0, "An adapter's output is scaled by alpha / rank.", above=0)
    targets: list[str] = option(list, "Names of linear layers, such as `q_proj`. By default all but the head.")
    experts: bool | None = option(
        None, "Adapt the experts of a mixture too. null: yes, unless `targets` is set or the run began without."
    )
    start: str | None = option(
        None, "The peft adapter that training goes on with. One as `model.path` sets this section.", may_change=True
    )


@dataclass
class RewardConfig:
    """One entry of `rewards`."""

    fn: str = option(REQUIRED, "A built-in's name, `file.py:function`, `module:function` or a URL.")
    weight: float = option(1.0, "Its factor in the sum of the rewards. 0 only logs it.")
    name: str | None = option(None, "Its name in the metrics; by default the function's.")
    args: dict[str, Any] = option(dict, "Further keyword arguments for the function.")
    timeout: float = option(300.0, "Seconds that it may take for each group.", above=0, may_change=True)
    max_failed: float = option(
        0.0, "The share of a step's trajectories for which it may fail.", at_least=0, at_most=1, may_change=True
    )
    model: str | None = option(None, "With `fn: reward_model`, its hub name or folder.", may_change=True)
    source: str | None = option(None, "The source in whose `rewards` it was written, and which alone it scores.")

    @property
    def role(self) -> str:
        """The role whose workers compute this reward."""
        return "reward_model" if self.model else "reward"


@dataclass
class EnvConfig:
    """`env`: the agent, the environment or the tools of episodes with several turns."""

    agent: str | None = option(None, "`file.py:name` or `module:name` of a function that plays a whole episode.")
    fn: str | None = option(None, "In its place: what makes an environment for each episode, named in the same way.")
    args: dict[str, Any] = option(dict, "Further keyword arguments for either.")
    tools: list[str] = option(list, "In their place: functions that the policy may call, or MCP servers of such.")
    max_turns: int = option(
        8, "Most turns of the policy in an episode. Each has up to `rollout.max_new_tokens`.", at_least=1
    )
    max_tokens: int = option(
        4096,
        "Most tokens in an episode's turns and observations. An agent's context has `data.max_prompt_tokens` more.",
        at_least=1,
    )
    timeout: float = option(
        60.0, "Seconds that an episode may take, apart from its waits for the policy.", above=0, may_change=True
    )
    max_failed: float = option(
        0.1, "The share of a step's or an evaluation's episodes that may fail.", at_least=0, at_most=1, may_change=True
    )
    max_episodes: int = option(
        1024, "Most episodes that an environment worker plays at once.", at_least=1, may_change=True
    )

    @property
    def is_on(self) -> bool:
        return bool(self.agent or self.fn or self.tools)

    @property
    def key(self) -> str:
        """The key that turns it on."""
        return next((f"env.{name}" for name in ("agent", "fn", "tools") if getattr(self, name)), "env")


@dataclass
class RolloutConfig:
    """`rollout`: how trajectories are generated for training."""

    engine: Literal["auto", "torch", "vllm"] = option(
        "auto", "What runs the model. `auto` is vLLM on a GPU, where it is installed and able.", may_change=True
    )
    tensor_parallel: int = option(1, "vLLM: the GPUs over which each worker is split.", at_least=1, may_change=True)
    vllm: dict[str, Any] = option(dict, "More arguments of `vllm.LLM`, as `enforce_eager: true`.", may_change=True)
    proposer: Literal["sample", "beam", "grouped_beam"] = option("sample", "How candidates are chosen.")
    group_size: int = option(8, "Trajectories for each prompt.", at_least=1)
    beams: int = option(2, "Beams that a search keeps for each trajectory that it returns.", at_least=1)
    diversity_penalty: float = option(0.1, "What `grouped_beam` charges for an earlier group's choice.", at_least=0)
    max_new_tokens: int = option(256, "A completion is truncated at this length.", at_least=1)
    min_new_tokens: int = option(0, "Tokens that come before an end token or a stop string may end it.", at_least=0)
    temperature: float = option(1.0, "Divides the logits, in sampler, reference and learner alike.", above=0)
    top_p: float = option(1.0, "Sample from the likeliest classes that hold this much mass.", above=0, at_most=1)
    top_k: int | None = option(None, "Sample from this many likeliest classes.", at_least=1)
    stop: list[str] = option(list, "Strings that end a completion. The string stays in it, and is trained.")
    tie_retries: int = option(0, "How often a group whose rewards all tie is replaced by another prompt's.", at_least=0)
    max_sequences: int = option(
        256, "Most sequences that a worker decodes at once; a group is never split.", at_least=1, may_change=True
    )
    cache_gb: Amount = option(
        "auto",
        "Torch engine: the most that a worker's cache may hold, in GB. `auto` is a quarter of main memory, or half of "
        "what the weights leave of a GPU.",
        above=0,
        may_change=True,
    )
    units_per_worker: int = option(
        2, "Work units of a batch for each of several workers. More evens out slow ones.", at_least=1, may_change=True
    )

    @property
    def searches(self) -> bool:
        return self.proposer != "sample"


@dataclass
class EvalConfig:
    """`eval`: how the held-out data is completed and measured."""

    temperature: float = option(0.0, "0 takes the best. Above 0, `rollout.top_p` and `top_k` apply too.", at_least=0)
    group_size: int = option(1, "Completions for each held-out prompt.", at_least=1)
    pass_at: list[int] = option(list, "Report pass@k for each k, up to `group_size`.", may_change=True)
    pass_of: str | None = option(
        None, "The name of the reward that pass@k is of. null: the first that has a weight.", may_change=True
    )
    pass_reward: float = option(1.0, "A completion passes with this value of that reward, or more.", may_change=True)
    beams: int | None = option(
        None, "Beams at temperature 0. null: 1 for text, 4 a frame for a world model.", at_least=1
    )
    samples: int | None = option(
        None,
        "Also sample this many for each held-out prompt, for `eval/sampled/`. null: 0, or 4 for a world model.",
        at_least=0,
        may_change=True,
    )
    horizons: list[int] = option(list, "World models: predict the longest of these, and measure at each.")
    lpips: bool = option(False, "World models: measure LPIPS too.", may_change=True)
    object_threshold: float = option(
        0.25, "World models: a pixel this far from the background is an object's.", above=0, below=1
    )
    pictures: int = option(
        8, "How many prompts' predicted videos or drawn images are saved.", at_least=0, may_change=True
    )
    controls: bool = option(True, "World models: score the controls too.", may_change=True)


@dataclass
class OptimizerConfig:
    """`optimizer`: AdamW and its learning rate's schedule."""

    lr: float = option(1e-6, "AdamW's peak learning rate.", at_least=0)
    beta1: float = option(0.9, "Decay of the gradient's mean.", at_least=0, below=1)
    beta2: float = option(0.999, "Decay of the gradient's square.", at_least=0, below=1)
    eps: float = option(1e-8, "Added to AdamW's denominator.", above=0)
    weight_decay: float = option(0.0, "Decoupled weight decay, on every parameter.", at_least=0)
    max_grad_norm: float = option(1.0, "The gradient is clipped to this norm; 0 turns clipping off.", at_least=0)
    warmup_steps: int = option(0, "Steps over which the rate rises in a line to `lr`.", at_least=0)
    decay: Literal["constant", "linear", "cosine"] = option("constant", "How the rate falls after the warm-up.")
    final_lr_ratio: float = option(0.0, "The share of `lr` at which the decay ends.", at_least=0, at_most=1)
    max_skipped_updates: int = option(
        3, "This many non-finite gradients in a row end the run.", at_least=1, may_change=True
    )


@dataclass
class SyncConfig:
    """`sync`: which version of the weights generates each batch."""

    interval: int = option(1, "Rollout takes new weights every this many steps.", at_least=1)
    offset: int = option(
        0,
        "Steps by which rollout runs ahead. From 1 on, it overlaps the learner. In streaming, the most versions by "
        "which a trained token may lag.",
        at_least=0,
    )
    streaming: bool = option(False, "Start groups whenever there is room, and change the weights under running ones.")
    offline: bool = option(False, "Generate every batch with the starting weights.")
    sparse: bool | Literal["auto"] = option(
        "auto",
        "Send engines only the weights that have changed. `auto`: in bf16, without LoRA, unless rollout is colocated.",
        may_change=True,
    )


@dataclass(frozen=True)
class EnvironmentReference:
    """A value of the config that reads environment variables."""

    text: str  # as it was written, such as `Bearer ${oc.env:KEY}`
    value: Any  # what that came to
    variables: dict[str, str]  # those that it read, with their values


@dataclass(frozen=True, repr=False)
class Origin:
    """How a config was written, which its values alone do not tell."""

    references: dict[str, EnvironmentReference] = field(default_factory=dict)  # by place, as `rewards[0].args.key`
    # The keys of `algorithm` that it left out, with their values.
    defaults: dict[str, Any] = field(default_factory=dict)
    objects: GivenObjects = field(default_factory=GivenObjects)  # for which some settings only stand


@dataclass
class Config:
    """A whole job. Make one with `rlsys.load_config`."""

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    world: WorldConfig = field(default_factory=WorldConfig)
    interleaved: InterleavedConfig = field(default_factory=InterleavedConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rewards: list[RewardConfig] = field(default_factory=list)
    env: EnvConfig = field(default_factory=EnvConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    if TYPE_CHECKING:
        origin: Origin = Origin()
    else:
        # No field, so that it is no setting to OmegaConf or `asdict`; `dataclasses.replace` still carries it over.
        origin: InitVar[Origin] = Origin()

        def __post_init__(self, origin: Origin) -> None:
            self.origin = origin

    @property
    def kind(self) -> "Kind":
        """What is particular to the job's kind of policy."""
        return kind_of(self)

    def in_precision(self, precision: Any) -> "Config":
        """Returns this config with another `model.precision`."""
        return replace(self, model=replace(self.model, precision=precision))

    def for_reference(self) -> "Config":
        """Returns the config whose policy is this job's reference. It has only adapters that the job began with."""
        named = self.algorithm.reference.model
        lora = self.lora if self.lora.start and not named else LoraConfig()
        return replace(self, model=replace(self.model, path=named or self.model.path), lora=lora)

    def for_debugging(self) -> "Config":
        """Returns the config for rewards and episodes. With `cluster.in_process`, a person may hold them up."""
        if not self.cluster.in_process:
            return self
        rewards = [replace(reward, timeout=_A_WEEK) for reward in self.rewards]
        return replace(self, rewards=rewards, env=replace(self.env, timeout=_A_WEEK, max_episodes=1))

    @property
    def has_weighted_reward(self) -> bool:
        """Whether any reward counts. One with a weight of 0 is only logged."""
        return any(reward.weight for reward in self.rewards)

    def scores_source(self, reward: RewardConfig, source: str | None) -> bool:
        """Returns whether a reward is for the rows of a `source`, whose own rewards take the place of the job's."""
        if reward.source or reward.fn == "environment":
            return reward.source in (None, source)
        return source is None or all(other.source != source for other in self.rewards)

    def for_source(self, which: str, source: SourceConfig) -> "Config":
        """Returns the config of a job that has only this `source` as its "train" or "eval", and only its rewards."""
        rewards = [reward for reward in self.rewards if self.scores_source(reward, source.name)]
        return replace(self, data=self.data.of_source(which, source), rewards=rewards)

    @property
    def reference_is_base(self) -> bool:
        """Whether the reference is the policy without its adapters."""
        named = self.algorithm.reference.model
        return bool(self.lora.rank) and (named == self.model.path if named else not self.lora.start)

    @property
    def reference_on_learners(self) -> bool:
        """Whether the job has a reference, and the learners run it in place of workers of its own."""
        settings = self.cluster.reference
        by_default = self.reference_is_base and settings == ReferenceRoleConfig()
        return bool(self.algorithm.reference.beta) and (by_default or settings.on_learners is True)

    def sends_changes(self, precision: str, *, colocated: bool) -> bool:
        """Returns whether engines get changes, given the learners' precision and whether rollout is `colocated`."""
        if self.sync.sparse != "auto":
            return bool(self.sync.sparse)
        return precision == "bf16" and not self.lora.rank and not colocated

    @property
    def eval_beams(self) -> int:
        """How many beams an evaluation keeps; 1 means that it does not search."""
        return 1 if self.eval.temperature else self.eval.beams or self.kind.eval_beams

    @property
    def eval_samples(self) -> int:
        """How many further trajectories an evaluation samples for each prompt."""
        return self.kind.eval_samples if self.eval.samples is None else self.eval.samples

    def proposer(self, *, evaluation: bool) -> str:
        """Returns the name of the proposer that an evaluation uses, or else training."""
        return ("beam" if self.eval_beams > 1 else "sample") if evaluation else self.rollout.proposer

    @property
    def is_decoupled(self) -> bool:
        """Whether a stale batch's ratio is to the learner's own weights, and the importance weight covers the rest."""
        algorithm = self.algorithm
        if algorithm.importance_cap == "auto" and not algorithm.importance_band and algorithm.holds_to_sampler:
            return False
        return self.sync.streaming and bool(algorithm.importance_cap or algorithm.importance_band)

    def sequences(self, *, evaluation: bool) -> int:
        """Returns how many sequences are decoded for one prompt, in an evaluation or else in training."""
        if evaluation:
            return self.eval.group_size * self.eval_beams
        return self.rollout.group_size * (self.rollout.beams if self.rollout.searches else 1)
