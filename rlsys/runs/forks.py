"""`run.from`: a new run that goes on from a checkpoint of another, its parent.

The new run takes that checkpoint into its own folder as it opens. From there on it is resumed like any other, and
needs nothing of the parent.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlsys.config.algorithm import REFERENCE_KEY
from rlsys.config.schema import Config
from rlsys.errors import InputError, renaming_key
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import Identity, Parent, differences, meaning, starting_model_part
from rlsys.runs.migration import with_later_keys

# With the same values as its parent, a run takes the prompts that the parent would have taken next.
_ORDER_KEYS = ("data.train", "run.seed", "data.shuffle")
# With the same values, it needs the older versions of the weights that the checkpoint holds.
_SCHEDULE_KEYS = ("sync.interval", "sync.offset", "sync.offline", "sync.streaming", "model.precision")


def continued_run(config: Config) -> RunFolder:
    """Returns the run whose weights the job goes on with: its own, or its parent until it has trained a step."""
    folder = RunFolder(config.run.dir)
    if not config.run.from_ or folder.identity_to_match(config):
        return folder
    parent = RunFolder(config.run.from_)
    with renaming_key("run.dir", "run.from"):
        if parent.record() is None:
            raise InputError(f"run.from: {parent.path} is not a run folder")
    return parent


def with_inherited_reference(config: Config) -> Config:
    """Returns the config with its parent's reference model, unless it names one."""
    if not config.run.from_ or config.algorithm.reference.model:
        return config
    reference = replace(config.algorithm.reference, model=continued_run(config).stored_setting(REFERENCE_KEY))
    return replace(config, algorithm=replace(config.algorithm, reference=reference))


def fork_identity(config: Config, identity: Identity, *, inherits_reference: bool) -> dict[str, Any]:
    """Returns the keys that `run.from` adds to a job's identity. Raises InputError if it cannot go on from there."""
    run = config.run
    if not run.from_:
        return {}
    if Path(run.from_).resolve() == Path(run.dir).resolve():
        raise InputError("run.from: is run.dir itself; give the new run a folder of its own")
    stored = RunFolder(run.dir).identity_to_match(config)
    if stored:
        parent = _stored_parent(config, stored)
    else:
        with renaming_key("run.dir", "run.from"):
            parent = _new_parent(config, identity, inherits_reference)
    return {"run.from_step": run.from_step or parent.step, "parent": asdict(parent) | {"owed": list(parent.owed)}}


def with_one_parent_step(configs: Sequence[Config], sweep: Path) -> list[Config]:
    """Returns the runs of a sweep with `run.from_step` filled in, since their parent may train on between them."""

    def pinned(config: Config) -> Config:
        if not config.run.from_ or config.run.from_step:
            return config
        newest = max(RunFolder(config.run.from_).checkpoints.steps(), default=None)
        step = _step_taken_before(config, RunFolder.at_or_in(sweep)) or newest
        return replace(config, run=replace(config.run, from_step=step))

    return list(map(pinned, configs))


def _step_taken_before(config: Config, runs: Sequence[RunFolder]) -> int | None:
    """Returns the step at which any of these `runs` has already started from the job's parent."""
    parents = (Parent.of((run.record() or {}).get("identity", {})) for run in runs)
    return next((parent.step for parent in parents if parent and parent.run == config.run.from_), None)


def _stored_parent(config: Config, stored: Identity) -> Parent:
    """Returns the parent of a run that is resumed. That may have been moved or deleted since."""
    named = RunFolder(str(config.run.from_))
    parent = Parent.of(stored)
    record = named.record()
    is_another = parent and record and str(named.path) != parent.run and _run_id(record["identity"]) != parent.id
    if parent is None or is_another:
        origin = parent.run if parent else "model.path"
        raise InputError(f"run.from: the run in {config.run.dir} started from {origin}; choose another run.dir")
    return parent


def _new_parent(config: Config, identity: Identity, inherits_reference: bool) -> Parent:
    folder = continued_run(config)
    theirs = (folder.record() or {})["identity"]
    step = folder.checkpoints.find(config.run.from_step or _step_taken_before(config, [RunFolder(config.run.dir)]))
    if differences(theirs, starting_model_part(identity)):
        raise InputError(
            f"model.path: must be the model from which {folder.path} started ({folder.stored_setting('model.path')}). "
            "The trained weights come from run.from"
        )
    if changed := differences(theirs, meaning(identity)):
        raise InputError(f"run.from: the weights in {folder.path} do not fit these settings: {'; '.join(changed)}")
    if inherits_reference and differences(theirs, {REFERENCE_KEY: identity[REFERENCE_KEY]}):
        raise InputError(f"{REFERENCE_KEY}: the reference of {folder.path} has changed or is not known; name one")
    if config.run.steps <= step:
        raise InputError(f"run.steps: the count goes on from step {step} of {folder.path}, so it must be above that")

    def is_alike(keys: tuple[str, ...]) -> bool:
        return all(with_later_keys(theirs).get(key) == identity[key] for key in keys)

    before = Parent.of(theirs) or Parent("", "", step=0, drawn=0, first_version=0)
    drawn = before.drawn + (step - before.step) * theirs["data.prompts_per_step"]
    owed = _owed_positions(before, theirs["data.prompts_per_step"], folder.checkpoints.manifest(step))
    same_schedule = is_alike(_SCHEDULE_KEYS) and theirs["algorithm.advantage"] != "supervised"
    return Parent(
        str(folder.path),
        _run_id(theirs),
        step,
        drawn=drawn if is_alike(_ORDER_KEYS) else 0,
        first_version=before.first_version if same_schedule else step,
        owed=owed if is_alike(_ORDER_KEYS) else [],
    )


def _owed_positions(before: Parent, batch_size: int, checkpoint: Checkpoint) -> list[int]:
    """Returns the positions of the prompts that a run has passed over, and not trained. `before` is its own parent."""
    first = before.step * batch_size
    streaming = checkpoint.driver.get("streaming", {"next_place": checkpoint.step * batch_size, "starts": []})
    untrained = sorted(place for place, _ in streaming["starts"])
    inherited = range(streaming["next_place"], first + len(before.owed))
    return [before.position(place - first) for place in (*untrained, *inherited)]


def _run_id(identity: Identity) -> str:
    """Returns a digest that tells a run from any other, wherever its folder lies and however far it has got."""
    lasting = {key: value for key, value in identity.items() if key == "started" or "." in key}
    return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()[:16]
