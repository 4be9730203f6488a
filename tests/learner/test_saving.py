"""A rank's checkpoint is written while it trains on."""

import threading

import pytest
from safetensors.torch import save_file

from rlsys import RunError
from rlsys.learner import storage, worker
from rlsys.utils import memory
from tests import plain, tiny
from tests.local import LocalJob, random_rewards


def train_a_batch(job):
    groups = job.rollout.generate(tiny.requests(2, job.version))
    job.train(groups, random_rewards(groups, 0))


@pytest.fixture
def disk(monkeypatch):
    """No file is written until this is set."""
    is_free = threading.Event()
    monkeypatch.setattr(storage, "save_file", lambda *arguments: is_free.wait(60) and save_file(*arguments))
    yield is_free
    is_free.set()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_checkpoint_holds_the_weights_from_before_the_steps_that_overtook_it(configure, tmp_path, disk, stage):
    config = configure(f"cluster.learner.zero_stage={stage}")
    job = LocalJob(config)
    train_a_batch(job)
    before = job.state()
    counters = job.learner.begin_saving(tmp_path, ())
    train_a_batch(job)
    assert not list(tmp_path.glob("*.safetensors")) and not list(tmp_path.glob("receipt-*"))
    disk.set()
    job.learner.finish_saving()
    resumed = LocalJob(config)
    resumed.learner.restore(tmp_path, counters)
    plain.assert_same_state(resumed.state(), before, tolerance=0)
    assert counters["version"] == 1 and any((before[key] != value).any() for key, value in job.state().items())


def test_without_room_for_a_copy_it_waits_for_the_disk(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "available_memory", lambda: 0)
    LocalJob(configure()).learner.begin_saving(tmp_path, ())
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_a_file_that_cannot_be_written_leaves_no_receipt_and_ends_the_next_step(configure, tmp_path, monkeypatch):
    def fill_the_disk(tensors, file):
        if "exp_avg_sq" in file.name:
            raise OSError(28, "No space left on device")
        save_file(tensors, file)

    monkeypatch.setattr(storage, "save_file", fill_the_disk)
    job = LocalJob(configure())
    job.learner.begin_saving(tmp_path, ())
    job.learner._writer.failure(wait=True)
    with pytest.raises(RunError, match=r"a checkpoint could not be written .*No space left"):
        train_a_batch(job)
    assert not list(tmp_path.glob("receipt-*"))


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "9000\n", "memory.stat": "anon 3000\nfile 5000\nshmem 1000\n"},
        {"memory/memory.limit_in_bytes": "9000\n", "memory/memory.stat": "total_rss 3000\nshmem 1000\n"},
    ],
)
def test_a_container_has_only_its_own_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    assert memory.total_memory() > 1e9
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert (memory.total_memory(), memory.available_memory()) == (9000, 5000)
