"""`rlsys check --gpus`: a job's plan for hardware that is not there, in words."""

import json
from dataclasses import replace

from rlsys.config.checks import check_config
from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.kinds import detect_kind
from rlsys.reporting.terminal import Terminal
from rlsys.sizing.advice import changes_that_fit
from rlsys.sizing.hardware import GB, Hardware
from rlsys.sizing.layout import Layout
from rlsys.sizing.step_time import checkpoint_seconds, step_seconds
from rlsys.sizing.workload import Workload
from rlsys.utils.model_files import locate_config


def show_sizing(config: Config, hardware: Hardware) -> None:
    """Prints what each role needs. Raises InputError, with what to change, if the job does not fit."""
    job = workload_of(config)
    terminal = Terminal()
    terminal.facts(_job_facts(job) | {"GPUs": str(hardware)})
    try:
        layout = Layout(job, hardware)
    except InputError as error:
        shortfalls = [str(error).partition(". If more nodes")[0]]
    else:
        terminal.say("")
        terminal.table(_role_table(layout))
        terminal.say("")
        terminal.facts(_layout_facts(layout))
        shortfalls = list(layout.shortfalls())
    if shortfalls:
        raise InputError(f"the job does not fit {hardware}: {'; '.join(shortfalls)}.\n{_advice(job, hardware)}")
    terminal.say("It fits.")


def workload_of(config: Config) -> Workload:
    """Returns the workload of a loaded config. Raises InputError for a kind of policy that is not planned."""
    folder = locate_config(config.model.path, "model.path", config.model.revisions)
    config = replace(config, model=replace(config.model, kind=detect_kind(config, folder)))
    if config.kind.has_extra_heads:
        raise InputError(f"--gpus: plans for language models, and not for model.kind {config.model.kind}")
    check_config(config)
    return Workload.of(config)


def _advice(job: Workload, hardware: Hardware) -> str:
    changes = changes_that_fit(job, hardware)
    if changes is None:
        return (
            "Sharding, offloading and LoRA are not enough. It needs more or larger hardware, or a lower "
            "data.max_prompt_tokens or rollout.max_new_tokens"
        )
    spelled = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items())
    return f"It fits with: {' '.join(spelled)}"


def _job_facts(job: Workload) -> dict[str, str]:
    config = job.config
    return {
        "model": f"{config.model.path}: {job.policy.parameters / 1e9:,.3g}B parameters, of which "
        f"{job.trained / 1e9:,.3g}B are trained, in {job.precision}",
        "longest step": f"{config.data.prompts_per_step} prompts of {job.prompt_tokens:,} tokens, each with "
        f"{job.group_size} x {job.new_tokens:,} new ones",
    }


def _role_table(layout: Layout) -> list[list[str]]:
    rows = [["role", "workers", "GPUs", "GB held", "GB at its peak", "GB needed of the GPU", "GB of main memory"]]
    for role, placement in layout.placements.items():
        memory = layout.memories[role]
        name = f"{role} ({'vLLM' if layout.engine == 'vllm' else 'torch'})" if role == "rollout" else role
        gpus = "the learners'" if placement.colocated else f"{placement.workers * placement.gpus:g}"
        sizes = (memory.held, memory.peak, layout.gpu_need(role), layout.host_bytes(role))
        rows.append([name, str(placement.workers), gpus, *(f"{size / GB:,.1f}" for size in sizes)])
    return rows


def _layout_facts(layout: Layout) -> dict[str, str]:
    facts = {"GPUs in use": f"{layout.gpus_used} of {layout.hardware.gpus}"}
    if layout.gpus_used < layout.hardware.gpus:
        facts["GPUs in use"] += "; raise a role's `workers` to use more"
    if layout.job.config.reference_on_learners:
        facts["reference"] = "on the learners"
    if layout.is_colocated:
        staying = ", ".join(layout.resident) or "none"
        facts["colocation"] = f"roles that stay: {staying}; a step moves {layout.moved_bytes / GB:,.0f} GB for each GPU"
    facts["main memory"] = (
        f"{layout.node_bytes / GB:,.0f} GB on the fullest node, of which {layout.store_bytes / GB:,.0f} in Ray's "
        f"object store; a checkpoint borrows up to {layout.snapshot_bytes / GB:,.0f} GB more for each rank"
    )
    parts = (f"{part} {seconds:,.1f} s" for part, seconds in step_seconds(layout).items() if seconds)
    pause, writing = checkpoint_seconds(layout)
    return facts | {
        "a step, on paper": ", ".join(parts),
        "a checkpoint, on paper": f"a pause of {pause:,.1f} s, and then {writing:,.0f} s in the background",
    }
