"""From prompts to unscored groups: on a rollout worker, or as episodes between one and an environment worker."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlsys.cluster.actors import EngineLost, EnvironmentActor, GroupSummary, RemoteEngine, RolloutActor
from rlsys.cluster.calls import WorkerLost, result
from rlsys.cluster.remote import ActorHandle, remote_call
from rlsys.cluster.roles import ENVIRONMENT, ROLLOUT
from rlsys.cluster.weight_sync import Published
from rlsys.cluster.work import Label
from rlsys.cluster.work_units import unit_size, waves
from rlsys.cluster.workers import Workers
from rlsys.config.schema import Config
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.trajectory import GroupRecord, Prompt, Ref, Request

_Generated = tuple[list[GroupSummary], list[Ref[Any]]]  # the references are to each group, and then to its pixels


@dataclass(frozen=True)
class Draw:
    """A group that is to be made."""

    prompt: Prompt
    seed: int
    journal_file: Path | None = None  # as in `Request`


def work_units(config: Config, workers: Workers, prompts: int, params: SamplingParams) -> list[range]:
    """Returns the indices of `prompts` prompts, cut into the parts that each go to a worker in one call."""
    count = max(workers.pool(ROLLOUT).size, workers.pool(ENVIRONMENT).size if config.env.is_on else 0)
    size = unit_size(config, count, prompts, params.width)
    return [range(start, min(start + size, prompts)) for start in range(0, prompts, size)]


async def generate(
    config: Config,
    workers: Workers,
    draws: Sequence[Draw],
    weights: Published | None,
    params: SamplingParams,
) -> list[GroupRecord]:
    """Returns an unscored group for each draw, all from one rollout worker."""
    with_row = config.env.is_on
    requests = [draw.prompt.request(draw.seed, with_row=with_row, journal_file=draw.journal_file) for draw in draws]
    count = len(requests)
    label = Label("the rollout", [request.prompt_id for request in requests])
    push = weights.push if weights else None
    pool = workers.pool(ROLLOUT)
    if config.env.is_on:
        summaries, refs = await pool.lend(lambda engine: _play(workers, engine, requests, params), label, push)
    else:
        call = remote_call(RolloutActor.generate, requests, params)
        # In streaming, a call shares its engine with any number of others, so its time says nothing.
        rounds = None if config.sync.streaming else waves(config, count, params.width)
        summaries, refs = await pool.produce(call, 2 * count, label, push, rounds)
    for note in (note for summary in summaries for note in summary.notes):
        workers.monitor.note(note)
    return [
        GroupRecord(
            draw.prompt,
            ref,
            summary.completions,
            draw.seed,
            summary.diagnostics,
            pixels,
            summary.prefilled,
            summary.failures,
            summary.receipt,
        )
        for draw, summary, ref, pixels in zip(draws, summaries, refs[:count], refs[count:], strict=True)
    ]


async def _play(
    workers: Workers, engine: ActorHandle[RolloutActor], requests: list[Request], params: SamplingParams
) -> _Generated:
    """Has an environment worker play the requests with a borrowed `engine`. Raises WorkerLost if that is lost."""
    unit = uuid.uuid4().hex
    call = remote_call(EnvironmentActor.play, RemoteEngine(engine), unit, requests, params)
    label = Label("the episodes", [request.prompt_id for request in requests])
    # A call whose engine was lost may still be finishing some of the same episodes.
    files = frozenset(request.journal_file for request in requests if request.journal_file)
    try:
        generated = await workers.pool(ENVIRONMENT).produce(call, 2 * len(requests), label, rounds=None, claims=files)
    except EngineLost as lost:
        raise WorkerLost(str(lost)) from None
    await result(engine.send(remote_call(RolloutActor.end_unit, unit)), ROLLOUT)
    return generated
