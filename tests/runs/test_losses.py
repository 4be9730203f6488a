"""Nothing of a run or of its owner's is lost, and no run is taken for another."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rlsys
from rlsys import InputError
from rlsys.data import prompts
from rlsys.learner.export import export_model
from rlsys.learner.storage import POLICY_PREFIX
from rlsys.model.loading import read_policy
from rlsys.runs.best import is_new_best
from rlsys.runs.folder import RunFolder
from rlsys.runs.logs import METRICS
from rlsys.training.plan import make_plan
from rlsys.utils.files import digest
from tests import tiny
from tests.runs.test_folder import contents, opened, save


def begun(config, step=2):
    with opened(config):
        save(folder := RunFolder(config.run.dir), step)
    return folder


def events(config):
    told = []
    with opened(config, lambda _, message: told.append(message)):
        return told


def edit_record(folder, change):
    record = json.loads((folder.path / "run.json").read_text())
    change(record)
    (folder.path / "run.json").write_text(json.dumps(record))


def write_weights(config, folder, value):
    """A checkpoint's tensors, all of one value."""
    weights = read_policy(config, torch.float32).trained_parameters()
    file = Path(folder, "weights-00000.safetensors")
    file.parent.mkdir(exist_ok=True)
    save_file({POLICY_PREFIX + name: torch.full_like(weight, value) for name, weight in weights.items()}, file)
    return file


def test_a_runs_own_config_means_the_folder_that_it_lies_in(configure, tmp_path):
    (tmp_path / "run/inputs").mkdir(parents=True)
    folder = begun(configure(f"data.train={tiny.write_rows(tmp_path / 'run/inputs/rows.jsonl', tiny.task_rows())}"))
    copy = shutil.copytree(folder.path, tmp_path / "copy")
    assert rlsys.load_config(copy / "config.yaml").run.dir == str(copy)
    moved = folder.path.rename(tmp_path / "best")
    plan = make_plan(rlsys.load_config(moved / "config.yaml"))
    assert RunFolder(plan.config.run.dir).trained_from(plan.config, plan.identity, None).path.is_relative_to(moved)
    other = rlsys.load_config(moved / "config.yaml", [f"run.dir={tmp_path}/new"])
    assert (other.run.dir, other.data.train) == (f"{tmp_path}/new", f"{moved}/inputs/rows.jsonl")


@pytest.mark.parametrize("linked", [False, True])
def test_a_new_export_replaces_the_last_one_and_nothing_else(configure, tmp_path, linked):
    config, model = make_plan(configure()).config, tmp_path / "model"
    if linked:
        (tmp_path / "elsewhere").mkdir()
        model.symlink_to(tmp_path / "elsewhere")
    export_model(config, write_weights(config, tmp_path / "first", 1).parent, model)
    (model / ".git").mkdir()
    mine = {".git/HEAD": "main", "README.md": "Mine.", "q4.gguf": "GGUF", "extra.safetensors": "mine"}
    for name, text in (mine | {"chat_template.jinja": "Edited."}).items():
        (model / name).write_text(text)
    export_model(config, write_weights(config, tmp_path / "second", 2).parent, model)
    assert all((model / name).read_text() == text for name, text in mine.items()) and model.is_symlink() == linked
    assert [file.read_text() for file in model.glob("chat_template.jinja.kept-*")] == ["Edited."]
    assert all((weight == 2).all() for weight in transformers.AutoModelForCausalLM.from_pretrained(model).parameters())
    assert not list(model.glob(".partial*"))


def test_a_kill_while_a_model_is_replaced_leaves_a_whole_one(configure, tmp_path, monkeypatch):
    config, model, seen = make_plan(configure()).config, tmp_path / "model", set()
    export_model(config, write_weights(config, tmp_path / "first", 1).parent, model)
    files = {file.name for file in model.iterdir()}

    def looking(operation):
        def look(*arguments, **options):
            assert files <= {file.name for file in model.iterdir()}
            seen.add(tuple({float(weight.mean()) for weight in load_file(model / "model.safetensors").values()}))
            return operation(*arguments, **options)

        return look

    second = write_weights(config, tmp_path / "second", 2).parent
    for name in ("rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, looking(getattr(os, name)))
    export_model(config, second, model)
    assert seen == {(1,), (2,)}


def test_weights_follow_the_umask(configure, tmp_path):
    before = os.umask(0o027)
    try:
        config = make_plan(configure()).config
        with RunFolder(tmp_path / "run").checkpoints.writing(1, 1) as checkpoint:
            write_weights(config, checkpoint.path, 1)
        export_model(config, None, tmp_path / "run/model")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("run/**/*.safetensors")] == [0o640] * 2


def test_a_finished_step_and_a_checkpoint_with_the_users_file_are_never_pruned(configure):
    (folder := begun(configure())).mark_exported(2)
    save(folder, 3)
    (folder.checkpoints.open(3).path / "notes.txt").write_text("Mine.")
    for step in (4, 5, 6, 7):
        save(folder, step)
    folder.mark_exported(7)
    for step in (8, 9, 10):
        save(folder, step)
    assert folder.checkpoints.steps() == [2, 3, 7, 9, 10]


@pytest.mark.parametrize("release", ["this", "0.1"])
def test_a_run_whose_checkpoints_were_moved_away_is_refused(configure, tmp_path, release):
    folder = begun(config := configure(), 12)
    if release == "0.1":
        edit_record(folder, lambda record: record.pop("has_saved"))
    folder.checkpoints.folder.rename(tmp_path / "away")
    before = contents(folder)
    with pytest.raises(InputError, match=r"has trained 12 steps, but .*checkpoints is gone"), opened(config):
        pass
    with pytest.raises(InputError, match="checkpoints is gone"):
        folder.trained_from(config, make_plan(config).identity, None)
    assert contents(folder) == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(configure):
    with opened(config := configure()):
        RunFolder(config.run.dir).logs.append(METRICS, [{"step": 10}])
    with opened(config) as checkpoint:
        assert checkpoint is None


@pytest.mark.parametrize("size", [100, 2000])
def test_a_mended_row_is_an_event_and_another_set_is_refused(configure, tmp_path, monkeypatch, size):
    monkeypatch.setattr(prompts, "MOST_HELD", 200)
    rows = [{"prompt": "e", "answer": str(number)} for number in range(size)]
    config = configure(f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "run.steps=4")
    begun(config)
    for mended in (0, size - 3):
        rows[mended]["prompt"] = "f"
        tiny.write_rows(tmp_path / "rows.jsonl", rows)
        assert [event.partition(" (")[0] for event in events(config)] == ["data.train has changed"]
        assert not events(config)
    others = [row if at < 2 or at % (size // 100 + 19) == 0 else row | {"answer": "x"} for at, row in enumerate(rows)]
    for changed in (others, rows[:-1]):
        tiny.write_rows(tmp_path / "rows.jsonl", changed)
        with pytest.raises(InputError, match=r"data\.train has other content"):
            events(config)


def test_mended_code_is_an_event_but_a_finished_run_is_no_result_of_it(configure, tmp_path):
    (tmp_path / "helping.py").write_text("VALUE = 0")
    (tmp_path / "mine.py").write_text("import helping\ndef f(completions): return [0] * len(completions)")
    config = configure(f"rewards.0.fn={tmp_path}/mine.py:f", "run.steps=2")
    (folder := begun(config)).mark_exported(2)
    (tmp_path / "helping.py").write_text("VALUE = 1")
    before = contents(folder)
    for command in (rlsys.check, events):
        with pytest.raises(InputError, match=r"has finished, and is no result of these inputs: the code of mine\.py:f"):
            command(config)
    assert contents(folder) == before
    config.run.steps = 3
    assert events(config) == ["the code of mine.py:f has changed"]


def test_a_model_is_recognised_by_every_weight(configure, tmp_path):
    base = tiny.write_model(tmp_path / "base", hidden_size=256, intermediate_size=1024)
    config = configure(f"model.path={base}", "lora.rank=2")
    with opened(config), (folder := RunFolder(config.run.dir)).saving(2, 1) as checkpoint:
        file = write_weights(make_plan(config).config, checkpoint.path, 1)
        checkpoint.files = {file.name: digest(file)}
    rlsys.export(folder.path, tmp_path / "merged", merge=True)
    with (base / "model.safetensors").open("r+b") as weights:
        weights.seek(2 << 20)  # between the pieces that a sample would take
        weights.write(b"\0\0\0\0")
    with pytest.raises(InputError, match=r"model\.path \(all weights\) has other content"):
        events(config)
    with pytest.raises(InputError, match="has other content than the model from which"):
        rlsys.export(folder.path, tmp_path / "other", merge=True)
    with pytest.raises(InputError, match="has other content than the model from which"):
        folder.trained_from(config, make_plan(config).identity, None)


def test_a_key_that_the_stored_run_lacks_had_its_default(configure):
    edit_record(
        begun(configure()),
        lambda record: [record["identity"].pop(key) for key in ("rollout.top_p", "algorithm.clip_low")],
    )
    with pytest.raises(InputError, match=r"rollout\.top_p was 1\.0 and is now 0\.5"):
        events(configure("rollout.top_p=0.5"))
    assert not events(configure())


@pytest.mark.parametrize(
    ("preset", "former"),
    [
        ("grpo", {"importance_cap": None}),
        ("ppo", {"gae_lambda": 0.95, "value_lr": "policy"}),
        ("rloo", {"reduction": "trajectory"}),
        ("gspo", {"clip_low": 0.2, "clip_high": 0.2}),
    ],
)
def test_a_stored_run_keeps_the_defaults_that_it_began_with(configure, preset, former):
    config = configure(f"algorithm.name={preset}")
    folder = begun(configure(f"algorithm={json.dumps({'name': preset} | former)}"))
    edit_record(folder, lambda record: record["identity"].pop("algorithm.value_lr"))
    for _ in range(2):
        kept = make_plan(config).config.algorithm
        assert all(getattr(kept, key) == value != getattr(config.algorithm, key) for key, value in former.items())
        assert not events(config)
    key = next(iter(former))
    with pytest.raises(InputError, match=f"algorithm.{key} was"):
        events(configure(f"algorithm.name={preset}", f"algorithm.{key}={getattr(config.algorithm, key)}"))


def test_check_accepts_and_refuses_the_folders_that_train_does(configure, tmp_path):
    (tmp_path / "run/lost+found").mkdir(parents=True)
    for name in (".DS_Store", ".gitkeep"):
        (tmp_path / "run" / name).touch()
    rlsys.check(config := configure())
    folder = begun(config)
    with opened(config), pytest.raises(InputError, match="another run is writing"):
        rlsys.check(config)
    (folder.path / METRICS).write_text("")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    causes = {folder.path: "is shorter than", "/proc/run": "cannot write", tmp_path / "link": "is a link to nothing"}
    for path, cause in (causes | {tmp_path / ("a" * 300): "cannot write"}).items():
        with pytest.raises(InputError, match=f"run.dir: .*{cause}"):
            rlsys.check(configure(f"run.dir={path}"))


def test_the_best_evaluation_is_the_highest_reward_or_the_lowest_loss(configure):
    def beats(value, *overrides, metric="eval/reward"):
        config = configure("data.eval=${data.train}", *overrides)
        return is_new_best(config, {metric: value}, {"metric": metric, "value": 0.5})

    assert [beats(value) for value in (0.6, 0.5, None)] == [True, False, False]
    assert [beats(value, "algorithm.name=sft", "rewards=[]", metric="eval/loss") for value in (0.4, 0.6)] == [
        True,
        False,
    ]
    assert not beats(1, "run.keep_best=null")
    with pytest.raises(InputError, match=r"run\.keep_best: the evaluation has no eval/accuracy; it has eval/reward"):
        beats(1, "run.keep_best=eval/accuracy")


def test_the_held_out_set_may_be_replaced_added_or_removed(configure, tmp_path):
    rows = [row | {"prompt": "gh" + row["prompt"]} for row in tiny.task_rows(8)]
    sets = {"first": rows[:4], "second": rows[4:], "trained": [*rows[:2], tiny.task_rows()[0]]}
    files = {name: f"data.eval={tiny.write_rows(tmp_path / f'{name}.jsonl', part)}" for name, part in sets.items()}
    folder = begun(configure(files["first"]))
    folder.mark_best("eval/reward", 2, 1.0)
    assert not events(configure(files["first"])) and folder.best_evaluation()
    another = "data.eval is another set, so later scores are not comparable with earlier ones"
    assert events(configure(files["second"])) == [another]
    assert folder.best_evaluation() is None  # or no score on the new set might ever count
    logged = [{"step": step, "eval/reward": 0} for step in (0, 2, 3)]
    assert folder.evaluations(logged) == logged[2:]
    assert events(configure()) == [another]
    assert events(configure(files["trained"])) == [
        "data.train has changed (as held-out rows are left out, 12 rows were used, and now 11)",
        another,
    ]
    with pytest.raises(InputError, match=r"data\.train has other content"):
        events(configure(files["first"], f"data.train={tiny.write_rows(tmp_path / 'more.jsonl', tiny.task_rows(13))}"))


def test_a_world_models_held_out_episodes_may_be_removed(configure_world):
    begun(configure_world())
    assert [event.partition(",")[0] for event in events(configure_world("data.eval=null"))] == [
        "data.eval is another set"
    ]
