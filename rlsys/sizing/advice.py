"""What to change so that a job fits: the planner tries the usual remedies, and takes the mildest set that does."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

from rlsys.config.checks import check_config
from rlsys.config.options import leaves
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.sizing.hardware import NODE_GPUS, Hardware
from rlsys.sizing.layout import Layout
from rlsys.sizing.workload import Workload

Changes = dict[str, Any]  # by the config's dotted keys

_LORA_RANK = 32
_SMALL_PASS = 2048  # tokens


def changes_that_fit(job: Workload, hardware: Hardware) -> Changes | None:
    """Returns settings with which the job fits, or None if none of the remedies is enough."""
    present = {key: value for key, _, value in leaves(job.config)}
    for remedies in _remedies(job.config, hardware):
        choices = ({key: value for key, value in changes.items() if present[key] != value} for changes in remedies)
        for changes in sorted(choices, key=len):
            if _fits(replace(job, config=_changed(job.config, changes)), hardware):
                return changes
    return None


def _remedies(config: Config, hardware: Hardware) -> Iterator[list[Changes]]:
    """Yields lists of alternatives: first those that cost little, then with offloading, and last with LoRA."""
    passes: list[Changes] = [{}, {"model.activation_checkpointing": True}]
    passes.append(passes[-1] | {"model.micro_batch_tokens": min(_SMALL_PASS, config.model.micro_batch_tokens)})
    stages: list[Changes] = [{}, {"cluster.learner.zero_stage": 3}]
    mild = [*product(_placements(config, hardware), stages, passes)]
    offload = {"cluster.learner.offload": "optimizer"}
    adapters = {"lora.rank": config.lora.rank or _LORA_RANK}
    for costly in ({}, offload, adapters):
        yield [placement | stage | in_a_pass | costly for placement, stage, in_a_pass in mild]


def _placements(config: Config, hardware: Hardware) -> Iterator[Changes]:
    """Yields the job's own, then all roles on all GPUs, and then half of the GPUs each for learners and rollout."""
    yield {}
    references: list[Changes] = [{}]
    if config.algorithm.reference.beta:
        references.append({"cluster.reference.on_learners": True, "cluster.reference.workers": 1})
    automatic: Changes = {f"cluster.{role}.gpus": "auto" for role in ("learner", "rollout", "reference")}
    automatic |= {"cluster.resident": "auto", "cluster.colocate": config.cluster.colocate or "auto"}
    for gpus, shards, reference in product((hardware.gpus, hardware.gpus // 2), (1, 2, 4, NODE_GPUS), references):
        if gpus and gpus % shards == 0:
            workers = {"cluster.learner.workers": gpus, "cluster.rollout.workers": gpus // shards}
            yield automatic | workers | {"rollout.tensor_parallel": shards} | reference


def _changed(config: Config, changes: Changes) -> Config:
    config = copy.deepcopy(config)
    for key, value in changes.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, value)
    return config


def _fits(job: Workload, hardware: Hardware) -> bool:
    try:
        if any(Layout(job, hardware).shortfalls()):
            return False
        check_config(job.config)
    except InputError:  # the remedies do not go together, or not with the job
        return False
    return True
