import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage.metrics import structural_similarity
from torchmetrics.functional import image
from torchmetrics.functional.image import lpips as their_lpips

import rlsys
from rlsys import InputError
from rlsys.kinds.pixels import metrics
from rlsys.kinds.world import memory
from rlsys.kinds.world import rewards as frames
from rlsys.kinds.world.lpips import Lpips
from rlsys.kinds.world.rewards import measure
from rlsys.reporting.headroom import headroom
from rlsys.reporting.metrics import sampled_metrics
from rlsys.rewards.worker import RewardWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Group, GroupRecord, Scene, Share, Trajectory
from tests import worlds
from tests.local import LocalJob, requests_for

REAL = np.random.default_rng(0).random((5, 32, 40, 3), np.float32)
NOISY = (REAL + np.random.default_rng(1).normal(0, 0.2, REAL.shape) * np.arange(1, 6)[:, None, None, None]).clip(0, 1)
NOISY = NOISY.astype(np.float32)
PAIR = [torch.from_numpy(video).movedim(-1, 1) for video in (NOISY, REAL)]


def square(*columns):
    """A video of a white square of 4 x 4 pixels; None leaves it out."""
    video = np.zeros((len(columns), 32, 64, 3), np.float32)
    for frame, column in zip(video, columns, strict=True):
        if column is not None:
            frame[10:14, column : column + 4] = 1
    return video


def test_psnr_and_ssim_are_those_of_torchmetrics():
    psnr = image.peak_signal_noise_ratio(*PAIR, data_range=1.0, reduction="none", dim=(1, 2, 3))
    _, by_pixel = image.structural_similarity_index_measure(*PAIR, data_range=1.0, return_full_image=True)
    np.testing.assert_allclose(metrics.psnr(NOISY, REAL), psnr, atol=1e-4)
    # The published figures leave out the border, where the window does not fit.
    np.testing.assert_allclose(metrics.ssim(NOISY, REAL), by_pixel[..., 5:-5, 5:-5].mean((1, 2, 3)), atol=1e-4)
    assert metrics.psnr(REAL, REAL).tolist() == [120] * 5 and metrics.ssim(REAL[:, :8], REAL[:, :8]).min() > 0.9999


def test_erasing_an_object_pays_under_mse_but_not_under_the_relative_error_or_the_overlap():
    real, blank = square(20, 20, 20, 20), square(None)[0]
    predicted = square(20, 22, 40, None)
    assert metrics.mse(predicted, real) * 32 * 64 == pytest.approx([0, 16, 32, 16])
    assert metrics.mae(predicted / 2, real) * 32 * 64 == pytest.approx([8, 16, 24, 16])
    assert metrics.relative_mse(predicted, real, blank) == pytest.approx([0, 0.5, 1, 1], abs=1e-4)
    assert metrics.object_iou(predicted, real, blank, 0.25) == pytest.approx([1, 1 / 3, 0, 0])
    assert metrics.object_iou(blank[None], blank[None], blank, 0.25).tolist() == [1]


def test_the_motion_reward_by_hand():
    """The square jumps, then rests. The prediction leaves it where it was."""
    seen, real, predicted = square(10, 10), square(40, 40), square(10, 10)
    whole, region = 32 / (32 * 64), 32 / (2 * 14 * 14)
    expected = np.mean([whole + 0.5 * region + 0.25 * whole, whole + 0.5 * whole])
    assert frames.neg_motion_error([predicted, real], [real] * 2, [seen] * 2) == pytest.approx([-expected, 0])


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """VGG-16's configuration D with random weights, saved as timm saves it."""
    torch.manual_seed(0)
    layers, before = [], 3
    for size in [64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512, 0]:
        layers += [torch.nn.Conv2d(before, size, 3, padding=1), torch.nn.ReLU()] if size else [torch.nn.MaxPool2d(2)]
        before = size or before
    features, folder = torch.nn.Sequential(*layers), tmp_path_factory.mktemp("vgg")
    for weight in (p for p in features.parameters() if p.dim() == 4):
        torch.nn.init.kaiming_normal_(weight)
    save_file({f"features.{key}": value for key, value in features.state_dict().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder, features


def test_lpips_is_that_of_torchmetrics_on_the_same_random_vgg(vgg, monkeypatch, world):
    monkeypatch.setattr(their_lpips, "_get_tv_model_features", lambda *_: vgg[1])
    expected = their_lpips._LPIPS(net="vgg")(*PAIR, normalize=True).flatten()
    np.testing.assert_allclose(Lpips(str(vgg[0]))([NOISY], REAL)[0], expected, rtol=1e-4)
    assert frames.neg_lpips(str(vgg[0]), [NOISY, REAL], [REAL, REAL]) == pytest.approx(
        [-expected.mean().item(), 0], abs=1e-5
    )
    with pytest.raises(InputError, match=r"world.vgg: .* is not a VGG-16"):
        Lpips(str(world()))


def test_measures_are_means_over_the_first_frames(configure_world, vgg):
    config = configure_world("eval={horizons: [5, 2], lpips: true}", f"world.vgg={vgg[0]}")
    found = measure(config, np.stack([NOISY, REAL]), REAL, REAL[0])
    names = ("object_iou", "psnr", "ssim", "mae", "mse", "lpips")
    assert set(found) == {name + horizon for name in names for horizon in ("", "@2", "@5")}
    assert found["mse@2"] == pytest.approx(np.square(NOISY - REAL)[:2].mean() / 2)
    assert found["psnr"] == found["psnr@5"] == pytest.approx((metrics.psnr(NOISY, REAL).mean() + 120) / 2)


def test_an_offloaded_reward_worker_frees_lpips(configure_world, vgg):
    worker = RewardWorker(configure_world("rewards=[{fn: neg_lpips}]", f"world.vgg={vgg[0]}"))
    lpips = frames.lpips(str(vgg[0]))
    expected = lpips([NOISY], REAL)
    worker.sleep()
    held = sum(weight.untyped_storage().nbytes() for weight in lpips._features.parameters())
    worker.wake()
    assert held == 0
    np.testing.assert_array_equal(lpips([NOISY], REAL), expected)


def test_the_published_recipe_runs_at_a_small_width(vgg, tmp_path):
    def lengthen(index, arrays):
        arrays["images"] = worlds.episode(index, 34)["images"]
        arrays["actions"] = np.random.default_rng(index).normal(size=(34, 13)).astype(np.float32)

    episodes = worlds.write_episodes(tmp_path / "episodes", 1, 1, lengthen)
    sizes = {"vocab_size": 9008, "hidden_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    overrides = [f"model.path={worlds.write_model(tmp_path / 'llama', **sizes)}", f"run.dir={tmp_path}/run"]
    overrides += [f"data={{train: {episodes}, eval: {episodes}}}", f"world={{vgg: {vgg[0]}, cache: {tmp_path}}}"]
    overrides += [f"world.codec={worlds.CODEC}", "world.codec_args={classes: 4375, context: [32, 40], frame: [8, 10]}"]
    overrides += [f"world.action_ranges={[[-2, 2]] * 13}"]
    plan = make_plan(rlsys.load_config("futureworlds", overrides))
    (prompt,), job, rewards = plan.train, LocalJob(plan.config), RewardWorker(plan.config, plan.reward_context)
    context, anchor, action = np.split(prompt.tokens, [1280, 1360])
    assert anchor.max() <= 4374 < context.min() and context.max() <= 8749 < action.min() and action.max() <= 9005
    (group,) = job.rollout.generate(requests_for(plan.train))
    assert group.diagnostics["prefix_lengths"] == [1373 + 93 * min(frame, 6) for frame in range(10)]
    scores = np.sum([rewards.score(index, [(prompt, group)], 0)[0].values for index in range(2)], 0)
    learned, _ = job.train([group], [scores.tolist()])
    assert learned["visual/steps"] == 4 * 10 * 80 and learned["policy/logprob_gap"] < 1e-4 and learned["grad_norm"] > 0


@pytest.mark.parametrize("size", [(32, 40), (7, 9), (3, 20)])
def test_ssim_is_that_of_scikit_image_also_on_frames_smaller_than_its_window(size):
    pair = [video[:, : size[0], : size[1]] for video in (NOISY, REAL)]
    options = {"data_range": 1, "channel_axis": -1, "gaussian_weights": True, "use_sample_covariance": False}
    alone = [structural_similarity(*frames, win_size=min(11, size[0]), **options) for frames in zip(*pair, strict=True)]
    np.testing.assert_allclose(metrics.ssim(*pair), alone, atol=1e-5)


def test_repeated_frames_count_only_where_the_real_video_moves():
    def group(*videos):
        """Each code draws a dim square in its column, so the anchor's code does not give the anchor's pixels."""
        scene = Scene(np.array([0]), np.array([10]), np.zeros((5, 1), int))
        codes = np.array(videos)[..., None]
        trajectories = memory.videos(scene, codes, np.zeros(codes.shape), recent=1)
        return Group(tuple(trajectories), pixels=[square(*video) / 2 for video in videos])

    def repeated(group, real):
        return frames.repeated_frames(group, real, np.array([10]))

    real = square(10, 20, 20, 30, 40)  # it rests once
    assert repeated(group([10, 10, 10, 10]), real) == Share(3, 3)
    assert repeated(group([20, 20, 30, 40], [11, 12, 12, 13]), real) == Share(1, 6)
    assert repeated(Group((Trajectory(()),), pixels=[square(10, 10, 10, 10)]), real) == Share(3, 3)
    assert repeated(group([10, 10, 10, 10]), square(10, 10, 10, 10, 10) + REAL[:, :, :1] / 100) == Share(0, 0)


def test_the_report_says_how_much_room_there_is():
    def record(rewards, repeated):
        measures = {"repeated_frames": Share(*repeated)}
        return GroupRecord(None, None, [None] * len(rewards), rewards=rewards, scores={"a": rewards}, measures=measures)

    row = sampled_metrics([record([1, 3, None], (1, 1)), record([5, 5, 5], (0, 3)), record([None] * 3, (0, 0))])
    assert [row[f"eval/sampled/{key}"] for key in ("group_best", "group_std", "repeated_frames")] == [4, 0.5, 0.25]
    assert sampled_metrics([record([1], (0, 0))])["eval/sampled/repeated_frames"] is None
    rows = [row | {"step": step, "eval/mse": error, "control/codec/mse": 1} for step, error in enumerate([4, 3, 2])]
    lines = {line.name: line.values for line in headroom(rows).lines}
    assert lines["the codec's share of the squared error"] == [0.25, 0.5] and lines["reward of a sample"] == [3.8, 3.8]
    assert headroom([{"step": 0, "eval/reward": 1}]) is None
