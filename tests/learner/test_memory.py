"""ZeRO's offload, and workers that leave their GPU to a colocated role. A CPU goes through the same moves."""

import copy
import gc

import pytest
import torch

from rlsys.kinds.interleaved.bsq import BSQCodec
from rlsys.kinds.world.fsq import FSQCodec
from rlsys.model import loading
from rlsys.training.plan import make_plan
from tests import plain, tiny, worlds
from tests.local import LocalJob, compare_with_plain, random_rewards, requests_for, save


@pytest.mark.parametrize(("stage", "offload"), [(1, "optimizer"), (2, "optimizer"), (3, "optimizer"), (3, "all")])
def test_offload_makes_the_plain_update_and_its_checkpoint_loads_anywhere(configure, tmp_path, stage, offload):
    config = configure("algorithm.name=ppo", f"cluster.learner={{zero_stage: {stage}, offload: {offload}}}")
    compare_with_plain(config)
    jobs = LocalJob(config), LocalJob(configure("algorithm.name=ppo"))
    for source, destination in (jobs, jobs[::-1]):
        groups = source.rollout.generate(tiny.requests(2))
        source.train(groups, random_rewards(groups, 0))
        destination.learner.restore(tmp_path, save(source.learner, tmp_path)[0])
        plain.assert_same_state(destination.state(), source.state(), tolerance=0)


@pytest.fixture
def separate_memory(monkeypatch):
    """As on a GPU, no weight shares its memory with a mapped file or a NumPy array. Such memory cannot be freed."""
    load_model = loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *args, **kwargs: copy.deepcopy(load_model(*args, **kwargs)))
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)


def live_storages():
    """Returns the memory of every tensor in the process, whoever holds it."""
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    dense = (t for t in tensors if t.is_cpu and not t.is_mkldnn and not torch._is_functional_tensor(t))
    return {tensor.untyped_storage() for tensor in dense}


def assert_offloading_frees_all_and_changes_nothing(config):
    """Trains two batches in two jobs. Between them, one job's learner, rollout and reference are offloaded."""
    plan = make_plan(config)

    def train_batch(job, batch):
        job.sync()
        groups = job.rollout.generate(requests_for(plan.train[batch : batch + 2]))
        job.train(groups, random_rewards(groups, batch))

    resident = LocalJob(plan.config)
    for batch in range(2):
        train_batch(resident, batch)
    expected = resident.state()

    before = live_storages()
    job = LocalJob(plan.config)
    workers = [worker for worker in (job.learner, job.rollout, job.reference) if worker]
    train_batch(job, 0)
    weight_bytes = 4 * sum(shape.numel() for shape in job.learner.engine.shapes.values())
    assert sum(storage.nbytes() for storage in live_storages() - before) > 3 * weight_bytes
    for _ in range(2):  # the second time, the reference has kept its copies
        for worker in workers:
            worker.sleep()
        gc.collect()
        assert [storage.nbytes() for storage in live_storages() - before if storage.nbytes()] == []
        for worker in workers:
            worker.wake()
    train_batch(job, 1)
    plain.assert_same_state(job.state(), expected, tolerance=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "override",
    [
        *(f"cluster.learner.zero_stage={stage}" for stage in range(4)),
        *(f"cluster.learner={{zero_stage: {stage}, offload: optimizer}}" for stage in (2, 3)),
        "lora.rank=2",
        "cluster={learner: {zero_stage: 3}, reference: {on_learners: true}}",
    ],
)
def test_offloaded_workers_with_a_critic_and_a_reference_head(configure, separate_memory, override, precision):
    algorithm = "algorithm={name: ppo, reference: {beta: 0.1, divergence: jsd, payload: hidden}}"
    assert_offloading_frees_all_and_changes_nothing(configure(override, f"model.precision={precision}", algorithm))


def test_offloaded_workers_with_a_frozen_vision_tower(configure_seeing, separate_memory):
    assert_offloading_frees_all_and_changes_nothing(configure_seeing("qwen2_vl"))


def test_offloaded_workers_of_a_world_model(configure_world, instructed, separate_memory, tmp_path):
    """Its head is a view of the model's, and its codec has weights."""
    FSQCodec(16, 16, 8, [worlds.CODES], 4).save(tmp_path)
    config = configure_world(*instructed, f"world.codec={tmp_path}", "algorithm.reference.payload=hidden")
    assert_offloading_frees_all_and_changes_nothing(config)


def test_offloaded_workers_of_an_interleaved_model(configure_drawing, separate_memory, tmp_path):
    BSQCodec(4, 8, 4, 3, 4).save(tmp_path)
    config = configure_drawing("algorithm.reference.beta=0.1")
    config.interleaved.codec = str(tmp_path)
    config.interleaved.codec_args = {}
    assert_offloading_frees_all_and_changes_nothing(config)
