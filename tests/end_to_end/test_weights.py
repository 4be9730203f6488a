"""Changes in place of whole weights, checkpoints in the background, and the mirror, in whole jobs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import rlsys
from rlsys import InputError, RunError
from rlsys.cluster import weight_sync
from rlsys.cluster.learners import Learners
from rlsys.cluster.roles import LEARNER, ROLLOUT
from rlsys.runs.checkpoints import Checkpoint
from rlsys.runs.folder import RunFolder
from tests import s3
from tests.end_to_end import read_log

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_connection")]


def weights_of(result):
    return load_file(result.model_dir / "model.safetensors")


def test_changes_give_the_same_run_as_whole_weights_and_a_wrong_base_costs_only_its_worker(
    configure, tmp_path, monkeypatch
):
    class Forgetful(ROLLOUT.actor):
        def load(self, version, buckets, is_base):
            buckets = list(buckets)
            if version == 3 and not hasattr(next(iter(buckets[0].values())), "dtype"):
                next(self._worker.engine.policy.parameters()).data[5, 5] += 1
            super().load(version, buckets, is_base)

    common = [
        "run.steps=5",
        "model.precision=bf16",
        "optimizer.lr=3e-6",
        "optimizer.eps=1e-8",
        "algorithm.name=dr_grpo",
    ]
    whole = rlsys.train(configure(*common, "sync.sparse=false", f"run.dir={tmp_path}/whole"))
    arriving, sent = weight_sync._Arriving, []
    monkeypatch.setattr(weight_sync, "_Arriving", lambda *refs: sent.append(bool(refs[1])) or arriving(*refs))
    monkeypatch.setattr(ROLLOUT, "actor", Forgetful)
    sparse = rlsys.train(configure(*common))
    assert sent == [False, True, True, True, False, True]
    (restart,) = (event["message"] for event in read_log(sparse.run_dir, "events") if event["event"] == "restart")
    assert restart.startswith("rollout 0 held another model.model.embed_tokens.weight")
    size = 2 * sum(weight.numel() for weight in weights_of(whole).values())
    for ours, theirs in zip(read_log(sparse.run_dir), read_log(whole.run_dir), strict=True):
        assert 0 < ours.pop("sync/bytes") < size / 10 and theirs.pop("sync/bytes") == size
        assert ours == theirs
    torch.testing.assert_close(weights_of(sparse), weights_of(whole), rtol=0, atol=0)


def test_a_run_trains_on_while_it_saves_and_resumes_past_damage_and_from_its_mirror(configure, tmp_path, monkeypatch):
    common = ["run={steps: 6, checkpoint_every: 2}", "algorithm.name=dr_grpo", "sync.offset=1"]
    train, has_receipts, trained = Learners.train, Checkpoint.has_receipts, []

    async def counting(learners, batch):
        trained.append(RunFolder(tmp_path / "plain").checkpoints.steps())
        return await train(learners, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Learners, "train", counting)
        patch.setattr(
            Checkpoint, "has_receipts", lambda own, ranks: len(trained) > min(own.step, 5) and has_receipts(own, ranks)
        )
        plain = rlsys.train(configure(*common, f"run.dir={tmp_path}/plain"))
    assert trained[2] == [] and trained[4] == [2]  # steps 3 and 5 began before the checkpoints of 2 and 4 were complete

    folder = RunFolder(tmp_path / "run")
    with s3.server() as options:
        common += ["run.mirror=s3://runs/one", f"run.mirror_options={json.dumps(options)}"]
        (reward := tmp_path / "reward.py").write_text(
            "from pathlib import Path\nfrom tests.tasks import echo as right\n"
            "def echo(completions, answer, trainer_state):\n"
            "    assert trainer_state.global_step < 5 or Path(__file__).with_name('mended').exists()\n"
            "    return right(completions, answer)\n"
        )
        config = configure(*common, f"rewards.0.fn={reward}:echo")
        with pytest.raises(RunError, match="AssertionError"):
            rlsys.train(config)
        (tmp_path / "mended").touch()
        assert folder.checkpoints.steps() == [2, 4]
        shutil.copytree(folder.path, damaged := tmp_path / "damaged")
        shutil.rmtree(folder.path)
        resumed = rlsys.train(config)
        shutil.rmtree(folder.path)
        assert rlsys.train(config) == resumed
    assert read_log(resumed.run_dir) == read_log(plain.run_dir)
    torch.testing.assert_close(weights_of(resumed), weights_of(plain), rtol=0, atol=0)

    for file in damaged.glob("checkpoints/step-000004/[we]*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(InputError, match=r"weights-00000.safetensors is missing, or not as it was written"):
        rlsys.export(damaged, tmp_path / "exported")
    mended = rlsys.train(configure(*common[:3], f"rewards.0.fn={reward}:echo", f"run.dir={damaged}"))
    assert [event["event"] for event in read_log(damaged, "events")].count("damaged") == 1
    torch.testing.assert_close(weights_of(mended), weights_of(plain), rtol=0, atol=0)


def test_a_checkpoint_that_cannot_be_written_ends_the_run_with_its_cause(configure, monkeypatch):
    class OnAFullDisk(LEARNER.actor):
        def begin_saving(self, *arguments, **options):
            from rlsys.learner import storage

            def fill_the_disk(tensors, file):
                raise OSError(28, "No space left on device")

            storage.save_file = fill_the_disk
            return super().begin_saving(*arguments, **options)

    monkeypatch.setattr(LEARNER, "actor", OnAFullDisk)
    config = configure("run={steps: 4, checkpoint_every: 1}", "algorithm.name=dr_grpo")
    with pytest.raises(RunError, match=r"a checkpoint could not be written .*No space left"):
        rlsys.train(config)
    assert not RunFolder(config.run.dir).checkpoints.steps()


def test_a_run_that_stops_early_is_evaluated_and_is_no_result_of_an_edited_reward(configure, tmp_path):
    (reward := tmp_path / "early.py").write_text("def f(completions): return [1.0] * len(completions)")
    early = "run={steps: 4, early_stop: {metric: reward/mean, target: 1}}"
    config = configure(early, f'rewards=[{{fn: "{reward}:f"}}]', "algorithm.name=dr_grpo")
    config.data.eval = config.data.train
    result = rlsys.train(config)
    assert [(row["step"], row["eval/reward"]) for row in result.metrics] == [(0, 1), (1, 1)]
    assert (result.run_dir / "best/model.safetensors").exists()
    reward.write_text("def f(completions): return [0.0] * len(completions)")
    with pytest.raises(InputError, match=r"no result of these inputs: .*or change run\.early_stop"):
        rlsys.train(config)
