"""`rlsys world import`, on frames that show their own number. LeRobot and TensorFlow wrote the stored data sets."""

import json
import shutil
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas
import pytest
from PIL import Image

import rlsys
from rlsys.cli import main
from rlsys.kinds.world.episodes import read_episode, read_manifest
from rlsys.kinds.world.importing import command
from rlsys.training.plan import make_plan
from tests.kinds.world.sources.numbered import LENGTHS, TASKS, frame, number, shown

SOURCES = Path(__file__).with_name("sources")


@pytest.fixture
def run(tmp_path, capsys):
    """Imports a source into `out`, and returns the exit status and all that was printed."""

    def run(source, *options):
        status = main(["world", "import", str(source), str(tmp_path / "out"), "--size", "40x24", *map(str, options)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def imported(tmp_path):
    """Returns the episodes in `out`, by id."""
    return lambda: {case.id: read_episode(case.file, case.sha256) for case in read_manifest(tmp_path / "out")}


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


def splits(tmp_path):
    return {case.id: case.split for case in read_manifest(tmp_path / "out")}


def write_video(file, values, size=(80, 48), rate=10, sound_seconds=0, **container_options):
    file.parent.mkdir(parents=True, exist_ok=True)
    frames = [frame(value, *size) for value in values]
    if file.suffix.lower() == ".gif":
        first, *later = map(Image.fromarray, frames)
        first.save(file, save_all=True, append_images=later, duration=1000 / rate)
        return
    is_webm = file.suffix.lower() == ".webm"
    with av.open(str(file), "w", container_options=container_options) as container:
        stream = container.add_stream("libvpx-vp9" if is_webm else "libx264", rate=rate)
        stream.width, stream.height = size
        stream.pix_fmt = "yuv420p" if is_webm or not size[0] % 2 else "yuv444p"
        sound = container.add_stream("libopus" if is_webm else "aac", rate=48000) if sound_seconds else None
        for picture in [*(av.VideoFrame.from_ndarray(image) for image in frames), None]:
            container.mux(stream.encode(picture))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 48000 * sound_seconds), np.float32), "fltp", "stereo")
            silence.sample_rate = 48000
            container.mux([*sound.encode(silence), *sound.encode(None)])


def write_table(file, values):
    file.write_text("frame,x,y\n" + "".join(f"{step},{value},{value / 2}\n" for step, value in enumerate(values)))


def assert_aligned(episode, values):
    assert shown(episode.images) == list(values)
    assert episode.actions[: len(values) - 1].tolist() == [[value, value / 2] for value in values[:-1]]


def numbers(episode, camera=0):
    return [number(episode, step, camera) for step in range(LENGTHS[episode])]


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(("camera", "offset"), [("front", 0), ("observation.images.wrist", 1), ("Still", 0)])
def test_lerobot(run, imported, version, camera, offset):
    assert run(SOURCES / f"lerobot-{version}", "--camera", camera)[0] == 0
    episodes = imported()
    assert list(episodes) == [f"episode_{index:06}" for index in range(4)]
    for index, episode in enumerate(episodes.values()):
        assert shown(episode.images) == numbers(index, offset)
        assert episode.actions.tolist() == [[value, value / 2] for value in numbers(index)]
        assert episode.instruction == TASKS[index % 2]


def test_the_stored_v3_set_has_several_episodes_in_a_video_and_several_videos():
    assert 1 < len(list(SOURCES.glob("lerobot-v3/videos/observation.images.front/*/*.mp4"))) < len(LENGTHS)


def test_rt1_has_the_parts_of_its_action_in_sorted_order(run, imported, tmp_path):
    status, printed = run(SOURCES / "rt1")
    assert status == 0 and "action/gripper_closedness_action, action/terminate_episode, action/world_vector" in printed
    assert len(imported()) == 4 and sorted(splits(tmp_path).values()) == ["eval", "train", "train", "train"]
    for index, episode in enumerate(imported().values()):
        assert shown(episode.images) == numbers(index)
        assert episode.actions.tolist() == [[-n, 0, 1, -1, n, n + 0.25, n + 0.5] for n in numbers(index)]
        assert episode.instruction == TASKS[index % 2]


def test_bridge_keeps_its_own_split(run, imported, tmp_path):
    assert run(SOURCES / "bridge", "--camera", "image_1")[0] == 0
    assert list(splits(tmp_path).values()) == ["train", "train", "train", "val"]
    assert [shown(episode.images) for episode in imported().values()] == [numbers(index, 1) for index in range(4)]
    assert imported().popitem()[1].instruction == TASKS[1]


def test_actions_are_joined_in_the_order_given(run, imported):
    assert run(SOURCES / "rt1", "--actions", "world_vector,gripper_closedness_action")[0] == 0
    assert imported().popitem()[1].actions[1].tolist() == [301, 301.25, 301.5, -301]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("bridge", [], "choose one of observation/image_0, observation/image_1\n"),
        ("lerobot-v3", [], "observation.images.front, observation.images.wrist, observation.images.still"),
        ("rt1", ["--camera", "hand"], "there is no field 'hand'; choose among observation/image"),
        ("lerobot-v2", ["--camera", "front", "--actions", "torque"], "choose among observation.state, action"),
        ("rt1", ["--fps", "2"], "--fps: is for a folder of videos"),
        (".", [], "is a LeRobot data set; import it by itself"),
        ("lerobot-v2/data", [], "has no meta/info.json of LeRobot's, no .tfrecord shards"),
        ("lerobot/pusht", [], "must be downloaded first"),
    ],
)
def test_what_is_unclear_is_listed_and_nothing_is_written(run, tmp_path, source, options, message):
    status, printed = run(SOURCES / source, *options)
    assert status == 2 and message in printed and not (tmp_path / "out").exists()


def flip_a_byte(file, share):
    content = bytearray(file.read_bytes())
    content[int(share * len(content))] ^= 0xFF
    file.write_bytes(content)


def cut_short(file, share=0.7):
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])


@pytest.mark.parametrize(
    ("source", "pattern", "damage", "kept", "message"),
    [
        ("rt1", "*/*-00000*", lambda file: flip_a_byte(file, 0.1), [1, 2, 3], "#0: its checksum is wrong"),
        ("rt1", "*/*-00000*", lambda file: cut_short(file, 0.95), [0, 1, 3], "#2: the file is cut short"),
        ("rt1", "*/*-00000*", lambda file: flip_a_byte(file, 0), [3], "damaged from here to its end"),
        ("lerobot-v2", "videos/*/*front/*1.mp4", Path.unlink, [0, 2, 3], "episode_000001.mp4: No such file"),
        ("lerobot-v2", "videos/*/*front/*1.mp4", cut_short, [0, 2, 3], "episode_000001: cannot read"),
        ("lerobot-v2", "data/*/*2.parquet", cut_short, [0, 1, 3], "episode_000002: cannot read"),
    ],
)
def test_a_damaged_episode_is_named_and_the_others_arrive(
    run, imported, tmp_path, source, pattern, damage, kept, message
):
    copy = shutil.copytree(SOURCES / source, tmp_path / source)
    damage(*copy.glob(pattern))
    status, printed = run(copy, *(["--camera", "front"] if "lerobot" in source else []))
    assert status == 0 and message in printed and "Skipped: 1," in printed
    assert [shown(episode.images) for episode in imported().values()] == list(map(numbers, kept))
    assert len(json.loads((tmp_path / "out/manifest.json").read_text())["skipped"]) == 1


def test_rlvr_worlds_episodes(run, imported, tmp_path):
    (folder := tmp_path / "fractal").mkdir()
    for index, split in enumerate(["train", "train", "train", "val"]):
        actions = np.asfortranarray([[value, value / 2] for value in numbers(index)])
        arrays = {"image": np.stack(list(map(frame, numbers(index)))), "action": actions}
        np.savez_compressed(folder / f"{split}_eps_{index:08}.npz", **arrays, task=np.array(["a"], object))
    np.savez(folder / "train_eps_pickled.npz", image=np.array([{}]), action=actions)
    (folder / "a_broken.npz").write_text("no archive")
    status, printed = run(folder)
    assert "the array 'task' is pickled" in printed
    assert status == 0 and "skipped a_broken.npz" in printed and "skipped train_eps_pickled.npz" in printed
    assert list(splits(tmp_path).values()) == ["train", "train", "train", "val"]
    for index, episode in enumerate(imported().values()):
        assert_aligned(episode, numbers(index))


def test_videos_of_any_format_size_and_rate_stay_aligned_with_their_tables(run, imported, videos):
    shapes = {
        "a.MP4": {"size": (80, 48), "rate": Fraction(30000, 1001), "sound_seconds": 3},
        "deep/b.webm": {"size": (101, 57), "rate": 7, "sound_seconds": 6},
        "c.v2.gif": {"size": (93, 31), "rate": 12.5},
        "d.mov": {"size": (77, 131), "rate": 240},
    }
    for index, (name, shape) in enumerate(shapes.items()):
        write_video(videos / name, range(100 * index, 100 * index + 30), **shape)
        write_table((videos / name).with_suffix(".CSV"), range(100 * index, 100 * index + 30 - index % 2))
    (videos / "a.txt").write_text("push the T\n")
    (videos / "._a.MP4").write_text("what macOS leaves")
    status, printed = run(videos)
    assert status == 0 and "skipped" not in printed and "to 240 frames a second" in printed
    for index, name in enumerate(shapes):
        assert_aligned(imported()[name], range(100 * index, 100 * index + 30))
    assert imported()["a.MP4"].instruction == "push the T"


def test_a_phones_video_is_turned_upright(run, imported, videos):
    with av.open(str(videos / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10)
        stream.width, stream.height = 48, 80
        for value in [3, 4, 5, None]:
            picture = value and av.VideoFrame.from_ndarray(np.rot90(frame(value)).copy())
            container.mux(stream.encode(picture))
    content = bytearray((videos / "phone.mp4").read_bytes())
    matrix = content.index(b"tkhd") + 44  # as a phone writes it for a quarter turn clockwise
    content[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -(1 << 16), 0], ">i4").tobytes()
    (videos / "phone.mp4").write_bytes(content)
    assert run(videos / "phone.mp4")[0] == 0
    assert shown(imported()["phone.mp4"].images) == [3, 4, 5]


@pytest.mark.parametrize("name", ["cut.mp4", "streamable.mp4", "cut.webm", "cut.gif"])
def test_a_video_that_is_cut_short_is_never_taken_for_a_short_one(run, imported, videos, tmp_path, name):
    write_video(videos / "whole.mp4", range(5))
    write_video(videos / name, range(300, 500), **({"movflags": "faststart"} if "streamable" in name else {}))
    cut_short(videos / name)
    status, printed = run(videos, "--piece", 10)
    assert status == 0 and f"skipped {name}: cannot read" in printed
    assert list(imported()) == ["whole.mp4"] and len(list(tmp_path.glob("out/*.npz"))) == 1


@pytest.mark.parametrize("name", ["holed.mkv", "cut.avi"])
def test_whole_frames_that_are_lost_are_noticed(run, videos, name):
    with av.open(str(videos / name), "w") as container:
        stream = container.add_stream("mjpeg", rate=10)
        stream.width, stream.height, stream.pix_fmt = 480, 480, "yuvj420p"
        for image in np.random.default_rng(0).integers(256, size=(30, 60, 60, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
    assert run(videos)[0] == 0
    with av.open(str(videos / name)) as container:
        starts = [packet.pos for packet in container.demux()]
    content = bytearray((videos / name).read_bytes())
    if name == "cut.avi":
        del content[starts[25] - 8 :]
    else:
        content[starts[10] - 16 : starts[12]] = bytes(starts[12] - starts[10] + 16)
    (videos / name).write_bytes(content)
    assert f"skipped {name}: cannot read" in run(videos)[1]


def test_a_table_with_other_columns_is_not_cut_to_fit(run, videos):
    for index, text in enumerate(["action_x\n1\n2\n3\n", "action_x,action_y\n1,1\n2,2\n3,3\n"]):
        write_video(videos / f"{index}.gif", range(index, index + 4))
        (videos / f"{index}.csv").write_text(text)
    assert "skipped 1.gif: its actions are action_x, action_y, and not action_x" in run(videos)[1]


@pytest.mark.parametrize(("usual", "odd", "cause"), [(4, 3, "one row fewer"), (3, 4, "one row more")])
def test_a_lost_or_doubled_row_is_noticed_beside_other_videos(run, imported, videos, usual, odd, cause):
    for index, rows in enumerate([usual, odd, usual]):
        write_video(videos / f"{index}.gif", range(10 * index, 10 * index + 4))
        (videos / f"{index}.csv").write_text("x\n" + "1\n" * rows)
    assert f"skipped 1.gif: it has {cause}" in run(videos)[1] and list(imported()) == ["0.gif", "2.gif"]


@pytest.mark.parametrize("name", ["log.XLSX", "Actions.txt"])
def test_a_table_in_another_format_is_not_passed_over(run, videos, name):
    write_video(videos / "a.gif", range(4))
    (videos / name).write_text("x")
    status, printed = run(videos)
    assert status == 2 and f"{name} is not read" in printed and run(videos, "--actions", "none")[0] == 0


def test_a_later_import_loses_nothing_and_moves_nothing_between_splits(run, videos, tmp_path):
    for index in range(4):
        write_video(videos / f"{index}.gif", range(10 * index, 10 * index + 4))
    assert run(videos, "--held-out", 0.5)[0] == 0
    before = splits(tmp_path)
    other = shutil.copytree(videos, tmp_path / "other/videos")
    assert "holds an import whose source was" in run(other, "--held-out", 0.5)[1]
    for index in range(4):
        (videos / f"{index}.gif").rename(videos / f"{index} (1).gif")
    write_video(videos / "test/new.gif", range(70, 74))
    assert "4 episodes of an earlier import" in run(videos, "--held-out", 0.5)[1]
    assert splits(tmp_path) == before | {"test/new.gif": "test"}


def test_a_playlist_under_a_videos_name_is_not_followed(run, videos, tmp_path):
    write_video(videos / ".hidden.mp4", range(5))
    (videos / "list.mp4").write_text("ffconcat version 1.0\nfile .hidden.mp4\n")
    status, printed = run(videos)
    assert status == 2 and "skipped list.mp4: cannot read" in printed and "none of the 1 episodes" in printed


def test_one_rate_for_videos_without_actions(run, imported, videos):
    write_video(videos / "fast.mp4", range(30), rate=30)
    write_video(videos / "odd.webm", range(100, 115), rate=15)
    write_video(videos / "slow.gif", range(200, 205), rate=5)
    assert run(videos, "--fps", 10)[0] == 0
    assert {name: shown(episode.images) for name, episode in imported().items()} == {
        "fast.mp4": list(range(0, 30, 3)),
        "odd.webm": [100, 101, 103, 104, 106, 107, 109, 110, 112, 113],
        "slow.gif": [200, 200, 201, 201, 202, 202, 203, 203, 204, 204],
    }


@pytest.mark.parametrize("rows", [46, 47])
def test_thinning_and_cutting_keep_every_action_with_its_frames(run, imported, videos, tmp_path, rows):
    write_video(videos / "long.mp4", range(47))
    write_table(videos / "long.csv", range(rows))
    assert run(videos, "--every", 2, "--piece", 7)[0] == 0
    pieces = imported()
    assert {name: shown(piece.images) for name, piece in pieces.items()} == {
        "long.mp4": list(range(0, 14, 2)),
        "long.mp4+7": list(range(14, 28, 2)),
        "long.mp4+14": list(range(28, 47, 2)),
    }
    for piece in pieces.values():
        assert piece.actions[:-1].tolist() == [[n, n / 2, n + 1, (n + 1) / 2] for n in shown(piece.images)[:-1]]
    assert {case.episode[1] for case in read_manifest(tmp_path / "out")} == {"long.mp4"}


TABLES = {
    "plain": "x,y\n1,0.5\n2,1\n3,1.5\n4,2\n",
    "a spreadsheet's": "\ufeffRun 7;;\r\n;;\r\nTime;X;Y\r\n0,1;1;0,5\r\n;;\r\n0,2;2;1\r\n0,3;3;1,5\r\n0,4;4;2\r\n",
    "pandas' index": ",x,y\n0,1,0.5\n1,2,1\n2,3,1.5\n3,4,2\n",
    "shuffled": "Frame\tx\ty\n2\t3\t1.5\n0\t1\t.5\n1\t2\t1e0\n",
    "bookkeeping": "Unnamed: 0,Time (s),Frame No,x,y,reward\n7,.2,2,3,1.5,9\n8,0,0,1,.5,9\n9,.1,1,2,1,9\n",
    "double-spaced": "x,y\r\r\n1,0.5\r\r\n2,1\r\r\n3,1.5\r\r\n",
    "from one": "frame,x,y\n1,1,0.5\n2,2,1\n3,3,1.5\n4,4,2\n",
    "named among others": "reward,action_x,action_y,done\n9,1,0.5,no\n9,2,1,no\n9,3,1.5,no\n9,,,yes\n",
    "lists": 'step,action\n0,"[1, 0.5]"\n1,[2. 1.]\n2,"[3, 1.5]"\n3,\n',
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_a_table_as_people_write_it(run, imported, videos, text):
    write_video(videos / "a.gif", range(1, 5))
    (videos / "a.csv").write_bytes(text.encode())
    assert run(videos)[0] == 0
    assert_aligned(imported()["a.gif"], range(1, 5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x\n1\n2\n", "it has 4 frames and 2 actions"),
        ("x\n1\n2\n3\n4\n5\n", "it has 4 frames and 5 actions"),
        ("frame,x\n0,1\n1,1\n3,1\n4,1\n", "row 3 (line 4): its frame is 3, where 2 is due"),
        ("frame,x\n1,1\n2,1\n3,1\n", "and the actions are numbered from 1"),
        ("x,y\n1,1\n,\n3,3\n4,4\n", "a.csv is empty, so it is unclear which frame has none"),
        ("x\n\n2\n3\n4\n", "and line 2 of"),
        ("frame,x\n0,1\n1,\n2,1\n3,1\n", "the action of its frame 1, counted from 0, is empty"),
        ("x\n1\nleft\n3\n4\n", "its x is 'left', which is no number"),
        ("frame;x\n0;1,250\n1;1\n2;1\n3;1\n", "may mark thousands or decimals"),
        ("Time (s);x\n0,2;1\n0,1;2\n0,3;3\n", "(line 3): its time_(s) is below that of the row before"),
        ("time,x\n10:00:02,1\n10:00:03,2\n10:00:01,3\n", "(line 4): its time is below that of the row before"),
        ("1,2\n3,4\n5,6\n7,8\n", "has no header above its numbers"),
    ],
)
def test_a_table_that_cannot_be_matched_names_the_cause(run, videos, text, message):
    write_video(videos / "a.gif", range(1, 5))
    (videos / "a.csv").write_text(text)
    status, printed = run(videos)
    assert status == 2 and message in printed


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_one_table_for_all_videos(run, imported, videos, tmp_path, suffix):
    names = {"train/a.gif": "a", "train/b.gif": "C:\\data\\train\\B.gif", "test/b.gif": "test/b", "train/c.gif": None}
    rows = [{"video": "gone.gif", "frame": 0, "action": [0, 0], "task": ""}]
    for index, (file, name) in enumerate(names.items()):
        write_video(videos / file, numbers(index))
        for step, value in enumerate(numbers(index) if name else ()):
            rows.append({"video": name, "frame": step, "action": [value, value / 2], "task": TASKS[index % 2]})
    table = pandas.DataFrame(rows).sample(frac=1, random_state=0)
    if suffix == "jsonl":
        table.to_json(videos / "actions.jsonl", orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(videos / f"actions.{suffix}")
    status, printed = run(videos)
    assert status == 0 and "such as 'gone.gif'" in printed and "skipped train/c.gif: it has no actions" in printed
    assert splits(tmp_path) == {"train/a.gif": "train", "train/b.gif": "train", "test/b.gif": "test"}
    for index, file in enumerate(list(names)[:3]):
        assert_aligned(imported()[file], numbers(index))
        assert imported()[file].instruction == TASKS[index % 2]


def test_an_import_resumes_takes_mended_episodes_and_keeps_its_split(run, imported, videos, tmp_path, monkeypatch):
    for index in range(8):
        write_video(videos / f"{index}.gif", range(10 * index, 10 * index + 4))
        write_table(videos / f"{index}.csv", range(10 * index, 10 * index + 4))
    (videos / "5.gif").write_text("broken")
    written = []
    write_pieces = command.write_pieces

    def interrupted(recording, *arguments):
        written.append(recording.id)
        if len(written) == 4:
            raise KeyboardInterrupt
        return write_pieces(recording, *arguments)

    monkeypatch.setattr(command, "write_pieces", interrupted)
    options = ("--held-out", 0.3)
    assert run(videos, *options)[0] == 130 and not (tmp_path / "out/manifest.json").exists()
    with (tmp_path / "out/import.jsonl").open("a") as journal:
        journal.write('{"id": "3.g')
    assert run(videos, *options)[0] == 0
    assert written[4:] == [f"{index}.gif" for index in range(3, 8)]
    before = splits(tmp_path)
    assert len(before) == 7 and list(before.values()).count("eval") == 2

    write_video(videos / "5.gif", range(50, 54))
    write_video(videos / "0.gif", range(90, 95))
    write_table(videos / "0.csv", range(90, 95))
    assert run(videos, *options)[0] == 0
    assert written[9:] == ["0.gif", "5.gif"] and splits(tmp_path) == before | {"5.gif": "train"}
    assert_aligned(imported()["0.gif"], range(90, 95))
    assert len(list(tmp_path.glob("out/*.npz"))) == 8
    status, printed = run(videos, *options, "--every", 2)
    assert status == 2 and "whose every was 1, and is now 2" in printed


def test_a_copy_is_not_held_out_and_another_folder_is_not_written_to(run, imported, videos, tmp_path):
    write_video(videos / "a.gif", range(5))
    shutil.copy(videos / "a.gif", videos / "b.gif")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine.txt").touch()
    assert "holds no import to go on with" in run(videos)[1]
    (tmp_path / "out/mine.txt").unlink()
    assert "skipped b.gif: it is the same as a.gif" in run(videos)[1] and list(imported()) == ["a.gif"]


def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    peaks = []
    for length in (100, 1000):
        write_video(tmp_path / f"{length}.mp4", range(length))
        tracemalloc.start()
        assert main(["world", "import", f"{tmp_path}/{length}.mp4", f"{tmp_path}/{length}", "--piece", "20"]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] and peaks[1] < 1000 * 64 * 64 * 3 / 4


def test_videos_without_actions_lead_to_a_job(run, videos, tmp_path):
    for index in range(4):
        write_video(videos / f"{index}.webm", range(100 * index, 100 * index + 16))
    assert run(videos)[0] == 0
    assert main(["world", "codec", f"{tmp_path}/out", f"{tmp_path}/codec", "--patch", "8", "--updates", "2"]) == 0
    assert main(["world", "model", f"{tmp_path}/codec", f"{tmp_path}/model", "--layers", "1", "--width", "16"]) == 0
    given = [f"model.path={tmp_path}/model", f"run.dir={tmp_path}/run", f"world.cache={tmp_path}"]
    plan = make_plan(rlsys.load_config("world", [*given, f"data={{train: {tmp_path}/out, eval: {tmp_path}/out}}"]))
    assert len(plan.held_out) == 1 and plan.config.world.action_ranges == [[0, 0]]
