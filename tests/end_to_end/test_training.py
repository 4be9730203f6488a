"""Through the Python API, on one embedded Ray."""

import asyncio
import itertools
from collections import Counter
from dataclasses import replace

import pytest
import ray
import torch
import transformers
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
from safetensors.torch import load_file

import rlsys
from rlsys.cli import main
from rlsys.cluster.connection import connect
from rlsys.cluster.learners import Learners
from rlsys.cluster.pool import Pool
from rlsys.config.loading import to_yaml
from rlsys.data.order import PromptOrder
from rlsys.runs.folder import RunFolder
from rlsys.runs.requests import Requests
from rlsys.runs.status import RunStatus
from rlsys.training.evaluation import Evaluator
from rlsys.training.sources import ScheduledBatches
from tests import plain, tiny
from tests.end_to_end import read_log
from tests.nodes import until

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster(shared_ray):
    with connect(None) as connection:
        yield connection


def test_a_model_learns_and_the_run_folder_tells_the_story(configure, model, tmp_path, capsys):
    starts = map("".join, itertools.product("cdgh", repeat=3))
    rows = [{"prompt": f"{start} {cue}", "answer": answer} for start in starts for cue, answer in ("ae", "bf")]
    config = configure(
        f"model.path={model(spread=0.02)}",
        f"data.train={tiny.write_rows(tmp_path / 'train.jsonl', rows[:-8])}",
        f"data.eval={tiny.write_rows(tmp_path / 'eval.jsonl', rows[-8:])}",
        "data.prompts_per_step=8",
        "run={steps: 60, eval_every: 25, checkpoint_every: 20, max_logged_samples: 30}",
        "rollout={group_size: 8, max_new_tokens: 3}",
        "optimizer={lr: 0.003, eps: 1e-8}",
    )
    result = rlsys.train(config)
    first, *steps = result.metrics
    last, printed = steps[-1], capsys.readouterr().out
    assert first["eval/echo"] < 0.5 and last["eval/echo"] > 0.9 and max(r["reward/mean"] for r in steps) > 0.9
    assert [row["step"] for row in result.metrics] == list(range(61))
    assert [row["step"] for row in result.metrics if "eval/reward" in row] == [0, 25, 50, 60]
    assert all(row["policy/logprob_gap"] < 1e-4 and row["policy/staleness"] == 0 for row in steps)
    assert last["reference/divergence"] > 0.1 and last["time/step"] >= last["time/rollout"] + last["time/learn"]
    assert "Ray dashboard: http://127.0.0.1:" in printed and "after (step 60)" in printed and "eee" in printed

    samples = read_log(result.run_dir, "samples")
    assert Counter(sample["step"] for sample in samples) == dict.fromkeys(range(1, 61), 30)
    assert all(s["reward"] == s["completion"].count(rows[s["prompt_id"] - 1]["answer"]) / 3 for s in samples)
    config.model.kind = "text"
    best = max((row for row in result.metrics if "eval/reward" in row), key=lambda row: row["eval/reward"])
    assert f"at step {best['step']}, is that of {result.run_dir}/best" in printed
    assert rlsys.load_config(result.run_dir / "config.yaml") == config
    assert sorted(path.name for path in (result.run_dir / "checkpoints").iterdir()) == ["step-000040", "step-000060"]

    inputs = transformers.AutoTokenizer.from_pretrained(result.model_dir)("hhh b", return_tensors="pt")
    output = plain.load(result.model_dir).generate(inputs["input_ids"], max_new_tokens=3, do_sample=False)
    assert [tiny.TOKENS[token] for token in output[0, -3:]] == ["f"] * 3

    def held_out(row):
        return {key: value for key, value in row.items() if key == "step" or key.startswith("eval/")}

    assert rlsys.evaluate(config) == held_out(last)
    assert rlsys.evaluate(config, step=0) == held_out(first)
    kept = rlsys.evaluate(replace(config, model=replace(config.model, path=f"{result.run_dir}/best")))
    assert kept["eval/reward"] == best["eval/reward"]
    assert main(["export", str(result.run_dir), str(tmp_path / "early"), "--step", "40"]) == 0
    assert not torch.equal(*(plain.load(folder).lm_head.weight for folder in (tmp_path / "early", result.model_dir)))
    assert rlsys.train(config) == result and "This run is finished" in capsys.readouterr().out


def test_topology_changes_nothing(configure, tmp_path):
    """One of each against two ranks at ZeRO 3, two rollout workers and hidden states, with the run extended."""
    common = ["data.prompts_per_step=3", "rewards.0.fn=TASKS:noise", "algorithm.reference.beta=0.5", "run.steps=4"]
    one = rlsys.train(configure(*common))
    many = [*common, f"run.dir={tmp_path / 'many'}", "algorithm.reference.payload=hidden"]
    rlsys.train(configure(*many, "run.steps=1", "cluster={learner: {zero_stage: 0}, reference: {workers: 2}}"))
    many = rlsys.train(configure(*many, "cluster={learner: {workers: 2, zero_stage: 3}, rollout: {workers: 2}}"))
    assert read_log(one.run_dir, "samples") == read_log(many.run_dir, "samples")
    for ours, theirs in zip(read_log(one.run_dir), read_log(many.run_dir), strict=True):
        for key in ("rollout/prefilled", "policy/computed_tokens"):  # a prefix is shared only within a worker
            assert ours.pop(key) <= theirs.pop(key)
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    start, *ends = (
        load_file(f"{p}/model.safetensors") for p in (configure().model.path, one.model_dir, many.model_dir)
    )
    for name, weight in start.items():
        assert (ends[0][name] - ends[1][name]).norm() < 1e-3 * (ends[0][name] - weight).norm(), name


def test_a_random_reward_is_the_same_however_many_groups_go_in_a_call(configure, tmp_path, monkeypatch):
    (tmp_path / "dice.py").write_text("import random\ndef f(prompts): return [random.random() for _ in prompts]")
    sizes, rewards, call = [], [], Pool.call

    def counting(pool, score, *limits, **options):
        sizes.append(len(score.args[1]))
        return call(pool, score, *limits, **options)

    monkeypatch.setattr(Pool, "call", counting)
    monkeypatch.setattr("rlsys.training.scoring._CALLS", 1)
    for workers in (1, 2):
        given = (f"run={{dir: {tmp_path}/run-{workers}, steps: 1}}", f"rewards=[{{fn: '{tmp_path}/dice.py:f'}}]")
        result = rlsys.train(configure(*given, "data.prompts_per_step=24", f"cluster.reward.workers={workers}"))
        rewards.append([sample["reward"] for sample in read_log(result.run_dir, "samples")])
    assert sizes == [3] * 8 + [1] * 24
    assert rewards[0] == rewards[1] and len(set(rewards[0])) == len(rewards[0]) > 12


def test_rollout_overlaps_a_slow_learner_and_the_store_stays_flat(configure, model, monkeypatch):
    train, collect, used, started, finished, ahead = Learners.train, ScheduledBatches._collect, [], [], set(), []
    held = [1, 1, 2, 2] + [3, 2] * 8

    def stored_versions():
        state = get_state_from_address(ray.get_runtime_context().gcs_address)
        return round(get_memory_info_reply(state).store_stats.object_store_bytes_used / size)

    async def noted_collect(self, batch, weights):
        started.append(batch)
        collected = await collect(self, batch, weights)
        finished.add(batch)
        return collected

    async def slow_train(self, batch):
        """A learner that is not done until all the batches that may run beside it are."""
        async with asyncio.timeout(60):
            while min(self._version + 3, 19) not in finished:
                await asyncio.sleep(0.01)
            # Ray frees an object up to a second after its last reference.
            while (stored := stored_versions()) > held[self._version]:
                await asyncio.sleep(0.1)
        used.append(stored)
        ahead.append(started[-1] - self._version)
        return await train(self, batch)

    monkeypatch.setattr(Learners, "train", slow_train)
    monkeypatch.setattr(ScheduledBatches, "_collect", noted_collect)
    folder = model(intermediate_size=4096)
    config = configure(f"model.path={folder}", "sync={interval: 2, offset: 3}", "run.steps=20", "algorithm.name=rec")
    size = (folder / "model.safetensors").stat().st_size
    rows = rlsys.train(config).metrics
    assert [row["policy/staleness"] for row in rows] == [0, 1, 2, 3, 4] + [3, 4] * 7 + [3]
    assert ahead == [3] * 17 + [2, 1, 0]
    assert used == held
    assert all(row["reference/divergence"] == 0 and "time/reference" not in row for row in rows)


def test_ties_are_replaced_truncated_completions_left_out_and_fallbacks_told(configure, model, capsys):
    config = configure(
        f"model.path={model('bloom', spread=0.02)}",
        "rewards.0.fn=TASKS:unless_e",
        "rollout={tie_retries: 2, group_size: 16, max_new_tokens: 12}",
        "algorithm.skip_truncated=true",
        "sync.offline=true",
        "run.steps=6",
    )
    result, order = rlsys.train(config), PromptOrder(12, 4, 0)
    assert "runs separate sequences, without shared prefixes" in capsys.readouterr().out
    samples = read_log(result.run_dir, "samples")
    assert {(s["truncated"], s["version"]) for s in samples} == {(False, 0)}
    for batch, row in enumerate(result.metrics):
        # Rows with an even number have the answer e, and tie.
        tried = [[order.index(batch, slot, attempt) for attempt in range(3)] for slot in range(4)]
        attempts = [next((n for n, index in enumerate(indices) if index % 2), 2) for indices in tried]
        trained = [s for s in samples if s["step"] == batch + 1]
        assert {s["prompt_id"] for s in trained} == {f"row-{x[n]}" for x, n in zip(tried, attempts, strict=True)}
        assert row["rollout/replaced_groups"] == sum(attempts) and row["policy/staleness"] == batch
        assert len(trained) == 64 * (1 - row["rollout/truncated"]) < 64


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "the reward faulty, on prompt 'row-2', raised KeyError"),
        ("hang", r"the reward faulty on prompt 'row-2' did not return within 2 s \(rewards\[0\].timeout\), on two"),
        ("exit", r"reward 0 died .*, given the reward faulty on prompt 'row-2', after 2 restarts .*max_restarts"),
    ],
)
def test_a_failing_reward_ends_the_job_with_its_cause(configure, fault, message):
    reward = f"rewards=[{{fn: 'TASKS:faulty', timeout: 2, args: {{fault: {fault}}}}}]"
    with pytest.raises(rlsys.RunError, match=message):
        rlsys.evaluate(configure(reward, "data.eval=${data.train}", "cluster.max_restarts=2"))


def test_a_slow_worker_does_not_pace_the_others(configure, tmp_path, capsys):
    reward = f"rewards=[{{fn: 'TASKS:stuck_once', timeout: 60, args: {{folder: {tmp_path}, calls: 12}}}}]"
    assert rlsys.evaluate(configure(reward, "data.eval=${data.train}", "cluster.reward.workers=2"))["eval/reward"] == 1
    assert "restart:" not in capsys.readouterr().out


def test_running_out_of_memory_names_the_setting(configure):
    with pytest.raises(rlsys.RunError, match=r"a learner worker ran out of memory; lower model\.micro_batch_tokens"):
        rlsys.train(configure("algorithm={name: reinforce, surrogate: 'TASKS:hungry'}"))


def test_a_run_folder_that_the_workers_do_not_see_is_refused(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rlsys.InputError, match=r"run\.dir: \w+ 0, on .* does not see .* storage that all nodes share"):
        rlsys.train(configure("run.dir=/proc/self/cwd/run"))  # another folder for each process


def test_a_fork_goes_on_as_its_parent_would_have_and_a_sweep_resumes_as_one(configure, tmp_path, capsys):
    """Off policy and with a critic, so that older versions of the weights and a second optimiser group count."""
    job = configure("algorithm.name=ppo", "sync={interval: 2, offset: 1}", "data.eval=${data.train}")
    (tmp_path / "job.yaml").write_text(to_yaml(job))
    parent = rlsys.train(rlsys.load_config(tmp_path / "job.yaml", ["run={steps: 6, checkpoint_every: 4}"]))
    sweep = tmp_path / "sweep"
    command = [
        "train",
        str(tmp_path / "job.yaml"),
        f"run={{dir: {sweep}, from: {parent.run_dir}, from_step: 4, steps: 6}}",
    ]
    command += ["--sweep", "sync.interval=2,3"]
    (sweep / "sync.interval=2").mkdir(parents=True)
    (notes := sweep / "sync.interval=2/notes.txt").touch()
    assert main(command) == 2  # the first run fails, and the second is trained all the same
    assert "1 of 2 runs failed" in capsys.readouterr().err
    notes.unlink()
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert (
        printed.count("This run is finished") == 1
        and "final eval/reward" in printed
        and (sweep / "report.html").exists()
    )

    assert main([*command, f"run.dir={parent.run_dir}"]) == 2 and "holds a run" in capsys.readouterr().err

    same, other = sweep / "sync.interval=2", sweep / "sync.interval=3"
    assert (same / "model/model.safetensors").read_bytes() == (parent.model_dir / "model.safetensors").read_bytes()
    assert read_log(same)[1:] == read_log(parent.run_dir)[5:]
    assert [row["step"] for row in read_log(other)] == [4, 5, 6]
    assert read_log(other)[0] == read_log(same)[0] != read_log(parent.run_dir)[0] | {"step": 4}
    assert {sample["version"] for sample in read_log(other, "samples")} == {4}
    assert read_log(other)[1]["reference/divergence"] > 1e-3  # from the parent's reference, not from the checkpoint


@pytest.mark.parametrize(
    ("part", "method", "stuck_call", "told", "saved"),
    [
        (Learners, "train", 4, "Stopped at the last checkpoint, that of step 2", 2),
        (Evaluator, "evaluate", 2, "Saved step 3", 3),
    ],
)
def test_a_stalled_job_stops_and_saves_what_its_learners_still_can(
    configure, monkeypatch, part, method, stuck_call, told, saved
):
    work, calls = getattr(part, method), itertools.count(1)

    async def stuck_once(*arguments):
        if next(calls) == stuck_call:
            await asyncio.to_thread(Requests(folder.path).ask, {"stop": True})
            await asyncio.Event().wait()
        return await work(*arguments)

    monkeypatch.setattr(part, method, stuck_once)
    monkeypatch.setattr("rlsys.reporting.progress.LEAST_SLOW_SECONDS", 0)
    monkeypatch.setattr("rlsys.reporting.progress.SLOW_FACTOR", 1)
    config = configure("run={checkpoint_every: 2, eval_every: 3}", "data.eval=${data.train}", "algorithm.name=rec")
    folder = RunFolder(config.run.dir)
    with pytest.raises(KeyboardInterrupt, match=told):
        rlsys.train(config)
    status = RunStatus.of(folder)
    assert (status.state, status.step, folder.checkpoints.open().learner["version"]) == ("stopped", saved, saved)
    # No job has left anything reserved.
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


MEETING = """
import os, threading, rlsys
ALL_OF_A_BATCH = threading.Barrier(16, timeout=60)

class Game:
    def __init__(self, killed):
        self.killed, self.turns = killed, 0

    def step(self, text):
        self.turns += 1
        if self.turns == 1:
            ALL_OF_A_BATCH.wait()
        elif not os.path.exists(self.killed):
            open(self.killed, "w").close()
            os._exit(1)
        return rlsys.Reply("gh", float("e" in text))
"""


def test_an_environment_worker_loses_no_episode_when_it_dies(configure, tmp_path):
    """Each episode waits for three other groups. Batches of two versions are in flight."""
    (tmp_path / "meeting.py").write_text(MEETING)
    env = f"env={{fn: '{tmp_path}/meeting.py:Game', max_turns: 3, args: {{killed: {tmp_path}/killed}}}}"
    lengths = "rollout={max_sequences: 16, min_new_tokens: 3, max_new_tokens: 3}"
    result = rlsys.train(configure(env, lengths, "run.steps=4", "sync.offset=1", "algorithm.reference.beta=0"))
    samples, order = read_log(result.run_dir, "samples"), PromptOrder(12, 4, 0)
    expected = [
        (batch + 1, max(0, batch - 1), f"row-{order.index(batch, slot)}") for batch in range(4) for slot in range(4)
    ]
    assert [(sample["step"], sample["version"], sample["prompt_id"]) for sample in samples[::4]] == expected
    assert [event["event"] for event in read_log(result.run_dir, "events")].count("restart") == 1
    assert all(row["rollout/turns"] == 3 for row in result.metrics)
    # At most the prompts, and for each later turn its observation and the last token of the turn before.
    assert all(0 < row["rollout/prefilled"] <= 4 * 6 + 16 * 2 * 3 for row in result.metrics)
