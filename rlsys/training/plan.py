"""Everything that can be checked and worked out before any worker starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from rlsys.cluster.roles import ROLES
from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.checks import check_config
from rlsys.config.schema import Config
from rlsys.data.dataset import Dataset
from rlsys.errors import blaming, renaming_key
from rlsys.kinds import detect_kind
from rlsys.learner.algorithm import Algorithm
from rlsys.model.loading import empty_policy
from rlsys.rewards.answer_checks import check_answers
from rlsys.rewards.function import Reward, load_rewards
from rlsys.rewards.totals import with_pass_of
from rlsys.rewards.trial import trial_inputs
from rlsys.rollout.agents.dialogues import check_environment
from rlsys.runs.folder import RunFolder
from rlsys.runs.forks import continued_run, fork_identity, with_inherited_reference
from rlsys.runs.identity import Parent, accepted_edits, differences, mendable_inputs, run_identity
from rlsys.runs.migration import READER_VERSION, with_lora_experts, with_stored_defaults
from rlsys.trajectory import Prompt
from rlsys.utils.model_files import (
    hub_commit,
    locate_model,
    model_fingerprints,
    parameter_counts,
    refuse_quantised_tensors,
)
from rlsys.utils.tensors import release_memory


@dataclass(frozen=True)
class Plan:
    """A checked job, with its prompts."""

    config: Config  # with all that follows from the model and the data filled in
    train: Sequence[Prompt]
    held_out: list[Prompt]
    parameters: int
    published: int  # parameters in a version of the weights
    identity: dict[str, Any]
    reward_context: Any = None  # as in `Dataset`
    notes: Mapping[str, str] = field(default_factory=dict)
    longest: int = 0  # tokens in a prompt, of those that are in memory
    async_rewards: tuple[int, ...] = ()  # by index

    @property
    def eval_is_trained(self) -> bool:
        """Whether `data.eval` names the training rows, so that nothing is held out."""
        return self.identity["eval_is_trained"]

    @property
    def parent(self) -> Parent | None:
        """The run that this one goes on from, with `run.from`."""
        return Parent.of(self.identity)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that training starts."""
        generates = bool(self.held_out) or not self.config.algorithm.supervised
        return tuple(name for name, role in ROLES.items() if role.is_needed(self.config, generates))


def make_plan(config: Config) -> Plan:
    """Checks a job's models, data and functions, and returns its plan. Raises InputError for the first fault."""
    run_folder = RunFolder(config.run.dir)
    stored = (run_folder.record() or {}).get("identity", {})
    inherits_reference = not config.algorithm.reference.model
    config = with_inherited_reference(config)
    config = _with_commits(config, continued_run(config))
    binding = run_folder.identity_to_match(config)
    config = with_pass_of(with_stored_defaults(config, binding))
    parent = (continued_run(config).record() or {}).get("identity", {}) if config.run.from_ else {}
    config = with_lora_experts(config, binding or parent)
    models = {key: locate_model(path, key, config.model.revisions) for key, path in _models(config).items()}
    for key, files in models.items():
        refuse_quantised_tensors(files, key)
    folder = config.model.folder()
    config = replace(config, model=replace(config.model, kind=detect_kind(config, folder)))
    check_config(config)
    rewards = load_rewards(config)
    Algorithm(config).try_user_functions()
    # A resumed run keeps the time of its first start, so that its prompts stay the same.
    started = stored.get("started") or datetime.now().isoformat(timespec="seconds")
    parameters = parameter_counts(folder).total()
    data = config.kind.load_data(datetime.fromisoformat(started))
    _check_reference(data.config)
    fingerprints: dict[str, str | None] = {**data.fingerprints, REFERENCE_KEY: None}
    for key, files in models.items():
        fingerprints |= model_fingerprints(files, key)
    identity = run_identity(data.config, fingerprints)
    identity |= {"started": started, "revisions": config.model.revisions, "reader": READER_VERSION}
    identity |= {"rows": data.rows, "eval_is_trained": data.eval_is_trained}
    identity |= fork_identity(config, identity, inherits_reference=inherits_reference)
    notes = {**data.notes, **_check_scoring(config, rewards, data, binding, identity)}
    identity |= mendable_inputs(config, started)  # now that every function has been loaded
    if binding and differences(stored, identity) and not differences(binding, identity):
        notes["resume"] = "this release reads the run's unchanged files otherwise than the one that began it"
    if changed := accepted_edits(binding, identity):
        notes["since the last start"] = "; ".join(changed)
    published = parameters
    if config.lora.rank:
        published = sum(parameter.numel() for parameter in empty_policy(config).trained_parameters().values())
    config.kind.drop_cached_models()
    release_memory()  # codecs and encoders have run on this process's GPU, which a worker will need
    return Plan(
        data.config,
        data.train,
        data.held_out,
        parameters,
        published,
        identity,
        data.reward_context,
        notes,
        longest=max(len(prompt.tokens) for prompt in (*data.sample, *data.held_out)),
        async_rewards=tuple(index for index, reward in enumerate(rewards) if reward.is_async),
    )


def _models(config: Config) -> dict[str, str]:
    """Returns the paths of the policy, the reference and the reward models, by config key."""
    judges = {f"rewards[{index}].model": reward.model for index, reward in enumerate(config.rewards) if reward.model}
    reference = config.algorithm.reference.model
    return {"model.path": config.model.path} | ({REFERENCE_KEY: reference} if reference else {}) | judges


def _check_reference(config: Config) -> None:
    """Raises InputError unless a reference other than `model.path` can score the policy's trajectories."""
    if config.algorithm.reference.model:
        reference = config.for_reference()
        with blaming(REFERENCE_KEY), renaming_key("model.path", REFERENCE_KEY):
            with renaming_key("model.kind", f"{REFERENCE_KEY}: model.kind"):
                detect_kind(reference, reference.model.folder())
            config.kind.check_reference(reference.kind)


def _with_commits(config: Config, run: RunFolder) -> Config:
    """Returns the config with a commit for each hub model, so that every worker and every resume loads the same."""
    stored = (run.record() or {}).get("identity", {}).get("revisions", {})
    revisions = {**stored, **config.model.revisions}
    commits = {path: commit for key, path in _models(config).items() if (commit := hub_commit(path, key, revisions))}
    return replace(config, model=replace(config.model, revisions=commits))


def _check_scoring(
    config: Config, rewards: Sequence[Reward], data: Dataset, binding: Mapping[str, Any], identity: Mapping[str, Any]
) -> dict[str, str]:
    """Checks that environment and rewards can be called for the rows, and their answers read. Returns notes."""
    notes = {}
    scored = {"train": [] if config.algorithm.supervised else data.sample, "eval": data.held_out}
    for split, prompts in scored.items():
        if not prompts:
            continue
        key = f"data.{split}"
        check_environment(config, prompts[0])
        for reward in rewards:
            reward.check(trial_inputs(config, prompts[0], data.reward_context), f"{key}: {getattr(config.data, split)}")
        # A run that an earlier release began may have rows that are refused today.
        is_resumed = bool(binding) and binding.get(key, identity[key]) == identity[key]
        if not is_resumed and (note := check_answers(config, prompts, key)):
            notes[f"answers of {key}"] = note
    return notes
