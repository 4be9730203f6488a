"""From a plan to a finished run or evaluation: the cluster, the run folder and the terminal around the loop."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from rlsys.cluster.actors import require_gpu
from rlsys.cluster.calls import run_to_end
from rlsys.cluster.connection import cluster_nodes, connect, grow_cluster, this_machine
from rlsys.cluster.learners import Learners
from rlsys.cluster.local.embedded import is_embedded
from rlsys.cluster.placement import Node, Placement, check_store, place
from rlsys.cluster.precisions import Precisions
from rlsys.cluster.roles import LEARNER, ROLES, StartContext
from rlsys.cluster.run_link import link_run, take_requests
from rlsys.cluster.schedule import store_bytes
from rlsys.cluster.workers import Workers
from rlsys.errors import InputError
from rlsys.reporting.pictures import write_pictures
from rlsys.reporting.progress import Progress
from rlsys.reporting.recorder import Recorder
from rlsys.reporting.rows import eval_sample_rows
from rlsys.reporting.terminal import Events, Terminal
from rlsys.reporting.trackers import check_trackers, trackers
from rlsys.rewards.trial import try_rewards
from rlsys.rollout.agents.trial import try_agent
from rlsys.rollout.engines.engine import require_vllm
from rlsys.runs.checkpoints import Checkpoints
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import EVAL_SAMPLES, METRICS
from rlsys.runs.mirror import Mirror, Uploader, mirroring
from rlsys.runs.requests import Request, Requests
from rlsys.sizing.colocation import resident_roles
from rlsys.training.evaluation import Evaluator
from rlsys.training.finishing import Callback, EarlyFinish
from rlsys.training.loop import Loop
from rlsys.training.overview import describe, first_prompt
from rlsys.training.plan import Plan
from rlsys.trajectory import GroupRecord, Prompt
from rlsys.utils.signals import Stopped, StopRequest
from rlsys.utils.waiting import Abandoned, as_long_as, in_background


def check(plan: Plan) -> None:
    """Shows the plan, the first prompt and a trial of the rewards and the agent. It starts no worker."""
    terminal = _terminal(plan)
    _show(plan, RunFolder(plan.config.run.dir), terminal)
    if plan.config.kind.writes_text:
        terminal.facts(first_prompt(plan))
    prompts = _trial_prompts(plan)
    if prompts and (tried := try_rewards(plan.config, prompts, plan.reward_context)):
        terminal.facts(tried)
    if prompts and plan.config.env.agent:
        terminal.facts(try_agent(plan.config, prompts[0]))


def train(plan: Plan, stop: StopRequest, callbacks: Sequence[Callback] = ()) -> list[dict[str, Any]]:
    """Trains a new run or resumes one, and returns the rows of metrics.jsonl. `stop` records a request to stop."""
    terminal = _terminal(plan)
    run = plan.config.run
    folder = RunFolder(run.dir)
    _show(plan, folder, terminal)
    emit = Events(terminal, folder.logs)
    with folder.open(plan.config, plan.identity) as changes, mirroring(run, folder, emit) as uploader:
        resumed = folder.rewind(emit)
        step = resumed.step if resumed else 0
        for change in changes:
            emit("changed", change, step)
        early = _early_finish(plan, folder).reason
        if folder.is_exported(step) and (step == run.steps or early):
            remedy = "Change run.early_stop" if step < run.steps else "Raise run.steps"
            terminal.say(f"This run is finished. {remedy} to go on, or choose another run.dir.")
            if not is_embedded(plan.config.cluster.address):
                with connect(plan.config.cluster.address, name=run.shown_name):
                    link_run(folder.path)  # for `rlsys fetch`, since it may have run on an earlier cluster
        else:
            progress = Progress(run, emit, stop)
            progress.resume(step, folder.logs.rows(METRICS))
            try:
                with progress:
                    _train_to_end(plan, folder, terminal, progress, uploader, stop, callbacks)
            finally:
                folder.journal.forget_failures()  # their cause may be mended before the next start
        if uploader:
            uploader.send(max(folder.checkpoints.steps()))
        metrics = folder.logs.read(METRICS)
        if evaluated := folder.evaluations(metrics):
            first_and_last = [evaluated[0], *evaluated[1:][-1:]]
            terminal.results(first_and_last, folder.logs.rows(EVAL_SAMPLES), _shown_prompts(plan))
    if (best := folder.best_evaluation()) and folder.best.exists():
        terminal.say(f"The best {best['metric']}, {best['value']:.3g} at step {best['step']}, is that of {folder.best}")
    terminal.say(f"The trained model is in {folder.model}, and the report in {folder.report}")
    return metrics


def evaluate(plan: Plan, wanted: int | None) -> dict[str, Any]:
    """Returns the held-out metrics of the checkpoint of step `wanted`, or without one of the newest."""
    if not plan.held_out:
        raise InputError("data.eval: is required, to have something to evaluate")
    folder = RunFolder(plan.config.run.dir)
    terminal = _terminal(plan)
    checkpoint = folder.trained_from(plan.config, plan.identity, wanted)
    weights = checkpoint.path if checkpoint else None
    step = checkpoint.step if checkpoint else 0
    terminal.say(f"Evaluating {weights or plan.config.model.path}")

    async def attempt() -> tuple[list[GroupRecord], dict[str, Any]]:
        evaluator = Evaluator(plan, workers)
        with progress.phase("eval", step):
            groups, metrics = await evaluator.evaluate(None, step)
            controls = await evaluator.controls(step) if plan.config.eval.controls else {}
        return groups, metrics | controls

    precisions = Precisions.for_evaluation(folder.precisions() if folder.record() else {})
    roles = [role for role in plan.roles if not ROLES[role].only_trains]
    with (
        Progress(plan.config.run, Events(terminal)) as progress,
        _workers(plan, roles, terminal, progress, weights, precisions) as workers,
    ):
        groups, metrics = run_to_end(workers.run(attempt))
    row = {"step": step} | metrics
    terminal.results([row], list(eval_sample_rows(groups, step)), _shown_prompts(plan))
    # No log keeps them, since an evaluation writes none.
    for traceback in {failure.kind: failure.traceback for group in groups for failure in group.failures}.values():
        for line in traceback.splitlines():
            terminal.say(line)
    pictures = folder.pictures(step, plan.identity)
    if write_pictures(plan.config.kind, pictures, groups):
        terminal.say(f"Pictures are in {pictures}")
    return row


def _train_to_end(
    plan: Plan,
    folder: RunFolder,
    terminal: Terminal,
    progress: Progress,
    uploader: Uploader | None,
    stop: StopRequest,
    callbacks: Sequence[Callback],
) -> None:
    """Runs the loop on the cluster, in a folder that is open. Raises Stopped if the job is stopped before its end."""
    run = plan.config.run

    async def attempt() -> int:
        learners = Learners(plan.config, workers)
        with progress.phase("start"):
            await _reject_damaged(folder.checkpoints, learners)
        resumed = await asyncio.to_thread(folder.rewind, progress.emit)
        step = resumed.step if resumed else 0
        progress.resume(step, folder.logs.rows(METRICS))
        early_finish = _early_finish(plan, folder, callbacks)
        stop.training = True
        try:
            with terminal.progress(step, run.steps):
                reached = await Loop(plan, workers, learners, folder, recorder, uploader, stop, early_finish).run(
                    resumed
                )
        except Exception:
            stop.training = False  # it may start again, and has nothing to save until then
            raise
        if reached < run.steps and early_finish.reason:
            Events(terminal, folder.logs)("finished", f"at step {reached}, since {early_finish.reason}", reached)
        return reached

    def handle(request: Request) -> None:
        if request.get("stop"):
            stop.ask()
        else:
            workers.scale(request["scale"])

    async def serve_and_train() -> int | None:
        serving = Requests(folder.path).serve(handle, partial(take_requests, folder.path), workers.monitor.note)
        async with in_background(serving):
            with suppress(Abandoned):
                return await as_long_as(progress.is_worth_waiting, workers.run(attempt))
        return None

    precisions = Precisions(folder.precisions(), folder.mark_precisions)
    with (
        trackers(plan.config, plan.identity["started"], progress.emit) as tracks,
        Recorder(plan.config, folder, terminal, tracks) as recorder,
        _workers(plan, plan.roles, terminal, progress, precisions=precisions) as workers,
        stop.listening(),
    ):
        reached = run_to_end(serve_and_train())
    if stop.number is not None and not (reached and folder.is_exported(reached)):
        saved = max(folder.checkpoints.steps(), default=0)
        progress.resume(saved, (row for row in folder.logs.rows(METRICS) if row["step"] <= saved))
        where = f"Saved step {saved}" if reached else f"Stopped at the last checkpoint, that of step {saved}"
        raise Stopped(stop.number, f"{where if saved else 'Stopped, with no checkpoint'}. The same command resumes.")


def _trial_prompts(plan: Plan) -> list[Prompt]:
    """Returns the first three prompts that rewards would score, or in a mixture the first of each source."""
    scored = plan.held_out if plan.config.algorithm.supervised else plan.train
    sizes = plan.source_sizes if scored is plan.train and len(plan.source_sizes) > 1 else ()
    prompts = [scored[row] for row in (accumulate(sizes[:-1], initial=0) if sizes else range(min(3, len(scored))))]
    for held_out in plan.held_out if isinstance(plan.config.data.eval, list) else ():
        if held_out.source and all(prompt.source != held_out.source for prompt in prompts):
            prompts.append(held_out)
    return prompts


def _early_finish(plan: Plan, folder: RunFolder, callbacks: Sequence[Callback] = ()) -> EarlyFinish:
    settings = plan.config.run.early_stop
    first = folder.eval_replaced_at() + 1 if str(settings.metric).startswith("eval/") else 0
    logged = folder.logs.rows(METRICS) if settings.metric else ()
    return EarlyFinish(settings, (row for row in logged if row["step"] >= first), callbacks)


async def _reject_damaged(checkpoints: Checkpoints, learners: Learners) -> None:
    """Has the learners read the checkpoints through, from the newest on, until one is whole."""
    while (newest := checkpoints.newest_undamaged()[0]) and (damage := await learners.damage(newest)):
        checkpoints.reject(newest.step, damage)


def _shown_prompts(plan: Plan) -> list[Prompt]:
    """Returns the held-out prompts whose completions a terminal can show."""
    return plan.held_out if plan.config.kind.writes_text else []


def _terminal(plan: Plan) -> Terminal:
    return Terminal(
        held_out=not plan.eval_is_trained,
        pass_of=plan.config.eval.pass_of,
        may_redraw=not plan.config.cluster.in_process,
    )


def _show(plan: Plan, folder: RunFolder, terminal: Terminal) -> None:
    config = plan.config
    check_trackers(config)
    resources = {role: f"{ROLES[role].settings(config).workers} on the cluster" for role in plan.roles}
    if is_embedded(config.cluster.address):
        require_vllm(config)
        for role, placement in _fit(plan, plan.roles, [this_machine()]).items():
            resources[role] = str(placement)
            if placement.uses_gpus:
                require_gpu(role)
    elif "runtime_resources" in folder.path.parts:
        raise InputError(
            f"run.dir: a relative folder lies in Ray's copy of the working directory ({folder.path}), which Ray "
            "deletes; name a folder on storage that all nodes share"
        )
    resumed = folder.resume_point(config, plan.identity)
    if resumed and folder.is_exported(resumed.step) and _early_finish(plan, folder).reason:
        folder.require_unedited(config, plan.identity, "change run.early_stop")
    folder.require_idle()
    actors = {f"{role} actors": text for role, text in resources.items()}
    facts = describe(plan, actors, resumed.step if resumed else None)
    if config.run.mirror:
        facts["mirror"] = Mirror(config.run).check(folder)
    terminal.facts(facts)


@contextmanager
def _workers(
    plan: Plan,
    roles: Sequence[str],
    terminal: Terminal,
    progress: Progress,
    checkpoint: Path | None = None,
    precisions: Precisions | None = None,
) -> Iterator[Workers]:
    config = plan.config
    embedded = is_embedded(config.cluster.address)  # before connecting, which changes the answer
    needed_bytes = store_bytes(config, plan.published, gpus=False)
    with connect(config.cluster.address, needed_bytes, config.run.shown_name) as connection:
        if LEARNER.name in roles:
            progress.status = replace(progress.status, job=link_run(Path(config.run.dir)))
        if connection.grows and config.cluster.wait_for_nodes:
            with progress.waiting_for("the autoscaler") as wait:
                grow_cluster(config, roles, wait)
        placements = _fit(plan, roles, cluster_nodes())
        if connection.dashboard:
            terminal.say(f"Ray dashboard: http://{connection.dashboard} (`ray get-auth-token` prints its token)")
        if not embedded:
            described = "; ".join(f"{role} {placement}" for role, placement in placements.items())
            progress.emit("note", f"Workers: {described}")
        yield Workers(
            StartContext(config, checkpoint, plan.reward_context),
            placements,
            connection,
            progress,
            precisions,
            partial(resident_roles, placements),
        )


def _fit(plan: Plan, roles: Sequence[str], nodes: Sequence[Node]) -> dict[str, Placement]:
    placements = place(plan.config, roles, nodes)
    if learner := placements.get("learner"):
        check_store(store_bytes(plan.config, plan.published, gpus=learner.gpus > 0), placements, nodes)
    return placements
