import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from rlsys import InputError, load_config
from rlsys.config.loading import load_saved, to_yaml

MINIMAL = {"model": {"path": "org/name"}, "data": {"train": "train.jsonl"}, "rewards": [{"fn": "exact_match"}]}
MISTAKEN_BY_YAML = ["1.10", "2024_01_05", "2024-01-05", "010", "0x1F", "0b11", "1:30", "1e3", "no", "On", ".inf", "="]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "job.yaml").write_text(f"model: {{path: m}}\n{text}\n")
        return load_config(tmp_path / "job.yaml", ["data.train=a.jsonl"])

    return load


@pytest.mark.parametrize("text", MISTAKEN_BY_YAML)
def test_text_is_as_typed(load, text):
    name = re.sub("[:=]", "0", text)  # a reward's name may not hold these
    in_file = load(
        f"run:\n  dir: {text}  # a comment\ndata: {{train_split: {text}}}\nrollout:\n  stop:\n  - {text}\n"
        f"rewards: [{{fn: length, name: {name}}}]"
    )
    by_key = [f"run.dir={text}", f"data.train_split={text}", f"rollout.stop=[{text}]", f"rewards[0].name={name}"]
    by_section = [
        f"run={{dir: {text}}}",
        f"data={{train_split: {text}}}",
        f"rollout={{stop: [{text}]}}",
        f"rewards=[{{fn: length, name: {name}}}]",
    ]
    for config in (in_file, load_config(MINIMAL, by_key), load_config(MINIMAL, by_section)):
        found = [Path(config.run.dir).name, config.data.train_split, *config.rollout.stop]
        assert found == [text] * 3
        assert config.rewards[0].name == name


@pytest.mark.parametrize(
    "text",
    ["exp #2", "#2", "a: b", "Q:", " a ", "a=b", "it's", "'a' #2", '"a" or "b"', "- a", "*a", "&a", "!a", "|", "a\nb"],
)
def test_an_override_is_one_value(text):
    config = load_config(MINIMAL, [f"data.prompt_column={text}", f"rewards.0.args.pattern={text}"])
    assert config.data.prompt_column == text
    assert config.rewards[0].args == {"pattern": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("null", None),
        ("", None),
        ("'null'", "null"),
        (r'"a\n"', "a\n"),
        ("[old] runs", "[old] runs"),
        (r"\${a}", "${a}"),
    ],
)
def test_null_quotes_and_escapes_in_an_override(text, value):
    assert load_config(MINIMAL, [f"data.subset={text}"]).data.subset == value


@pytest.mark.parametrize(("text", "value"), [("010", 10), ("08", 8), ("1e3", 1000), ("1_000", 1000), ("0x10", 16)])
def test_numbers_are_as_typed(load, text, value):
    in_file = load(f"run: {{steps: {text}}}\noptimizer: {{lr: {text}}}\nrewards: [{{fn: length}}]")
    overridden = load_config(MINIMAL, [f"run.steps={text}", f"optimizer.lr= {text}"])
    for config in (in_file, overridden):
        assert (config.run.steps, config.optimizer.lr) == (value, value)
    assert load_config(MINIMAL, [f"cluster.rollout.cpus={text}"]).cluster.rollout.cpus == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("007", "1:30", "1:30.5", "2024_01_05", "2024-01-05", "0x1F", "01.10", "12e4567")),
        ("7", 7),
        ("-7", -7),
        ("0", 0),
        ("10_000", 10_000),
        ("1.10", 1.1),
        ("1e-3", 0.001),
        ("off", False),
        ("true", True),
        ("null", None),
        ("'7'", "7"),
        ("[007, 7, {a: 1:30}]", ["007", 7, {"a": "1:30"}]),
    ],
)
def test_values_in_free_mappings(load, tmp_path, text, value):
    in_file = load(f"rewards: [{{fn: length, args: {{on: {text}}}}}]")
    by_key = load_config(MINIMAL, [f"rewards.0.args.on={text}"])
    (tmp_path / "saved.yaml").write_text(to_yaml(by_key))
    for config in (in_file, by_key, load_config(tmp_path / "saved.yaml")):
        assert repr(config.rewards[0].args) == repr({"on": value})


def test_anchors_merges_tags_and_interpolation(load):
    config = load(
        "run:\n  steps: &n 010\n  dir: runs/${data.subset}\n  tensorboard: no\ndata: {subset: *n}\n"
        "rewards:\n- &first {fn: length, name: 1.10, args: {a: !!float 1}}\n- {<<: *first, name: 1.20}\n"
        "- {<<: [{name: 1.30}, *first]}"
    )
    assert (config.run.steps, Path(config.run.dir).name, config.run.tensorboard) == (10, "010", False)
    assert [reward.name for reward in config.rewards] == ["1.10", "1.20", "1.30"]
    assert repr(config.rewards[2].args) == "{'a': 1.0}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.steps=1:30", "Value '1:30'"),
        ("run.steps=1.5", "Value '1.5'"),
        ("run.steps=5 #2", "Value '5 #2'"),
        ("optimizer.lr=no", "Value 'no'"),
        ("run.dir=[a]", "in quotes"),
        ("run.dir=~", "in quotes"),
        ("run={dir: a #2}", "in quotes"),
        ("run=dir: a #2", "in quotes"),
        ("rollout.stop=[Q:]", "in quotes"),
        ("env.tools=[a.py: f]", "in quotes"),
        ("rewards.0.args.pattern=[0-9]+", "in quotes"),
    ],
)
def test_what_cannot_be_taken_as_typed_is_refused(override, message):
    with pytest.raises(InputError, match=f"^{re.escape(override.partition('=')[0])}: .*{re.escape(message)}"):
        load_config(MINIMAL, [override])


def test_aliases_that_loop_or_explode_are_refused(load):
    levels = [f"    a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    with pytest.raises(InputError, match="expansion exceeds"):
        load("\n".join(["env:\n  args:\n    a0: &a0 [1]", *levels]))
    with pytest.raises(InputError, match="recursive aliases"):
        load("env: {args: &a {b: *a}}")


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[1].glob("released/*/*/config.yaml")), ids=lambda file: file.parent.name
)
def test_released_configs_keep_their_values(file):
    saved = OmegaConf.load(file)
    loaded = OmegaConf.create(to_yaml(load_saved(file)))
    for section in ("algorithm", "optimizer", "rollout", "eval", "sync", "lora", "cluster"):
        assert OmegaConf.merge(loaded[section], saved[section]) == loaded[section]


SCALARS = st.text("018_.:eEx+-no", min_size=1, max_size=6) | st.integers() | st.floats(allow_nan=False) | st.booleans()


@settings(max_examples=20, deadline=None)
@given(st.lists(SCALARS, min_size=10))
def test_free_values_survive_saving(tmp_path_factory, values):
    config = load_config(MINIMAL)
    config.rewards[0].args = {"values": values}
    file = tmp_path_factory.getbasetemp() / "free.yaml"
    file.write_text(to_yaml(config))
    assert repr(load_config(file).rewards[0].args["values"]) == repr(values)
