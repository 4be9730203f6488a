"""A reward model scores in batches what transformers scores one by one."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from rlsys.rewards.trial import trial_inputs
from rlsys.rewards.worker import RewardWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Group
from tests import tiny

TEXTS = ["a", "ef ef ef gh", "b c", "a", "", "hhhhh"]


@pytest.mark.parametrize("pad", [None, tiny.EOS, 2])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_groups_share_passes_and_each_completion_scores_as_it_does_alone(configure, model, tmp_path, architecture, pad):
    folder = shutil.copytree(model(architecture), tmp_path / "reward")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=pad)
    stock.save_pretrained(folder)
    config = configure(f"rewards=[{{fn: reward_model, model: {folder}}}]", "model.micro_batch_tokens=100")
    plan = make_plan(config)
    trajectory = trial_inputs(config, plan.train[0], None).group.trajectories[0]
    groups = [(prompt, Group(tuple(replace(trajectory, text=text) for text in TEXTS))) for prompt in plan.train[3:6]]
    worker, passes = RewardWorker(config, role="reward_model"), []
    worker._networks[0]._model.register_forward_hook(
        lambda _, __, given, ___: passes.append(given["input_ids"].shape), with_kwargs=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for (prompt, _), scores in zip(groups, worker.score(0, groups, seed=0), strict=True):
        alone = [
            stock(torch.tensor([[*tokenizer.encode(prompt.content + text), tiny.EOS]])).logits.item() for text in TEXTS
        ]
        assert scores.values == pytest.approx(alone, abs=1e-5)
    assert plan.batched_rewards == (0,) and len(passes) <= 3 and max(shape.numel() for shape in passes) <= 100
