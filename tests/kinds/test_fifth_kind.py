"""A fifth kind, defined wholly in this file, trains through the real loop and real workers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import rlsys
from rlsys import kinds
from rlsys.data.dataset import Dataset
from rlsys.kinds.base import Kind
from rlsys.model.policy import Policy
from rlsys.rollout.candidates import Candidate
from rlsys.rollout.diagnostics import diagnose
from rlsys.trajectory import VISUAL, Group, Prompt, Segment, Trajectory

COLOURS = 3
FIRST_CUE = 5


class Painter(Kind):
    """It sees a cue, and paints one pixel in one of three colours. It has no tokenizer, and no table of rows."""

    settings_file = "painter.json"
    measures = ("redness",)
    writes_text = False
    has_extra_heads = True

    def load_data(self, started):
        wanted = [int(word) for word in Path(self.config.data.train).read_text().split()]
        prompts = [Prompt(cue, np.array([0, FIRST_CUE + cue]), f"cue {cue}", {}) for cue in range(len(wanted))]
        return Dataset(self.config, prompts, prompts, prompts, {"data.train": str(wanted)}, reward_context=wanted)

    def make_policy(self, model, folder):
        return PainterPolicy(model)

    def trajectory_format(self):
        return PaintingFormat()

    def pixel_decoder(self):
        return lambda request, group: [
            np.eye(COLOURS)[painted.ids(VISUAL), None, None] for painted in group.trajectories
        ]

    def built_in_rewards(self):
        return {"right_colour": right_colour}

    def reward_arguments(self, prompt, group, context):
        return {"pixel": list(group.pixels), "wanted": [context[prompt.id]] * len(group.pixels)}

    def trial_pixels(self, prompt):
        return [np.zeros((1, 1, 1, COLOURS))] * 2

    def measure(self, prompt, group, context):
        pixels = group.pixels
        return {"redness": float(np.mean(pixels, axis=0)[0, 0, 0, 0])}

    def describe_output(self, prompt):
        return "one pixel"

    def write_pictures(self, folder, evaluated):
        (folder / "colours.json").write_text(json.dumps([int(pixels[0].argmax()) for _, pixels in evaluated]))


class PainterPolicy(Policy):
    def __init__(self, model):
        super().__init__(model)
        self.factors = {VISUAL: 1}

    def heads(self, temperature=1.0):
        head = self.token_head(temperature)
        return {VISUAL: replace(head, weight=head.weight[:COLOURS])}

    def _save_companions(self, folder, source):
        shutil.copy(source / Painter.settings_file, folder)


class Painting(Candidate):
    kind = VISUAL

    def take(self, choices, logprobs):
        self.segment = Segment.continuing(self.prefix, VISUAL, np.array(choices), np.array(logprobs, np.float32))
        self.is_done = True


class PaintingFormat:
    def start(self, request):
        return Painting(request.tokens)

    def most_added(self, request):
        return 0

    def group(self, request, candidates, lineage):
        painted = [Trajectory((candidate.segment,)) for candidate in candidates]
        return Group(tuple(painted), diagnose(painted, None, frames=False))


def right_colour(pixel, wanted):
    return [float(painted[0, 0, 0, colour]) for painted, colour in zip(pixel, wanted, strict=True)]


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_a_fifth_kind_is_one_class_and_one_line(model, tmp_path, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "painter", "tests.kinds.test_fifth_kind:Painter")
    folder = shutil.copytree(model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / Painter.settings_file).write_text("{}")
    wanted = [2, 0, 1, 0]
    (cues := tmp_path / "cues.txt").write_text(" ".join(map(str, wanted)))
    settings = {
        "run": {"dir": str(tmp_path / "run"), "steps": 20},
        "model": {"path": str(folder)},
        "data": {"train": str(cues), "eval": str(cues), "prompts_per_step": 4},
        "rewards": [{"fn": "right_colour"}],
        "rollout": {"group_size": 32},
        "optimizer": {"lr": 0.003},
        "cluster": {"reward": {"workers": 1}},
    }
    with pytest.raises(rlsys.InputError, match=r"is for model\.kind world, and this model's is painter"):
        rlsys.check(settings | {"world": {"horizon": 2}})

    result = rlsys.train(settings)
    assert result.metrics[0]["eval/reward"] < 1 == result.metrics[-1]["eval/reward"]
    assert result.metrics[-1]["eval/redness"] == 0.5 and result.metrics[-1]["reference/divergence"] > 0
    assert json.loads(max(result.run_dir.rglob("colours.json")).read_text()) == wanted
    exported = transformers.AutoModelForCausalLM.from_pretrained(result.model_dir)
    logits = exported(torch.tensor([[0, FIRST_CUE + cue] for cue in range(4)])).logits[:, -1, :COLOURS]
    assert logits.argmax(-1).tolist() == wanted
