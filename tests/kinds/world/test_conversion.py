"""`rlsys world convert`, on folders laid out as RLVR-World's, with random weights.

`sources/compressive.npz` holds the names and shapes of the tensors that the published class has at the settings below,
and what that class gave for `video()` with the weights of `weights()`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rlsys
from rlsys.cli import main
from rlsys.kinds.pixels.stored_codec import load_codec
from rlsys.kinds.world.compressive import CompressiveCodec
from rlsys.learner.export import export_model
from rlsys.training.plan import make_plan
from tests import worlds
from tests.local import LocalJob, requests_for, save

PUBLISHED = Path(__file__).with_name("sources") / "compressive.npz"
# The published geometry, at the least width that its attention allows.
SETTINGS = {
    "_class_name": "CompressiveVQModelFSQ",
    "block_out_channels": [4, 8, 32, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 1,
    "latent_channels": 6,
    "norm_num_groups": 4,
    "mid_block_add_attention": False,
    "vq_fsq_levels": 12,
    "dyn_fsq_levels": 12,
    "max_att_resolution": 32,
    "resolution": 256,
}
RANGES = [[-1.0 - value, 0.5 * value] for value in range(13)]


def weights(shapes):
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) == 1:
            values = values / 10 + name.endswith("weight")  # a bias, or a norm's scale
        elif "pos_emb" not in name:
            values *= 2 / np.prod(shape[1:]) ** 0.5
        tensors[name] = torch.tensor(values).float()
    return tensors


def video(seed=0, frames=3):
    return np.random.RandomState(seed).randint(256, size=(frames, 16, 20, 3)).repeat(16, 1).repeat(16, 2).astype("u1")


@pytest.fixture
def convert(tmp_path, capsys):
    """Writes the two folders, lets `change` edit the tensors of each, and returns the status and the error."""

    def convert(*options, change=lambda model, tokenizer: None, vocab_size=9008, **settings):
        model = worlds.write_model(tmp_path / "model", vocab_size=vocab_size, max_position_embeddings=8192)
        tensors = [load_file(model / "model.safetensors"), weights(json.loads(str(np.load(PUBLISHED)["shapes"])))]
        change(*tensors)
        (tokenizer := tmp_path / "tokenizer").mkdir()
        (tokenizer / "config.json").write_text(json.dumps(SETTINGS | settings))
        save_file(tensors[0], model / "model.safetensors", {"format": "pt"})
        save_file(tensors[1], tokenizer / "diffusion_pytorch_model.safetensors")
        status = main(["world", "convert", *map(str, (model, tokenizer, tmp_path / "new", *options))])
        return status, capsys.readouterr().err

    return convert


@torch.inference_mode()
def test_the_codec_gives_the_codes_and_pixels_of_the_published_class(convert, tmp_path):
    assert convert()[0] == 0
    codec, expected = load_codec(tmp_path / "new/codec", [CompressiveCodec], "codec"), np.load(PUBLISHED)
    context, frames = codec.tokenize(torch.tensor(video()[None]).movedim(-1, 2) / 255)
    # A latent at the very edge of a level may round either way.
    assert (context.numpy() == expected["context"]).mean() > 0.99 and (
        frames.numpy() == expected["frames"]
    ).mean() > 0.98
    assert len(np.unique(expected["frames"])) > 100 and frames.shape == (1, 2, 80)
    pixels = codec.detokenize(*(torch.tensor(expected[name]).long() for name in ("context", "frames")))
    np.testing.assert_allclose(pixels[..., 3::13, 5::11], expected["pixels"], atol=1e-3)


def test_a_converted_model_trains_with_the_published_recipe_and_its_export_does_too(convert, tmp_path):
    torch.save(torch.tensor(RANGES), tmp_path / "frac_action_ranges.pth")
    assert convert("--action-ranges", tmp_path / "frac_action_ranges.pth")[0] == 0
    (tmp_path / "npz").mkdir()
    actions = np.linspace(*np.array(RANGES).T, 3)
    np.savez(tmp_path / "npz/train_eps_00000000.npz", image=video(), action=actions)
    assert main(["world", "import", f"{tmp_path}/npz", f"{tmp_path}/episodes", "--size", "320x256"]) == 0

    def plan_for(model):
        small = ["world.horizon=1", "rewards=[{fn: neg_mae}]", "eval.lpips=false", "rollout.group_size=2"]
        given = [f"data.train={tmp_path}/episodes", f"run.dir={tmp_path}/run", f"world.cache={tmp_path}"]
        return make_plan(rlsys.load_config("futureworlds", [f"model.path={model}", *given, *small]))

    plan = plan_for(tmp_path / "new")
    tokens = plan.train[0].tokens
    assert plan.config.world.action_ranges == RANGES and len(tokens) == 1280 + 80 + 13
    assert tokens[:1280].min() >= 4375 > tokens[1280:1360].max() and set(tokens[1360:]) <= {8750 + 127, 8750 + 128}
    job = LocalJob(plan.config)
    groups = job.rollout.generate(requests_for(plan.train))
    assert groups[0].pixels[0].shape == (1, 256, 320, 3)
    assert job.train(groups, [[0.0, 1.0]])[0]["grad_norm"] > 0
    save(job.learner, tmp_path)
    export_model(plan.config, tmp_path, tmp_path / "exported")
    assert np.array_equal(plan_for(tmp_path / "exported").train[0].tokens, tokens)


def test_ranges_are_never_guessed_for_a_converted_model(convert, tmp_path):
    assert convert()[0] == 0
    episodes = worlds.write_episodes(tmp_path / "e", 1, 0, lambda _, arrays: arrays.update(images=video(frames=8)))
    given = [f"model.path={tmp_path}/new", f"data.train={episodes}", f"world={{cache: {tmp_path}, horizon: 1}}"]
    with pytest.raises(rlsys.InputError, match=r"world.action_ranges: is required"):
        make_plan(rlsys.load_config("world", [*given, f"run.dir={tmp_path}/run"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"change": lambda _, codec: codec.pop("quant_linear.bias")}, "1 missing, such as quant_linear.bias"),
        ({"change": lambda _, codec: codec.update(codebook=torch.ones(1))}, "1 extra, such as codebook"),
        ({"change": lambda llama, _: llama.pop("model.norm.weight")}, "such as model.norm.weight"),
        ({"change": lambda llama, _: llama.update(action_head=torch.ones(1))}, "1 extra, such as action_head"),
        ({"latent_channels": 7}, "of another shape"),
        ({"act_fn": "gelu"}, "has act_fn 'gelu'"),
        ({"_class_name": "CNNFSQModel256"}, "describes a CNNFSQModel256"),
        ({"vocab_size": 4633}, "has 4,633 tokens, and this tokenizer needs 9,006"),
    ],
)
def test_what_does_not_fit_is_refused(convert, tmp_path, arguments, message):
    status, error = convert(**arguments)
    assert status == 2 and message in error and not (tmp_path / "new").exists()


@pytest.mark.parametrize("saved", [torch.tensor(RANGES).double(), torch.tensor(RANGES).T.contiguous().T, {"a": 1}])
def test_ranges_that_are_stored_in_another_way_are_not_misread(convert, tmp_path, saved):
    torch.save(saved, tmp_path / "ranges.pth")
    status, error = convert("--action-ranges", tmp_path / "ranges.pth")
    assert status == 2 and "--action-ranges: " in error
