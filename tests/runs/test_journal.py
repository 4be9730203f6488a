"""The journal, as far as it goes without Ray."""

import asyncio
import json
import shutil
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from rlsys import InputError
from rlsys.rollout.worker import RolloutWorker
from rlsys.runs.folder import RunFolder
from rlsys.runs.journal import records
from rlsys.runs.journal.folder import Journal
from rlsys.training.plan import make_plan
from rlsys.trajectory import Failure, GroupRecord
from rlsys.utils import redaction
from tests import games, ledger, tiny
from tests.runs.test_folder import opened, save

RELEASED = Path(__file__).parents[1] / "released/journal-1"


def plainly(value):
    if is_dataclass(value):
        return [type(value).__name__, *(plainly(getattr(value, spec.name)) for spec in fields(value))]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tolist()]
    if isinstance(value, dict):
        return {key: plainly(item) for key, item in value.items()}
    return type(value)(map(plainly, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("kind", ["text", "vision_language", "interleaved", "world"])
def test_a_group_of_any_kind_comes_back_as_it_was_and_is_not_sampled_again(kind, request, tmp_path):
    given = request.getfixturevalue
    config = {
        "text": lambda: given("configure")(),
        "vision_language": lambda: given("configure_seeing")("smolvlm"),
        "interleaved": lambda: given("configure_drawing")(),
        "world": lambda: given("configure_world")(
            "rollout={proposer: sample, diversity_penalty: 0.1}", *given("instructed")
        ),
    }[kind]()
    plan = make_plan(config)
    worker = RolloutWorker(plan.config)
    requests = [plan.train[row].request(row, journal_file=tmp_path / f"journal/{row}.log") for row in range(2)]
    first = worker.generate(requests)
    worker.engine = None
    again = worker.generate(requests)
    assert [group.exact_logprobs for group in (*first, *again)] == [True, True, False, False]
    assert plainly([replace(group, exact_logprobs=True) for group in again]) == plainly(first)
    assert first[0].receipt != first[1].receipt


@pytest.fixture
def play(configure, tmp_path):
    """Plays a group of four with the agent that keeps a ledger. Returns it, and the number of all episodes so far."""
    env = {"agent": "tests.ledger:agent", "args": {"folder": str(tmp_path), "longest": 0}}
    plan = make_plan(configure("rewards=[]", f"env={json.dumps(env)}"))
    request = plan.train[0].request(0, with_row=True, journal_file=tmp_path / "journal/group-0-0.log")
    rollout = RolloutWorker(plan.config)
    return lambda: (games.play(plan.config, [request], rollout)[0], ledger.finished(tmp_path).total())


def test_only_the_episodes_that_the_journal_lacks_are_played(play, tmp_path):
    def rewards(group):
        return {trajectory.environment_reward for trajectory in group.trajectories}

    (first, _), (again, played) = play(), play()
    assert played == 4 and plainly(again.trajectories) == plainly(first.trajectories)
    assert (again.receipt, again.diagnostics, again.prefilled) == (first.receipt, first.diagnostics, first.prefilled)
    file = tmp_path / "journal/group-0-0.log"
    file.write_bytes(file.read_bytes()[:-20])
    mended, played = play()
    assert played == 5 and len(rewards(mended) & rewards(first)) == 3 and mended.receipt != first.receipt
    assert "had a record that was not whole" in mended.notes[0]
    last, played = play()
    assert played == 5 and rewards(last) == rewards(mended) and not last.notes


def test_a_dialogues_reward_is_settled_with_its_group_also_from_the_journal(configure, tmp_path):
    sampling = "rollout={temperature: 12, group_size: 16, max_new_tokens: 4}"
    plan = make_plan(configure("rewards=[]", sampling, f"env={{fn: '{games.__file__}:Doors', max_turns: 3}}"))
    request = plan.train[0].request(0, with_row=True, journal_file=tmp_path / "journal/group.log")
    (first,) = games.play(plan.config, [request])
    lines = request.journal_file.read_bytes().splitlines(keepends=True)
    assert any(b"cut_off" in line for line in lines)
    request.journal_file.write_bytes(b"".join(line for line in lines if b"cut_off" in line))
    (again,) = games.play(plan.config, [request])
    expected = [trajectory.environment_reward for trajectory in first.trajectories]
    assert [trajectory.environment_reward for trajectory in again.trajectories] == expected and min(expected) < -0.2


def test_a_file_that_is_torn_at_any_byte_loses_only_that_record(tmp_path):
    file, values = tmp_path / "file", [{"a": 10**30, 1: (None, "\ud800\n")}, [b"\0", Path("x"), float("inf")], "last"]
    ends = [records.append_record(file, value) and file.stat().st_size for value in values]
    whole = file.read_bytes()
    for size in range(len(whole) + 1):
        file.write_bytes(whole[:size])
        found, is_whole = records.recover_records(file)
        kept = values[: sum(end <= size for end in ends)]
        assert [value for _, value in found] == kept and is_whole == (size in (0, *ends))
        records.append_record(file, "next")
        assert [value for _, value in records.recover_records(file)[0]] == [*kept, "next"]


def test_a_later_format_is_refused_and_left_whole(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "JOURNAL_FORMAT", 2)
        records.append_record(tmp_path / "file", 1)
    with pytest.raises(InputError, match=r"has format 2.*upgrade rlsys"):
        records.recover_records(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size


def test_secrets_stay_out(tmp_path):
    before = redaction.known_secrets()
    redaction.set_secrets(["planted-0451"])
    try:
        records.append_record(tmp_path / "file", Failure("said planted-0451", "", "", [{"content": "planted-0451"}]))
    finally:
        redaction.set_secrets(before)
    assert b"planted" not in (tmp_path / "file").read_bytes()


def test_the_stored_format_opens(configure, tmp_path):
    shutil.copytree(RELEASED, tmp_path / "journal")
    journal = Journal(tmp_path)
    plan = make_plan(configure("rewards=[]", "env.agent=tests.programs:forgetful"))
    request = plan.train[0].request(0, with_row=True, journal_file=journal.group_file(0, 0))
    (group,) = games.play(plan.config, [request], rollout=RolloutWorker(plan.config))
    history = journal.history(pytest.fail)
    assert (history.starts, history.batches) == ({0: 0}, {0: [0]})
    rewards = history.scored(GroupRecord(None, None, (), receipt=group.receipt)).rewards
    assert [trajectory.environment_reward for trajectory in group.trajectories] == rewards and len(rewards) == 4
    assert all(len(trajectory.versions) == len(trajectory.ids()) > 1 for trajectory in group.trajectories)


def fill(journal):
    """Three groups with a failure each, of which batches have taken two; and two evaluations."""
    for place in range(3):
        journal.add_start(place, 0)
        for suffix in (".log", ".failed"):
            records.append_record(journal.group_file(place, 0).with_suffix(suffix), 0)
        failures = {"judge": {0: Failure("is down", "down")}}
        journal.add_scores(place, GroupRecord(None, None, (), receipt=f"of {place}", reward_failures=failures))
    for step in (1, 2):
        asyncio.run(journal.add_batch(step - 1, [2 - step]))
        records.append_record(journal.evaluation_file(step, 0, None), 0)


def names(journal):
    return sorted(file.name[:6] if file.name.startswith("eval") else file.name for file in journal.path.glob("[eg]*"))


def test_a_checkpoint_cuts_what_it_has_trained_and_only_untrained_failures_are_forgotten(tmp_path):
    fill(journal := Journal(tmp_path))
    asyncio.run(journal.cut(1))
    history = journal.history(pytest.fail)
    assert (history.starts, history.batches, [*history.scores]) == ({0: 0, 2: 0}, {1: [0]}, ["of 0", "of 2"])
    journal.forget_failures()
    assert names(journal) == ["eval-2", "group-0-0.failed", "group-0-0.log", "group-2-0.log"]
    assert [*journal.history(pytest.fail).scores] == ["of 0"]
    asyncio.run(journal.add_batch(2, [2]))
    asyncio.run(journal.cut(3))
    journal.remove_if_empty()
    assert not journal.path.exists()


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize(
    ("edited", "keeps_episodes", "keeps_scores"),
    [(None, True, True), ("judge.py", True, False), ("game.py", False, False), ("rows", False, False)],
)
def test_a_resume_keeps_what_its_own_inputs_would_give(
    configure, tmp_path, has_checkpoint, edited, keeps_episodes, keeps_scores
):
    (tmp_path / "game.py").write_text("def run(base_url): pass\n")
    (tmp_path / "judge.py").write_text("def run(completions): return [0] * len(completions)\n")
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows := tiny.task_rows(40))
    functions = (f"env.agent={tmp_path}/game.py:run", f"rewards=[{{fn: '{tmp_path}/judge.py:run'}}]")
    config = configure(f"data.train={file}", *functions)
    folder = RunFolder(config.run.dir)
    with opened(config):
        if has_checkpoint:
            save(folder, 1)
        fill(folder.journal)
    if edited == "rows":
        tiny.write_rows(file, [rows[0] | {"prompt": "e"}, *rows[1:]])
    elif edited:
        (tmp_path / edited).write_text((tmp_path / edited).read_text() + "# mended\n")
    told = []
    with opened(config, lambda _, message: told.append(message)):
        history = folder.journal.history(pytest.fail)
    assert (history.last_begun == 2, bool(history.batches), bool(history.scores)) == (
        *[keeps_episodes] * 2,
        keeps_scores,
    )
    assert ("eval-1" in names(folder.journal)) == keeps_scores
    assert any("are played again" in message for message in told) == (not keeps_episodes)


def test_it_does_not_outlive_the_checkpoint_from_which_it_goes_on(configure):
    folder = RunFolder(configure().run.dir)
    with opened(configure()):
        save(folder, 1)
        save(folder, 2)
        fill(folder.journal)
    (folder.checkpoints.open().path / "weights").write_text("432")
    with opened(configure()) as checkpoint:
        assert checkpoint.step == 1 and not folder.journal.path.exists()
        fill(folder.journal)
    with opened(configure()):
        assert folder.journal.history(pytest.fail).batches
