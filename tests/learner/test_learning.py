import numpy as np
import pytest

from rlsys.plan import make_plan
from rlsys.trajectory import Request
from tests import tasks
from tests.local import RL_PRESETS, LocalJob


@pytest.mark.parametrize("preset", RL_PRESETS)
def test_every_preset_raises_the_reward(configure, model, preset):
    """The answer depends on the prompt, so a policy that ignores it stays at 0.5 or below."""
    settings = ["rollout={group_size: 8, max_new_tokens: 3}", "optimizer={lr: 0.003, eps: 1e-8}"]
    config = configure(f"algorithm.name={preset}", f"model.path={model(spread=0.02)}", *settings)
    job, prompts, means = LocalJob(config), make_plan(config).train[:4], []
    for batch in range(60):
        job.sync()
        groups = job.rollout.generate([Request(p.id, p.tokens, 4 * batch + i) for i, p in enumerate(prompts)])
        rewards = [
            tasks.echo([t.text for t in group.trajectories], [prompt.columns["answer"]] * 8)
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        job.train(groups, rewards)
        means.append(np.mean(rewards))
    assert np.mean(means[:5]) < 0.2 and np.mean(means[-5:]) > 0.6
