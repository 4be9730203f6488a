"""Offload, and leaving the device between turns. A CPU goes through the same moves."""

import gc

import pytest
import torch

from rlsys.learner.engine import Rendezvous
from rlsys.learner.worker import LearnerWorker
from rlsys.rollout.worker import RolloutWorker
from tests import plain, tiny
from tests.local import LocalJob, compare_with_plain, random_rewards, train


@pytest.mark.parametrize(("stage", "offload"), [(1, "optimizer"), (2, "optimizer"), (3, "optimizer"), (3, "all")])
def test_offload_makes_the_plain_update_and_its_checkpoint_loads_anywhere(configure, tmp_path, stage, offload):
    config = configure("algorithm.name=ppo", f"cluster.learner={{zero_stage: {stage}, offload: {offload}}}")
    compare_with_plain(config)
    jobs = LocalJob(config), LocalJob(configure("algorithm.name=ppo"))
    for source, destination in (jobs, jobs[::-1]):
        groups = source.rollout.generate(tiny.requests(2))
        source.train(groups, random_rewards(groups, 0))
        destination.learner.restore(tmp_path, source.learner.save(tmp_path, ())[0])
        plain.assert_same_state(destination.state(), source.state(), tolerance=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_a_resting_learner_holds_next_to_nothing(configure, model, tmp_path, stage, precision):
    def held():
        tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
        storages = [
            t.untyped_storage() for t in tensors if t.is_cpu and not t.is_mkldnn and not torch._is_functional_tensor(t)
        ]
        return {storage.data_ptr(): storage.nbytes() for storage in storages if storage.resizable()}

    config = configure(f"model.path={model(intermediate_size=4096)}", f"cluster.learner.zero_stage={stage}")
    config.model.precision, config.algorithm.reference.beta = precision, 0
    groups, before = RolloutWorker(config).generate(tiny.requests(2)), held()
    learner = LearnerWorker(config, Rendezvous(str(tmp_path / "store")))
    train(learner, config, groups, random_rewards(groups, 0))
    awake = sum(size for at, size in held().items() if at not in before)
    learner.rest()
    assert sum(size for at, size in held().items() if at not in before) < 0.02 * awake


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "override",
    [
        *(f"cluster.learner.zero_stage={stage}" for stage in range(4)),
        *(f"cluster.learner={{zero_stage: {stage}, offload: optimizer}}" for stage in (2, 3)),
        "lora.rank=2",
    ],
)
def test_resting_between_steps_changes_nothing(configure, override, precision):
    config = configure(override, f"model.precision={precision}", "algorithm={name: ppo, reference: {payload: hidden}}")
    awake, resting = LocalJob(config), LocalJob(config)
    for batch in range(3):
        for job in (awake, resting):
            for worker in (job.learner, job.rollout, job.reference) if job is resting else ():
                worker.rest()
                worker.wake()
            groups = job.rollout.generate(tiny.requests(2, batch))
            job.train(groups, random_rewards(groups, batch))
    plain.assert_same_state(resting.state(), awake.state(), tolerance=0)
