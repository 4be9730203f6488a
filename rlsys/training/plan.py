"""Everything that can be checked and worked out before any worker starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from rlsys.cluster.roles import needed_roles
from rlsys.config.adapters import ADAPTER_WEIGHTS, read_adapter
from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.checks import check_config
from rlsys.config.schema import Config
from rlsys.data.dataset import Dataset
from rlsys.errors import InputError, blaming, renaming_key
from rlsys.kinds import detect_kind
from rlsys.learner.algorithm import Algorithm
from rlsys.model.hollow import HollowPolicy
from rlsys.model.loading import empty_policy
from rlsys.reporting.metric_names import check_metric_names
from rlsys.rewards.answer_checks import check_answers
from rlsys.rewards.function import Reward, load_rewards
from rlsys.rewards.totals import with_pass_of
from rlsys.rewards.trial import trial_inputs
from rlsys.rollout.agents.worker import check_episodes
from rlsys.runs.folder import RunFolder
from rlsys.runs.forks import continued_run, fork_identity, with_inherited_reference
from rlsys.runs.identity import Parent, accepted_edits, differences, mendable_inputs, run_identity
from rlsys.runs.migration import READER_VERSION, with_lora_experts, with_stored_defaults
from rlsys.trajectory import Prompt
from rlsys.utils.files import files_fingerprint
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
    batched_rewards: tuple[int, ...] = ()  # the indices of those that gain from many groups at once
    source_sizes: Sequence[int] = ()  # as in `Dataset`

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
        return needed_roles(self.config, evaluates=bool(self.held_out))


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
    check_metric_names(config)
    rewards = load_rewards(config)
    Algorithm(config).try_user_functions()
    # A resumed run keeps the time of its first start, so that its prompts stay the same.
    started = stored.get("started") or datetime.now().isoformat(timespec="seconds")
    parameters = parameter_counts(folder).total()
    data = config.kind.load_data(datetime.fromisoformat(started))
    _check_reference(data.config)
    fingerprints: dict[str, str | None] = {
        **data.fingerprints,
        REFERENCE_KEY: None,
        "lora.start": _adapter_fingerprint(config),
    }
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
        [replace(prompt, row=row) for row, prompt in enumerate(data.held_out)],
        parameters,
        published,
        identity,
        data.reward_context,
        notes,
        longest=max(len(prompt.tokens) for prompt in (*data.sample, *data.held_out)),
        batched_rewards=tuple(index for index, reward in enumerate(rewards) if reward.takes_batches),
        source_sizes=data.source_sizes,
    )


def _models(config: Config) -> dict[str, str]:
    """Returns the paths of the policy, the reference and the reward models, by config key."""
    judges = {f"rewards[{index}].model": reward.model for index, reward in enumerate(config.rewards) if reward.model}
    reference = config.algorithm.reference.model
    return {"model.path": config.model.path} | ({REFERENCE_KEY: reference} if reference else {}) | judges


def _adapter_fingerprint(config: Config) -> str | None:
    """Returns the fingerprint of the adapter that the job starts from. Raises InputError unless it fits the model."""
    if not config.lora.start:
        return None
    _, own = read_adapter(Path(config.lora.start), "lora.start")
    if (config.lora.rank, config.lora.alpha) != (own.rank, own.alpha):
        raise InputError(f"lora.start: has rank {own.rank} and alpha {own.alpha:g}; leave lora.rank and lora.alpha out")
    HollowPolicy(config, torch.float32)
    return files_fingerprint([Path(config.lora.start, ADAPTER_WEIGHTS)])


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
    by_source = ((which, source) for which in scored for source in config.data.sources(which))
    for which, source in by_source:
        prompts = [prompt for prompt in scored[which] if prompt.source == source.name]
        if not prompts:
            continue
        key = f"data.{which}"
        named = f"{key} ({source.name})" if source.name else key
        check_episodes(config, prompts[0])
        for settings, reward in zip(config.rewards, rewards, strict=True):
            if config.scores_source(settings, source.name):
                reward.check(trial_inputs(config, prompts[0], data.reward_context), f"{named}: {source.path}")
        # A run that an earlier release began may have rows that are refused today.
        is_resumed = bool(binding) and binding.get(key, identity[key]) == identity[key]
        if not is_resumed and (note := check_answers(config.for_source(which, source), prompts, named)):
            notes[f"answers of {named}"] = note
    return notes
