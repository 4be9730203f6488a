import json

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import rlsys
from rlsys.cli import main
from rlsys.examples import digits
from rlsys.examples.digits.data import load_digits
from rlsys.examples.digits.data import prepare as prepare_digits
from rlsys.kinds.interleaved import preparation as interleaved
from rlsys.kinds.pixels.stored_codec import load_codec
from rlsys.kinds.world.episodes import read_episode, read_manifest
from rlsys.kinds.world.fsq import FSQCodec
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from tests import worlds


def world(*arguments):
    return main(["world", *map(str, arguments)])


def test_a_recorded_action_leads_from_its_frame_to_the_next(tmp_path, monkeypatch):
    seeds, reset = [], gymnasium.Wrapper.reset
    monkeypatch.setattr(gymnasium.Wrapper, "reset", lambda env, **given: seeds.append(given) or reset(env, **given))
    options = ("--episodes", 1, "--held-out", 1, "--frames", 4, "--size", 250, "--crop", 0.5, "--repeat", 3)
    assert world("record", "Pendulum-v1", tmp_path / "e", *options, "--env-args", '{"g": 2}') == 0
    first, second = read_manifest(tmp_path / "e")
    assert first.train and not second.train
    episode, env = read_episode(first.file, first.sha256), gymnasium.make("Pendulum-v1", g=2, render_mode="rgb_array")
    env.reset(**seeds[0])
    for image, action in zip(episode.images, episode.actions, strict=True):
        assert np.array_equal(image, env.render()[125:375, 125:375])
        for _ in range(3):
            env.step(action)


def test_episodes_that_end_early_are_left_out_and_counted(tmp_path, capsys):
    assert world("record", "CartPole-v1", tmp_path / "e", "--episodes", 3, "--held-out", 0, "--frames", 25) == 0
    assert "more ended too early" in capsys.readouterr().out
    case = read_manifest(tmp_path / "e")[2]
    assert set(read_episode(case.file, case.sha256).actions.ravel()) == {0, 1}


def test_a_codec_learns_and_a_new_model_needs_no_other_setting(tmp_path, episodes):
    codec, model = tmp_path / "codec", tmp_path / "model"
    assert world("codec", episodes, codec, "--patch", 8, "--levels", "4,3", "--channels", 8, "--updates", 150) == 0
    loaded, video = (
        load_codec(codec, [FSQCodec], "codec"),
        torch.tensor(worlds.episode(50)["images"][None]).movedim(-1, 2) / 255,
    )
    context, frames = loaded.tokenize(video)
    assert (context.shape, frames.shape) == ((1, 1, 4), (1, 7, 4))
    torch.testing.assert_close(loaded.detokenize(context, frames)[0], loaded(video[0]))
    assert (loaded.detokenize(context, frames) - video).square().mean() < video.var() / 10
    assert Image.open(codec / "preview.png").size == (12 * 96, 2 * 96)

    assert world("model", codec, model, "--layers", 1, "--width", 16, "--action-bins", 5) == 0
    given = [f"model.path={model}", f"data.train={episodes}", f"run.dir={tmp_path}/run", f"world.cache={tmp_path}"]
    given.append("world.horizon=6")
    for recipe in ("world-sft", "world"):
        settings = make_plan(rlsys.load_config(recipe, given)).config.world
        assert (settings.frame_codes, settings.context_codes, settings.action_bins) == (12, 12, 5)
    assert json.loads((model / "config.json").read_text())["vocab_size"] == 29
    with pytest.raises(rlsys.InputError, match=r"model.kind: is text, but .* holds a world model"):
        make_plan(rlsys.load_config("quickstart", [given[0], "model.kind=text"]))
    assert world("codec", episodes, tmp_path / "other", "--patch", 8, "--levels", "4,3", "--updates", 1) == 0
    with pytest.raises(rlsys.InputError, match=r"world.codec: .*other is not the codec in"):
        make_plan(rlsys.load_config("world", [*given, f"world.codec={tmp_path}/other"]))

    (model / "world.json").write_text('{"format_version": 2}')
    with pytest.raises(rlsys.InputError, match=r"world.json has format 2"):
        make_plan(rlsys.load_config("world", given))


def test_the_digits_example_prepares_a_model_that_draws_with_a_trained_codec(tmp_path):
    prepare_digits(data := tmp_path / "digits")
    options = ["--size", "8", "--patch", "4", "--bits", "8", "--updates", "200"]
    assert main(["interleaved", "codec", str(data / "images"), str(tmp_path / "codec"), *options]) == 0
    assert main(["interleaved", "model", str(data / "base"), str(tmp_path / "codec"), str(tmp_path / "model")]) == 0
    given = [f"model.path={tmp_path}/model", f"data.train={data}/draw.jsonl", f"run.dir={tmp_path}/run"]
    plan = make_plan(rlsys.load_config("interleaved", given))
    assert (plan.config.model.kind, plan.config.interleaved.steps, plan.config.interleaved.bits) == (
        "interleaved",
        4,
        8,
    )

    # The data set starts with the ten digits in order. Both classifiers still read most of them after the codec.
    codec = RolloutWorker(plan.config).engine.format.codec
    drawn = codec.decode(codec.encode([Image.open(data / f"images/{n:04}.png").convert("RGB") for n in range(10)]))
    calls = [([f"{n}<image>", "<image>"], [drawn[n : n + 1]] * 2, [str(n)] * 2) for n in range(10)]
    for reward in (digits.classifier, digits.judged):
        right, unwritten = np.mean([reward(*call) for call in calls], 0)
        assert right > 0.5 and unwritten == 0
    real, labels = load_digits()
    sevens = list(np.repeat(1 - real[labels == 7].reshape(-1, 1, 8, 8, 1), 3, -1))
    assert 0.03 < np.mean(digits.bold(sevens, ["7"])) <= 0.05  # some tie at the threshold
    asked = (["7<image>"] * 3, [sevens[0] ** 8, sevens[0] ** 0.5, sevens[0][:0]], ["7"] * 3)
    assert digits.bold_judged(*asked) == [1, 0, 0] and np.sign(digits.bold_classifier(*asked)).tolist() == [1, 0, 0]
    trained, held_out = (set((data / name).read_text().splitlines()) for name in ("draw.jsonl", "draw-held-out.jsonl"))
    assert len(held_out) == 9 and len(trained | held_out) == len(trained) + 9 == 55
    assert digits.variety([drawn[:1]] * 2) == [0, 0] and digits.variety([drawn[:1], drawn[1:2]])[0] > 0.1


def test_an_image_codec_trains_on_the_pictures_alone_and_counts_them(tmp_path, capsys, monkeypatch):
    pictures = {"photos/a.png": 10, "photos/b.JFIF": 20, "photos/deep/c.jpe": 30, "elsewhere/d.pgm": 40}
    litter = ["photos/.Trashes/501/e.png", "photos/@eaDir/a.png/thumb.jpg", "photos/.ipynb_checkpoints/a.png"]
    for name, grey in (pictures | dict.fromkeys(litter, 255)).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), grey).save(tmp_path / name)
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/album.png").mkdir()
    (tmp_path / "photos/f.heic").touch()
    trained = []
    monkeypatch.setattr(interleaved, "train_codec", lambda make, pixels, *_, **__: trained.extend(pixels[:, 0, 0, 0]))
    command = ["interleaved", "codec", str(tmp_path / "photos"), str(tmp_path / "codec")]
    assert main(command) == 0
    assert sorted(trained) == [10, 20, 30, 40]
    printed = capsys.readouterr().out
    assert "4 images in" in printed and "left out: .heic (1)" in printed

    (tmp_path / "elsewhere").rename(tmp_path / "unmounted")
    assert main(command) == 2
    assert "linked is a link to" in capsys.readouterr().err


def test_every_code_has_its_own_digits():
    codec, seen = FSQCodec(2, 2, 2, [7, 5, 5, 5, 5], 4), []
    codec.decoder.register_forward_pre_hook(lambda _, latents: seen.append(latents[0].flatten(1)))
    codec.detokenize(torch.zeros(1, 1, 1).long(), torch.arange(1, 4375).view(1, -1, 1))
    assert len(seen[0].unique(dim=0)) == codec.frame_codes == 4375 and (seen[0].min(), seen[0].max()) == (-1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record NoSuch-v0 NEW", "cannot make the environment NoSuch-v0"),
        ('record Pendulum-v1 NEW --env-args {"colour":1}', "colour"),
        ('record Pendulum-v1 NEW --env-args {"g":"1"}', "Pendulum-v1 failed with TypeError"),
        ("record CartPole-v1 NEW --frames 3 --repeat 99", "200 episodes of CartPole-v1 in a row ended before 3 frames"),
        ("record Pendulum-v1 EPISODES", "exists; name a new folder"),
        ("codec EPISODES NEW --patch 32", "a power of two that divides 16 and 16, not 32"),
        ("codec EPISODES/0.npz NEW", "0.npz"),
        ("model EPISODES NEW", "codec.json is missing"),
        ("model EPISODES NEW --width 30", "--width: must be a multiple"),
    ],
)
def test_refusals_leave_nothing_behind(tmp_path, episodes, capsys, arguments, message):
    assert world(*arguments.replace("NEW", f"{tmp_path}/new").replace("EPISODES", str(episodes)).split()) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
