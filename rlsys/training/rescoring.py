"""`rlsys rescore`: a job's rewards on the samples that a run has logged. It loads no policy, and writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from statistics import fmean
from typing import Any, cast

import numpy as np

from rlsys.config.schema import Config
from rlsys.errors import InputError
from rlsys.kinds import detect_kind
from rlsys.reporting.samples import LoggedGroup, Selection, logged_groups
from rlsys.reporting.terminal import Terminal, number
from rlsys.rewards.arguments import TrainerState
from rlsys.rewards.totals import with_totals
from rlsys.rewards.worker import RewardWorker
from rlsys.rollout.completions import Completions
from rlsys.runs.folder import RunFolder
from rlsys.trajectory import TEXT, TIE, Group, GroupRecord, Prompt, Ref, Segment, Trajectory, completions_of
from rlsys.utils.redaction import redact
from rlsys.utils.seeding import Stream, stream_seed
from rlsys.utils.text import one_line

_MOST_SHOWN = 5  # of the samples whose reward has changed most


def rescored_rows(config: Config, selection: Selection) -> Iterator[dict[str, Any]]:
    """Yields the selected rows of the run in `run.dir`, with new rewards, and the logged ones as `before`."""
    folder = RunFolder.existing(config.run.dir)
    identity = (folder.record() or {})["identity"]
    model = replace(config.model, revisions=identity.get("revisions", {}) | config.model.revisions)
    config = replace(config, model=replace(model, kind=detect_kind(config, model.folder())))
    if config.kind.has_extra_heads:
        raise InputError(
            f"the logs hold no pictures, so samples of model.kind {config.model.kind} cannot be scored again"
        )
    data = config.kind.load_data(datetime.fromisoformat(identity["started"]))
    prompts = data.held_out if selection.held_out else data.train
    completions = Completions(config.kind.load_tokenizer(), config.rollout)
    workers = {role: RewardWorker(config, None, role) for role in {reward.role for reward in config.rewards}}
    environment = next((reward.name for reward in config.rewards if reward.fn == "environment"), None)
    for logged in logged_groups(folder, selection):
        rows = [row for row in logged if "completion_ids" in row or "failure" not in row]  # not the failed episodes
        if not rows:
            continue
        prompt = _prompt_of(rows, prompts)
        group = Group(tuple(_trajectory(row, prompt, completions, environment) for row in rows))
        trained = rows[0]["step"] - (not selection.held_out)
        state = TrainerState(trained, config.run.steps, trained * config.data.prompts_per_step / len(data.train))
        seed = stream_seed(config.run.seed, Stream.SAMPLING, trained, rows[0]["group"], 0)
        by_reward = [
            workers[reward.role].score(index, [(prompt, group)], seed, state)[0]
            if config.scores_source(reward, prompt.source)
            else None
            for index, reward in enumerate(config.rewards)
        ]
        scored = with_totals(config, GroupRecord(prompt, cast(Ref[Group], None), completions_of(group)), by_reward)
        for member, row in enumerate(rows):
            now = {
                "reward": scored.rewards[member],
                "scores": {name: own[member] for name, own in scored.scores.items()},
            }
            kept = {key: row[key] for key in ("step", "group", "prompt_id", "source", "completion")}
            yield kept | now | {"before": {"reward": row["reward"], "scores": row["scores"]}}


def show_rescored(rows: Sequence[dict[str, Any]]) -> None:
    """Prints the mean of each reward before and now, and the samples whose reward has changed most."""
    terminal = Terminal()
    sides = [[row["before"] for row in rows], rows]
    names = dict.fromkeys(name for side in sides for row in side for name in row["scores"])
    table = [["", "logged", "now"], ["reward", *(_mean([row["reward"] for row in side]) for side in sides)]]
    table += [[name, *(_mean([row["scores"].get(name) for row in side]) for side in sides)] for name in names]
    terminal.table(table)
    changed = sorted((row for row in rows if _change(row) > TIE), key=_change, reverse=True)
    terminal.say(f"The reward has changed for {len(changed):,} of {len(rows):,} samples.")
    for row in changed[:_MOST_SHOWN]:
        change = f"{number(row['before']['reward'])} to {number(row['reward'])}"
        terminal.say(
            f"step {row['step']}, prompt {row['prompt_id']}: from {change}: {one_line(row['completion'], 200)}"
        )


def _prompt_of(rows: LoggedGroup, prompts: Sequence[Prompt]) -> Prompt:
    """Returns the prompt of a logged group. Raises InputError if the logs or the data do not allow that."""
    first = rows[0]
    where = f"the samples of step {first['step']} for prompt {first['prompt_id']!r}"
    if any(row.get("completion_ids") is None for row in rows):
        raise InputError(f"{where} have no tokens: an earlier release logged them, or one holds a secret")
    prompt = prompts[first["row"]] if first["row"] < len(prompts) else None
    logged_start = next((row["prompt"][:1000] for row in rows if row["prompt"]), "")
    if prompt is None or prompt.id != first["prompt_id"] or not redact(prompt.text).startswith(logged_start):
        raise InputError(f"data: {where} are of a row that is no longer at its place; name the run's own data")
    return prompt


def _trajectory(row: dict[str, Any], prompt: Prompt, completions: Completions, environment: str | None) -> Trajectory:
    """Returns a logged sample as rewards get it. An episode's own reward is logged under the name `environment`.

    Of an episode, the tokens between the policy's turns are not known.
    """
    ids = np.array(row["completion_ids"], np.int32)
    if not row.get("segments"):
        return completions.trajectory(prompt.tokens, (), ids, np.zeros(len(ids)), ended=not row["truncated"])
    messages = _last_branch(row["segments"])
    turns = messages[next(index for index, message in enumerate(messages) if "sampled_tokens" in message) :]
    last = ids[-turns[-1]["sampled_tokens"] :]
    ended = completions.ends(last.tolist()) or not row["truncated"]
    return replace(
        completions.trajectory(prompt.tokens, (), last, np.zeros(len(last)), ended=ended),
        segments=(Segment.continuing(prompt.tokens, TEXT, ids, np.zeros(len(ids))),),
        truncated=row["truncated"],
        turns=[{key: value for key, value in message.items() if key != "sampled_tokens"} for message in turns],
        transcript="\n".join(message["content"] for message in turns),
        environment_reward=row["scores"].get(environment),
    )


def _last_branch(segments: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages of an episode's last segment, after those of the segments that it goes on from."""
    segment = segments[-1]
    messages = list(segment["messages"])
    while segment["after"]:
        index, last_message = segment["after"]
        segment = segments[index]
        messages = segment["messages"][: last_message + 1] + messages
    return messages


def _change(row: dict[str, Any]) -> float:
    pair = row["before"]["reward"], row["reward"]
    return float(pair[0] != pair[1]) if None in pair else abs(pair[0] - pair[1])


def _mean(values: Sequence[float | None]) -> str:
    numbers = [value for value in values if value is not None]
    return number(fmean(numbers) if numbers else None)
