from pathlib import Path

import pytest

from rlsys import InputError
from rlsys.config.sweeps import load_sweep


@pytest.fixture
def sweep(configure):
    return lambda *axes, given=(): load_sweep(lambda chosen: configure(*given, *chosen), axes)


def test_each_combination_has_a_folder_a_name_and_its_presets_settings(sweep, tmp_path):
    found = sweep("algorithm.name=grpo, rec", "run.seed=0,1", given=["run.name=mine"])
    names = [f"algorithm.name={name},run.seed={seed}" for seed in (0, 1) for name in ("grpo", "rec")]
    assert found.folder == tmp_path / "run"
    assert [(config.run.dir, config.run.name) for config in found.configs] == [
        (f"{tmp_path}/run/{name}", f"mine/{name}") for name in names
    ]
    settings = [(config.algorithm.reference.beta, config.run.seed) for config in found.configs]
    assert settings == [(0.04, 0), (0, 0), (0.04, 1), (0, 1)]


def test_the_same_sweep_in_other_words_finds_its_runs(sweep):
    first = sweep("optimizer.lr=0.01,1", "run.seed=0,1", "data.shuffle=true")
    again = sweep("run.seed=1,0", "data.shuffle=True", "optimizer.lr=1.0,1e-2")
    assert {config.run.dir for config in first.configs} == {config.run.dir for config in again.configs}


def test_a_value_may_hold_commas_and_slashes_and_its_folder_stays_within_the_sweeps(sweep, tmp_path):
    found = sweep("rollout.stop=[a,b],['c,]'],[]", "data.train=../x/rows.jsonl,../y/rows.jsonl")
    assert [config.rollout.stop for config in found.configs[:3]] == [["a", "b"], ["c,]"], []]
    folders = {Path(config.run.dir) for config in found.configs}
    assert len(folders) == 6 and {folder.parent for folder in folders} == {tmp_path / "run"}


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (["grpo,rec"], "write a key and its values"),
        (["optimizer.lr=0.01,1e-2"], "given twice"),
        (["run.seed=0,"], "is empty"),
        (["run.seed=0", "run.seed=1"], "swept twice"),
        (["run.dir=a,b"], "set for each run"),
        (["run={dir: a},{dir: b}"], "cannot depend on a swept key"),
        (["algorithm.name=grpo,nope"], "no preset 'nope'"),
        (["rewards.0.args.api_key=first-key,second-key"], "is a secret"),
        ([f"{key}=1,2,3,4,5" for key in ("run.seed", "run.steps", "optimizer.lr")], "125 runs"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(sweep, axes, cause):
    with pytest.raises(InputError, match=cause):
        sweep(*axes)
