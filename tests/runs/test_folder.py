import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlsys import InputError
from rlsys.runs.checkpoints import damage_of, require_intact
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.training.plan import make_plan
from rlsys.utils.files import digest
from tests import tiny


@contextmanager
def opened(config, tell=print):
    plan = make_plan(config)
    with (folder := RunFolder(config.run.dir)).open(plan.config, plan.identity) as changes:
        for change in changes:
            tell("changed", change)
        yield folder.rewind(tell)


def save(folder, step, keep=2):
    folder.logs.append(METRICS, [{"step": step, "grad_norm": float("nan")}])
    with folder.saving(step, keep) as checkpoint:
        (checkpoint.path / "weights").write_text("1234")
        checkpoint.files = {"weights": digest(checkpoint.path / "weights")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def folder(configure):
    """A run with checkpoints of steps 2 and 4."""
    folder = RunFolder(configure().run.dir)
    with opened(configure()) as checkpoint:
        assert checkpoint is None
        for step in (1, 2, 4):
            save(folder, step)
    assert folder.checkpoints.steps() == [2, 4]
    return folder


def test_a_resume_drops_what_a_kill_left_half_done(configure, folder):
    with (folder.path / METRICS).open("a") as log:
        log.write('{"step": 5}\n{"step": 6, "rew')
    (folder.checkpoints.folder / ".partial-step-000006-abc").mkdir()
    with opened(configure()) as checkpoint:
        assert checkpoint.step == 4
    assert folder.logs.read(METRICS) == [{"step": step, "grad_norm": None} for step in (1, 2, 4)]
    assert len(list(folder.checkpoints.folder.iterdir())) == 2


def test_a_failed_save_loses_nothing(folder):
    before = contents(folder)
    with pytest.raises(OSError, match="full"), folder.checkpoints.writing(6, keep=1) as checkpoint:
        (checkpoint.path / "weights").write_text("12")
        raise OSError("the disk is full")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was 0.01 and is now 0.5"),
        ("run.seed=1", "run.seed was 0"),
        ("algorithm.name=rloo", "algorithm.name was"),
        ("sync.offset=1", "sync.offset was 0"),
        ("rewards.0.weight=2", r"rewards\[0\].weight was"),
        ("rewards=[{fn: 'TASKS:echo'}, {fn: exact_match}]", "rewards was 1 and is now 2"),
        ("rollout.max_new_tokens=9", "With run.from=.*run, a new run goes on from"),
        ("algorithm.reference.model=${model.path}", "algorithm.reference.model has other content"),
        ("run.steps=3", "run.steps: .* already at step 4"),
    ],
)
def test_a_change_that_would_make_the_resume_wrong_is_refused(configure, folder, override, cause):
    before = contents(folder)
    with pytest.raises(InputError, match=cause), opened(configure(override)):
        pass
    assert contents(folder) == before


def test_model_and_data_are_known_by_content(configure, folder, model, tmp_path):
    moved = [
        f"model.path={shutil.copytree(model(), tmp_path / 'model')}",
        f"data.train={tiny.write_rows(tmp_path / 'moved.jsonl', tiny.task_rows())}",
        f"rewards.0.fn={shutil.copy(configure().rewards[0].fn.removesuffix(':echo'), tmp_path)}:echo",
    ]
    with opened(configure(*moved, "run={steps: 500, eval_every: 1}", "cluster.learner.workers=2")) as checkpoint:
        assert checkpoint.step == 4
    tiny.write_rows(tmp_path / "moved.jsonl", tiny.task_rows(13))
    tiny.write_model(tmp_path / "model", spread=0.1)
    with pytest.raises(InputError, match=r"data.train has other.*model.path has other"), opened(configure(*moved)):
        pass


def test_the_chat_template_counts_but_the_date_that_it_writes_does_not(configure, model, tmp_path):
    copy = shutil.copytree(model(), tmp_path / "model")
    (copy / "chat_template.jinja").write_text("{{ 'e' * (strftime_now('%Y') | int - 1990) }}")
    rows = tiny.write_rows(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "answer": "e"}])
    config = configure(f"model.path={copy}", f"data.train={rows}")
    with opened(config):
        save(RunFolder(config.run.dir), 1)
    record = json.loads((file := Path(config.run.dir, "run.json")).read_text())
    record["identity"]["started"] = "1993-01-01T00:00:00"
    file.write_text(json.dumps(record))
    assert len(make_plan(config).train[0].tokens) == 3
    with pytest.raises(InputError, match="the tokenised data has other content"), opened(config):
        pass


def test_opening_a_run_removes_no_checkpoint(configure, folder):
    with opened(configure("run.keep_checkpoints=1")):
        assert folder.checkpoints.steps() == [2, 4]


def test_a_decaying_rate_fixes_the_number_of_steps(configure):
    with opened(config := configure("optimizer.decay=linear")):
        save(RunFolder(config.run.dir), 1)
    config.run.steps = 200
    with pytest.raises(InputError, match=r"run\.steps was 100"), opened(config):
        pass


def test_a_run_that_never_trained_may_be_corrected(configure):
    with opened(config := configure()):
        RunFolder(config.run.dir).logs.append(METRICS, [{"step": 0}])
    with opened(configure("optimizer.lr=0.5")) as checkpoint:
        assert checkpoint is None and RunFolder(config.run.dir).logs.read(METRICS) == []


def test_nothing_that_exists_is_overwritten(configure, folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, cause in ((tmp_path, "is not empty and is not a run"), (tmp_path / "notes.txt/run", "is a file")):
        with pytest.raises(InputError, match=cause), opened(configure(f"run.dir={path}")):
            pass
    folder.mark_exported(4)
    shutil.rmtree(folder.checkpoints.folder)
    with pytest.raises(InputError, match="finished step 4, but that checkpoint is gone"), opened(configure()):
        pass


def test_two_runs_cannot_write_one_folder(configure):
    with opened(configure()), pytest.raises(InputError, match="another run is writing"), opened(configure()):
        pass


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("weights", lambda text: text[:2]),
        ("checkpoint.json", lambda text: text[:30]),
        ("checkpoint.json", lambda text: text.replace('"step": 4', '"step": 5')),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(configure, folder, file, damage):
    folder.mark_exported(4)
    (path := folder.checkpoints.open().path / file).write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=f"step-000004/{file} is "):
        RunFolder(folder.path).checkpoints.open()
    told = []
    for _ in range(2):
        with opened(configure(), lambda *event: told.append(event)) as checkpoint:
            assert checkpoint.step == 2 and [row["step"] for row in folder.logs.read(METRICS)] == [1, 2]
    (aside,) = folder.checkpoints.folder.glob("damaged-step-000004-*")
    assert [kind for kind, message in told if aside.name in message] == ["damaged"] and (aside / file).exists()


def test_a_checkpoint_in_which_a_reader_has_found_damage_is_set_aside_too(folder):
    checkpoint = folder.checkpoints.open()
    file = checkpoint.path / "weights"
    assert damage_of(file, checkpoint.files["weights"]) is None
    file.write_text("1235")
    with pytest.raises(InputError, match="step-000004/weights is missing, or not as it was written"):
        require_intact(file)
    folder.checkpoints.reject(4, damage_of(file, checkpoint.files["weights"]))
    assert folder.rewind(print).step == 2 and folder.checkpoints.steps() == [2]


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(configure, folder):
    for file in folder.checkpoints.folder.glob("*/weights"):
        file.unlink()
    before = contents(folder)
    with pytest.raises(InputError, match=r"no checkpoint is whole: .*000004.*000002"), opened(configure()):
        pass
    assert contents(folder) == before


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000004/checkpoint.json"])
def test_a_later_format_is_refused(configure, folder, file):
    path = Path(folder.path, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="has format 99"), opened(configure()):
        pass
