"""Streaming and the journal through the real loop."""

import asyncio
import json
import os
import signal
import time
from collections import Counter

import pytest

import rlsys
from rlsys import cli
from rlsys.cluster.connection import connect
from rlsys.reporting.recorder import Recorder
from rlsys.runs.folder import RunFolder
from rlsys.runs.journal.folder import Journal
from rlsys.runs.status import RunStatus
from rlsys.training.streaming import StreamedBatches
from rlsys.utils.waiting import in_thread
from tests import tiny
from tests.end_to_end import read_log
from tests.nodes import until

pytestmark = pytest.mark.ray

WAITING = """
import os, time
from tests.programs import say

def run(base_url, api_key, prompt, behaviour, gate):
    reply = say(base_url, api_key, prompt)
    if behaviour == "raises" and not os.path.exists(gate + ".mended"):
        raise ConnectionError("the sandbox is down")
    while behaviour == "slow" and not os.path.exists(gate):
        time.sleep(0.05)
    return len(say(base_url, api_key, prompt, reply, "g"))
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(shared_ray):
    with connect(None) as connection:
        yield connection


@pytest.fixture
def waiting(configure, tmp_path):
    """A streaming job of one pass over a row for each of the `ways` in which its agent behaves, two to a step."""

    def config(ways, *overrides):
        (tmp_path / "waiting.py").write_text(WAITING)
        rows = [{"id": f"{way}-{row}", "prompt": "e", "behaviour": way} for row, way in enumerate(ways)]
        env = {"agent": f"{tmp_path}/waiting.py:run", "args": {"gate": f"{tmp_path}/gate"}, "timeout": 300}
        data = f"data={{train: {tiny.write_rows(tmp_path / 'ways.jsonl', rows)}, prompts_per_step: 2, shuffle: false}}"
        sync = "sync={streaming: true, offset: 2}"
        return configure("rewards=[]", f"env={json.dumps(env)}", data, f"run.steps={len(ways) // 2}", sync, *overrides)

    return config


def test_the_learner_goes_on_without_a_slow_episode_until_that_is_due_and_then_waits(waiting, tmp_path, capsys):
    config = waiting(["slow", *["fast"] * 11])
    folder = RunFolder(config.run.dir)
    training = in_thread(lambda: rlsys.train(config))
    try:
        until(lambda: folder.record() and (RunStatus.of(folder).step, RunStatus.of(folder).groups) == (2, [1, 5]), 120)
        time.sleep(1)
        assert cli.main(["status", config.run.dir]) == 0
    finally:
        (tmp_path / "gate").touch()
        result = training.result()
    shown = capsys.readouterr().out
    assert "1 groups running, and 5 finished; the learner waits for prompt slow-0" in shown
    assert "of step 2, and rollout for the learner in" in shown and "versions old, and at most 1" in shown
    samples = read_log(result.run_dir, "samples")
    assert set(Counter(sample["prompt_id"] for sample in samples).values()) == {4} and len(samples) == 48
    for sample in (sample for sample in samples if sample["prompt_id"] == "slow-0"):
        turns = [message["sampled_tokens"] for message in sample["segments"][0]["messages"][1::2]]
        assert (sample["step"], sample["version"]) == (3, 0)
        assert sample["tokens_by_version"] == [[0, turns[0]], [2, turns[1]]]
    rows = result.metrics
    assert max(row["policy/staleness_max"] for row in rows) == 2 and 0 < rows[2]["policy/staleness"] < 2
    assert 1 < rows[2]["time/wait_for_slow"] <= rows[2]["time/wait"] and rows[2]["time/rollout_idle"] < 0.5
    assert all(row["text/ratio_mean"] == 1 for row in rows) and rows[2]["policy/importance_weight"] != 1
    assert "of that, for a slow group" in folder.report.read_text() and not folder.journal.path.exists()


def test_groups_that_fail_first_neither_stall_nor_end_a_run_that_is_within_its_share(waiting):
    result = rlsys.train(waiting(["fine", "fine", "fine", "raises"] * 3, "env.max_failed=0.5"))
    samples = read_log(result.run_dir, "samples")
    assert len(samples) == 48 and sum("failure" in sample for sample in samples) == 12


def test_an_outage_ends_the_run_before_any_prompt_is_spent_and_its_episodes_get_another_try(waiting, tmp_path):
    config = waiting(["raises"] * 6)
    with pytest.raises(rlsys.RunError, match=r"24 of 24 failed in the groups up to step 1.*the sandbox is down"):
        rlsys.train(config)
    (tmp_path / "gate.mended").touch()
    assert [row["rollout/failed"] for row in rlsys.train(config).metrics] == [0, 0, 0]


def test_single_turns_learn_with_evaluations_tied_groups_and_two_engines(configure, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.task_rows())
    common = (f"data={{train: {rows}, eval: {rows}}}", "optimizer={lr: 0.003, eps: 1e-8}", "rollout.group_size=8")
    streaming = ("sync={streaming: true, offset: 3}", "cluster.rollout.workers=2", "rollout.tie_retries=1")
    result = rlsys.train(configure(*common, *streaming, "run={steps: 40, eval_every: 20}"))
    first, *steps = result.metrics
    assert steps[-1]["eval/reward"] > first["eval/reward"] + 0.5
    assert max(row["policy/staleness_max"] for row in steps) == 3
    assert rlsys.evaluate(configure(*common, *streaming))["eval/reward"] == pytest.approx(steps[-1]["eval/reward"])


def test_a_job_that_is_to_stop_starts_no_group_that_it_would_abandon(waiting, monkeypatch):
    take, started = StreamedBatches.take, []

    async def interrupted(source, batch):
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(0.5)
        return await take(source, batch)

    config = waiting(["fast"] * 12)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="Saved step 1"):
        patch.setattr(StreamedBatches, "take", interrupted)
        patch.setattr(Journal, "add_start", lambda _, place, version: started.append(place))
        rlsys.train(config)
    assert started == [*range(6)]
    samples = read_log(rlsys.train(config).run_dir, "samples")
    assert Counter(sample["prompt_id"] for sample in samples) == {f"fast-{row}": 4 for row in range(12)}


JUDGE = """
import asyncio

async def judge(completions, log_metric):
    judge.waiting += 1
    await asyncio.sleep(0.5)
    log_metric("together", judge.waiting)
    await asyncio.sleep(0.1)
    judge.waiting -= 1
    return [len(text) for text in completions]

judge.waiting = 0
"""


def test_an_async_reward_still_has_many_groups_at_once(configure, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    rewards = f"rewards=[{{fn: '{tmp_path}/judge.py:judge'}}]"
    result = rlsys.train(configure(rewards, "sync={streaming: true, offset: 3}", "run.steps=4"))
    assert max(row["reward/judge/together"] for row in result.metrics) >= 8


def test_a_replay_does_not_end_a_run_for_the_failures_that_it_had_accepted(waiting, tmp_path, monkeypatch):
    config = waiting(["raises", *["fine"] * 5, "raises", "fine"], "env.max_failed=0.25", "sync.offset=3")
    step = Recorder.step

    def crashing(recorder, row, *others):
        step(recorder, row, *others)
        assert row["step"] != 3, "crashed"

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="crashed"):
        patch.setattr(Recorder, "step", crashing)
        rlsys.train(config)
    before = read_log(config.run.dir, "samples")
    config.env.max_failed = 0.2
    samples = read_log(rlsys.train(config).run_dir, "samples")
    assert samples[:24] == before and len(samples) == 32
