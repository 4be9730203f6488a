"""Agents and failures through the real loop, on one embedded Ray."""

import json
import os
import threading

import pytest

import rlsys
from rlsys.cluster.connection import connect
from rlsys.runs.folder import RunFolder
from rlsys.runs.status import RunStatus
from tests import tiny
from tests.browser import browser_page
from tests.end_to_end import read_log
from tests.nodes import actor_process, until

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster(shared_ray):
    with connect(None) as connection:
        yield connection


@pytest.fixture
def unreliable(configure, tmp_path):
    """A job with a row for each of the `ways` in which its agent behaves, all of them in each step."""

    def config(ways, *overrides, **args):
        rows = tiny.write_rows(tmp_path / "ways.jsonl", [{"id": way, "prompt": "e", "behaviour": way} for way in ways])
        env = {"agent": "tests.programs:unreliable", "args": args}
        data = f"data={{train: {rows}, eval: {rows}, prompts_per_step: {len(ways)}, shuffle: false}}"
        return configure("rewards=[]", f"env={json.dumps(env)}", data, "run.steps=2", *overrides)

    return config


def test_failures_cost_their_own_trajectories_and_are_shown(unreliable, tmp_path, capfd):
    (tmp_path / "judge.py").write_text(
        "def judge(completions, behaviour): return [1 / (w != 'misjudged') for w in behaviour]"
    )
    judge = f"rewards=[{{fn: '{tmp_path}/judge.py:judge', max_failed: 0.5}}]"
    config = unreliable(["fine", "raises", "dies", "misjudged"], judge, "env.max_failed=0.5")
    result = rlsys.train(config)
    first, *steps = result.metrics
    assert first["eval/failed"] == 0.75 and first["eval/unscored"] == 0
    samples = read_log(result.run_dir, "samples")
    for row in steps:
        trained = [sample for sample in samples if sample["step"] == row["step"] and "failure" not in sample]
        assert [sample["prompt_id"] for sample in trained] == ["fine"] * 4
        assert row["reward/mean"] == sum(sample["reward"] for sample in trained) / 4
        assert (row["rollout/failed"], row["reward/unscored"], row["rollout/segments"]) == (0.75, 0, 1)
        assert row["policy/logprob_gap"] < 1e-4
        assert row["reward/tied_groups"] == (len({sample["reward"] for sample in trained}) == 1)
        for sample in trained:
            (segment,) = sample["segments"]
            assert sample["trained_tokens"] == sum(message.get("sampled_tokens", 0) for message in segment["messages"])
    failures = {sample["prompt_id"]: sample["failure"] for sample in samples if "failure" in sample}
    assert len(samples) == 32 and failures["dies"]["cause"] == "the episode ended its process with status 5"
    assert "ValueError: refused <secret>" in failures["raises"]["traceback"]
    assert failures["misjudged"]["cause"].startswith("the reward judge raised ZeroDivisionError")
    events = [event["event"] for event in read_log(result.run_dir, "events")]
    assert (events.count("restart"), events.count("failed")) == (2, 3)
    written = [file.read_text() for file in result.run_dir.glob("*.*")]
    assert not any("sk-rlsys" in text for text in (*written, *capfd.readouterr()))
    with browser_page() as page:
        page.goto((result.run_dir / "report.html").as_uri())
        assert page.locator("article:visible .sampled").count() == 4 * 2 + 8
        assert page.locator("article:visible summary").first.inner_text().startswith("the episode raised ValueError")


def test_a_step_in_which_every_episode_fails_trains_nothing(unreliable):
    result = rlsys.train(unreliable(["raises"], "env.max_failed=1", "run.steps=1", "eval.pass_at=[1]"))
    row = result.metrics[-1]
    assert (row["rollout/failed"], row["reward/mean"], row["eval/reward"], row["eval/pass@1"]) == (1, None, None, None)


def test_past_the_limit_the_run_stops_with_the_commonest_cause(unreliable):
    told = r"(?s)1 of 2 failed in the evaluation.*env.max_failed \(0.1\).*'raises', raised Val.*Traceback"
    with pytest.raises(rlsys.RunError, match=told):
        rlsys.evaluate(unreliable(["fine", "raises"]))


def test_a_slow_agent_is_no_hung_worker_and_a_lost_engine_costs_no_episode(unreliable, capfd):
    config = unreliable(["fine", "well"], "data.eval=null", "run.steps=1", "cluster.hang_timeout=10", pause=11)
    in_flight = []

    def watch():
        until(lambda: RunFolder(config.run.dir).record() and RunStatus.of(RunFolder(config.run.dir)).episodes, 120)
        in_flight.append(RunStatus.of(RunFolder(config.run.dir)).episodes)
        actor_process(os.getpid(), "Rollout").kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    result = rlsys.train(config)
    watcher.join()
    restarts = [event["message"] for event in read_log(result.run_dir, "events") if event["event"] == "restart"]
    assert len(restarts) == 1 and restarts[0].startswith("rollout 0 died")
    assert "Unhandled error" not in "".join(capfd.readouterr())
    assert (
        in_flight == [8] and result.metrics[0]["rollout/failed"] == 0 and len(read_log(result.run_dir, "samples")) == 8
    )


CROWD = """
import asyncio, os, threading
from tests.programs import say
if os.environ.get("OMP_NUM_THREADS") == "1" and not os.path.exists(flag := __file__ + ".tried"):
    open(flag, "w").close()
    raise ConnectionError("the sandbox is not up yet")
EVERYONE = threading.Barrier(1000, timeout=120)

def plain(base_url, api_key, prompt):
    EVERYONE.wait()
    return len(say(base_url, api_key, prompt))

async def in_a_loop(base_url, api_key, prompt):
    return await asyncio.to_thread(plain, base_url, api_key, prompt)

def run(base_url, api_key, prompt, seed):
    return (plain if seed % 2 else in_a_loop)(base_url, api_key, prompt)
"""


def test_a_thousand_episodes_wait_at_once_on_a_worker_whose_first_start_failed(configure, tmp_path):
    (tmp_path / "crowd.py").write_text(CROWD)
    env = f"env={{agent: '{tmp_path}/crowd.py:run', max_failed: 0, timeout: 180}}"
    sizes = ("data.prompts_per_step=100", "rollout.group_size=10", "run.steps=1", "algorithm.reference.beta=0")
    result = rlsys.train(configure("rewards=[]", env, *sizes))
    assert result.metrics[0]["rollout/turns"] == 1 and result.metrics[0]["rollout/failed"] == 0
    (restart,) = (event["message"] for event in read_log(result.run_dir, "events") if event["event"] == "restart")
    assert "environment 0 did not start" in restart and "the sandbox is not up yet" in restart
