"""`run.from` and `algorithm.reference.model`, as far as they go without workers."""

import json
import shutil

import numpy as np
import pytest

import rlsys
from rlsys import InputError
from rlsys.data.order import PromptOrder
from rlsys.runs.folder import RunFolder
from rlsys.runs.forks import with_one_parent_step
from rlsys.runs.logs import METRICS
from rlsys.training.plan import make_plan
from rlsys.utils.files import digest
from tests import drawing, tiny, worlds
from tests.runs.test_folder import contents, opened, save


def train_to(config, *steps):
    """Each checkpoint has an older version of the weights too."""
    folder = RunFolder(config.run.dir)
    with opened(config):
        for step in steps:
            folder.logs.append(METRICS, [{"step": step}])
            with folder.saving(step, keep=2) as checkpoint:
                checkpoint.learner = {"version": step, "skipped_in_a_row": 2}
                checkpoint.versions = [step - 1]
                for name in ("weights", f"version-{step - 1}-00000"):
                    (checkpoint.path / name).write_text(f"{name} of {step}")
                    checkpoint.files[name] = digest(checkpoint.path / name)
    return folder


@pytest.fixture
def parent(configure):
    return train_to(configure("sync.offset=1"), 2, 4)


@pytest.fixture
def fork(configure, parent, tmp_path):
    common = ("sync.offset=1", f"run.dir={tmp_path}/child", f"run.from={parent.path}")
    return lambda *overrides: configure(*common, *overrides)


def test_a_new_run_takes_the_checkpoint_and_needs_its_parent_no_more(parent, fork):
    before = contents(parent)
    config = fork("optimizer.lr=0.5", "rollout.max_new_tokens=9", "run.from_step=2")
    with opened(config) as checkpoint:
        assert (checkpoint.step, checkpoint.versions, checkpoint.log_sizes[METRICS]) == (2, [1], 0)
        assert checkpoint.learner == {"version": 2, "skipped_in_a_row": 0}
    child = RunFolder(config.run.dir)
    assert child.record()["identity"]["parent"]["run"] == str(parent.path) and contents(parent) == before
    shutil.rmtree(parent.path)
    for same in (config, rlsys.load_config(child.config_file)):
        with opened(same) as checkpoint:
            assert (checkpoint.path / "weights").read_text() == "weights of 2"
    with pytest.raises(InputError, match="from_step was 2"), opened(fork("run.from=null")):  # it has the last copy
        pass


def test_a_parent_that_trains_on_does_not_move_the_start_of_a_fork_or_of_a_sweeps_later_runs(parent, fork, tmp_path):
    first, second = (fork(f"run.dir={tmp_path}/sweep/{name}") for name in "ab")
    with opened(first):
        save(parent, 6)
    assert make_plan(first).parent.step == 4 and make_plan(second).parent.step == 6
    assert [config.run.from_step for config in with_one_parent_step([first, second], tmp_path / "sweep")] == [4, 4]


def test_the_parents_files_keep_their_mode(parent, fork):
    (file := parent.checkpoints.open().path / "weights").chmod(0o400)
    with opened(fork()):
        assert file.stat().st_mode & 0o777 == 0o400


def test_it_may_be_corrected_until_it_has_trained_and_is_then_a_run_like_any_other(parent, fork, configure, tmp_path):
    child = RunFolder(tmp_path / "child")
    with opened(fork()) as checkpoint:
        assert checkpoint.step == 4
        child.logs.append(METRICS, [{"step": 4, "eval/reward": 0}])
    with opened(fork("run.from=null")) as checkpoint:
        assert checkpoint is None
    with opened(fork("run.from_step=2", "sync.offset=2")) as checkpoint:
        assert child.checkpoints.steps() == [2] and checkpoint.versions == []  # those are of another schedule
        assert {file.name for file in checkpoint.path.iterdir()} == {"weights", "checkpoint.json"}
        save(child, 3)
    other = train_to(configure(f"run.dir={tmp_path}/other", "run.seed=1"), 2)
    for override, cause in {
        "run.from_step=4": "run.from_step was 2 and is now 4",
        "run.from=null": "run.from_step was 2 and is now null",
        f"run.from={other.path}": f"run.from: the run in .* started from {parent.path};",
        "optimizer.lr=0.5": "optimizer.lr was",
    }.items():
        with pytest.raises(InputError, match=cause), opened(fork("sync.offset=2", override)):
            pass
    with opened(fork("sync.offset=2", f"run.from={parent.path.rename(tmp_path / 'moved')}")) as checkpoint:
        assert checkpoint.step == 3


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("run.from_step=3", r"run\.from: .* has no checkpoint of step 3; it has \[2, 4\]"),
        ("run.from=/nowhere", "run.from: /nowhere is not a run folder"),
        ("run.from=[1]", "run.from: "),
        ("run={from: null, from_step: 2}", "run.from_step: does nothing without run.from"),
        ("run.dir=PARENT", "run.from: is run.dir itself"),
        ("run.steps=4", "run.steps: the count goes on from step 4"),
        ("lora.rank=2", r"run\.from: the weights in .* do not fit these settings: lora\.rank was 0"),
        ("model.path=OTHER", "model.path: must be the model from which .* started"),
    ],
)
def test_what_the_weights_do_not_allow_is_refused(parent, fork, model, tmp_path, override, cause):
    with pytest.raises(InputError, match=cause):
        rlsys.check(fork(override.replace("PARENT", str(parent.path)).replace("OTHER", str(model(spread=0.1)))))
    assert not (tmp_path / "child").exists()


def test_a_damaged_checkpoint_of_the_parent_is_not_taken(parent, fork):
    (parent.checkpoints.open().path / "weights").write_text("weights")
    with pytest.raises(InputError, match=r"run\.from: .*step-000004/weights is"), opened(fork()):
        pass


def test_the_prompts_go_on_where_the_parent_left_them_and_other_data_starts_at_its_beginning(fork, tmp_path):
    def first_rows(config):
        plan = make_plan(config)
        order = PromptOrder.of(plan.config, len(plan.train), plan.parent)
        return [order.index(plan.parent.step, slot) for slot in range(config.data.prompts_per_step)]

    whole = [PromptOrder(12, 1, 0).index(position, 0) for position in range(40)]
    assert first_rows(fork()) == whole[16:20]
    larger = fork("data.prompts_per_step=5")
    assert first_rows(larger) == whole[16:21]
    more = tiny.write_rows(tmp_path / "more.jsonl", tiny.task_rows(30))
    assert first_rows(fork(f"data={{train: {more}, shuffle: false}}")) == [0, 1, 2, 3]
    child = train_to(larger, 6)
    assert first_rows(fork(f"run={{dir: {tmp_path}/grandchild, from: {child.path}}}")) == whole[26:30]


def test_the_prompts_that_a_streaming_parent_passed_over_come_first(configure, tmp_path):
    def rows(config, count):
        plan = make_plan(config)
        order = PromptOrder.of(plan.config, len(plan.train), plan.parent)
        return [order.index(plan.parent.step + batch, 0) for batch in range(count)]

    def fork_of(parent, name):
        return configure(
            "data={shuffle: false, prompts_per_step: 1}", f"run={{dir: {tmp_path / name}, from: {parent}}}"
        )

    config = configure("data.shuffle=false", "sync={streaming: true, offset: 2}")
    with opened(config), RunFolder(config.run.dir).saving(1, keep=1) as checkpoint:
        checkpoint.driver = {"streaming": {"next_place": 8, "starts": [[0, 0], [2, 0], [3, 0], [7, 1]]}}
    child = fork_of(config.run.dir, "child")
    assert rows(child, 6) == [0, 2, 3, 7, 8, 9]
    assert rows(fork_of(train_to(child, 2).path, "grandchild"), 5) == [2, 3, 7, 8, 9]


def test_a_saved_config_does_not_pass_its_own_step_on_to_a_further_run(fork, tmp_path):
    child = train_to(fork("run.from_step=2"), 3)
    further = rlsys.load_config(child.config_file, [f"run.dir={tmp_path}/further", f"run.from={child.path}"])
    assert make_plan(further).parent.step == 3


def test_the_parents_reference_is_kept_unless_another_is_named(configure, model, tmp_path):
    teacher = shutil.copytree(model(spread=0.1), tmp_path / "teacher")
    parent = train_to(configure(f"algorithm.reference.model={teacher}"), 2)
    child = (f"run.dir={tmp_path}/child", f"run.from={parent.path}")
    assert make_plan(
        configure(*child, f"algorithm.reference.model={model()}")
    ).config.for_reference().model.path == str(model())
    train_to(configure(*child), 3)
    assert make_plan(configure(*child)).config.for_reference().model.path == str(teacher)
    tiny.write_model(teacher, spread=0.3)
    with pytest.raises(InputError, match=r"algorithm\.reference\.model has other content"):
        rlsys.check(configure(*child))
    with pytest.raises(InputError, match=r"algorithm\.reference\.model: the reference of .* has changed"):
        rlsys.check(configure(*child, f"run.dir={tmp_path}/other"))


def test_a_world_model_keeps_the_action_ranges_that_its_parent_derived(configure_world, episodes, tmp_path):
    parent = train_to(configure_world(), 2)
    record = parent.record()
    ranges = np.add(record["identity"]["world.action_ranges"], [-0.01, 0.01]).tolist()  # as of other episodes
    record["identity"]["world.action_ranges"] = ranges
    (parent.path / "run.json").write_text(json.dumps(record))
    plan = make_plan(configure_world(f"run.dir={tmp_path}/child", f"run.from={parent.path}", "world.horizon=2"))
    assert plan.config.world.action_ranges == ranges


def test_a_reference_that_reads_the_tokens_otherwise_is_refused(
    configure, configure_world, model, chat_model, tmp_path
):
    swapped = shutil.copytree(model(), tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["g"], ids["h"] = ids["h"], ids["g"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    drawer = drawing.add_bits(tiny.write_model(tmp_path / "drawer"), bits=3)
    for reference, cause in {
        swapped: "its token .* is 'h', and the policy's is 'g'",
        model("gpt2", n_positions=16): "it reads 16 tokens",
        drawer: "model.kind: is text, but .* holds a interleaved model",
        tmp_path / "nowhere": "no folder",
    }.items():
        with pytest.raises(InputError, match=rf"^algorithm\.reference\.model: {cause}"):
            make_plan(configure(f"algorithm.reference.model={reference}"))

    other_world = worlds.write_model(tmp_path / "world")
    make_plan(configure_world(f"algorithm.reference.model={other_world}"))
    (other_world / "world.json").write_text(json.dumps({"format_version": 1, "action_bins": worlds.BINS + 1}))
    with pytest.raises(InputError, match=r"world\.action_bins: .*world\.json has"):
        make_plan(configure_world(f"algorithm.reference.model={other_world}"))
