import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rlsys import InputError, load_config
from rlsys.config.algorithm import PRESETS
from rlsys.config.loading import load_with_objects, to_yaml

MINIMAL = {"model": {"path": "org/name"}, "data": {"train": "train.jsonl"}, "rewards": [{"fn": "exact_match"}]}


def test_defaults():
    config = load_config(MINIMAL)
    assert (config.algorithm.name, config.algorithm.clip_low, config.algorithm.clip_high) == ("grpo", 0.2, 0.2)
    assert (config.algorithm.reference.divergence, config.algorithm.reference.beta) == ("jsd", 0.04)
    assert (config.optimizer.lr, config.optimizer.decay, config.optimizer.warmup_steps) == (1e-6, "constant", 0)
    assert (config.sync.interval, config.sync.offset, config.cluster.learner.zero_stage) == (1, 0, 2)
    assert config.model.path == "org/name" and config.rewards[0].name == "exact_match"


def choosing(preset):
    return [f"algorithm.name={preset}", *["algorithm.reference.model=teacher"] * (preset == "distill")]


def test_a_key_beside_a_preset_overrides_just_that_key():
    algorithm = load_config(MINIMAL, ["algorithm.weight=importance_sampling", "algorithm.name=rec"]).algorithm
    assert (algorithm.clip_mode, algorithm.weight, algorithm.reduction) == ("one-side", "importance_sampling", "token")
    assert (algorithm.epsilon_low_prime, algorithm.epsilon_high_prime, algorithm.clip_low) == (0.6, 2.0, None)
    assert load_config(MINIMAL, ["algorithm.reference.divergence=k3"]).algorithm.reference.beta == 0.04
    assert load_config(MINIMAL, ["algorithm={name: rec, surrogate: clipped}"]).algorithm.clip_mode is None
    with_reference = [n for n in PRESETS if load_config(MINIMAL, choosing(n)).algorithm.reference.beta]
    assert with_reference == ["grpo", "ppo", "distill"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("name: grpo", {"importance_cap": "auto", "value_lr": None}),
        ("importance_cap: null", {"importance_cap": None}),
        ("name: gspo", {"clip_low": 3e-4, "clip_high": 4e-4}),
        ("ratio: trajectory, clip_high: 0.1", {"clip_low": 3e-4, "clip_high": 0.1}),
        ("name: gspo, ratio: factor", {"clip_low": 0.2, "clip_high": 0.2}),
        ("name: ppo", {"gae_lambda": 1.0, "value_lr": "auto"}),
        ("advantage: gae", {"gae_lambda": 1.0, "value_lr": "auto"}),
    ],
)
def test_defaults_follow_the_part_that_is_chosen_under_any_preset(given, expected):
    algorithm = load_config(MINIMAL, [f"algorithm={{{given}}}"]).algorithm
    assert {key: getattr(algorithm, key) for key in expected} == expected


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "project/base").mkdir(parents=True)
    file = tmp_path / "project/job.yaml"
    file.write_text(
        "run: {dir: out}\nmodel: {path: base}\ndata: {train: a.jsonl, eval: b.jsonl}\n"
        "rewards: [{fn: 'r.py:one'}, {fn: 'r.py:two'}, {fn: 'package.module:three'}]\n"
    )
    monkeypatch.chdir(tmp_path)
    config = load_config("project/job.yaml", ["data.eval=b.jsonl", "rewards[1].fn=s.py:two", "rewards.0.weight=2"])
    found = [config.run.dir, config.model.path, config.data.train, config.data.eval, *(r.fn for r in config.rewards)]
    expected = ["out", "project/base", "project/a.jsonl", "b.jsonl", "project/r.py:one", "s.py:two"]
    assert found == [*(str(tmp_path / path) for path in expected), "package.module:three"]
    config = load_config(file, ["rewards=[{fn: 'r.py:one'}]", "data={eval: c.jsonl}"])
    assert config.rewards[0].fn == str(tmp_path / "r.py:one")
    assert (Path(config.data.train).parent.name, Path(config.data.eval).parent) == ("project", tmp_path)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_saved_config_loads_back_the_same(tmp_path, preset):
    config = load_config(MINIMAL, [*choosing(preset), "cluster.rollout.cpus=1", "cluster.learner.gpus=0.5"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_a_resolved_or_changed_config_is_checked_again(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(config := load_config(MINIMAL)))
    with pytest.raises(InputError, match="spells out every key of grpo"):
        load_config(tmp_path / "config.yaml", ["algorithm.name=rloo"])
    config.model.precision = "fp16"
    with pytest.raises(InputError, match=r"^model\.precision"):
        load_with_objects(config, {})
    config.algorithm.name = "rloo"
    with pytest.raises(InputError, match="spells out every key of grpo"):
        load_with_objects(config, {})


@settings(max_examples=40)
@given(st.lists(st.text("${}\\\n :#'\"1e-no?é", min_size=1, max_size=8).filter(lambda text: text != "???"), max_size=3))
def test_users_text_survives_saving(tmp_path_factory, stop):
    config, file = load_config(MINIMAL), tmp_path_factory.getbasetemp() / "saved.yaml"
    config.rollout.stop = stop
    file.write_text(to_yaml(config))
    assert load_config(file).rollout.stop == stop


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    text = yaml.safe_dump(MINIMAL) + "optimizer:\n  lr: 1e-5\nrollout:\n  min_new_tokens: ${rollout.max_new_tokens}\n"
    (tmp_path / "job.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    config = load_config(tmp_path / "job.yaml", ["rollout.max_new_tokens=9"])
    assert (config.optimizer.lr, config.rollout.min_new_tokens) == (1e-5, 9)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.grup_size=4", "rollout.grup_size: unknown key. Did you mean: 'group_size'"),
        ("rolout.group_size=4", "rolout: unknown key"),
        ("rewards.0.wieght=1", "rewards[0].wieght: unknown key"),
        ("rewards.0.weight=much", "rewards[0].weight: "),
        ("rewards.3.weight=1", "rewards.3.weight: "),
        ("rewards=[{weight: 1}]", "rewards[0].fn: is required"),
        ("rewards=[exact_match]", "rewards[0]: must be a mapping"),
        ("rewards=exact_match", "rewards: must be a list"),
        ("rewards=[]", "rewards: name at least one"),
        ("rewards=[{fn: exact_match}, {fn: exact_match}]", "rewards[1].name: 'exact_match' is taken"),
        ("rollout=3", "rollout: must be a mapping"),
        ("algorithm=rec", "algorithm: must be a mapping"),
        ("run.steps=many", "run.steps: "),
        ("run.steps=0", "run.steps: must be at least 1, not 0"),
        ("run.steps", "'run.steps' is not an override"),
        ("run.steps=[1", "run.steps: "),
        ("run.steps=${nothing}", "run.steps: "),
        ("optimizer.lr=.nan", "optimizer.lr: must be a finite number"),
        ("model.precision=fp16", "model.precision: "),
        ("rollout.temperature=0", "rollout.temperature: must be above 0"),
        ("cluster.learner.gpus=2", "cluster.learner.gpus: must be at most 1, not 2; for more, raise"),
        ("rollout.top_p=1.5", "rollout.top_p: must be at most 1"),
        ("rollout.min_new_tokens=999", "rollout.min_new_tokens: "),
        ("rollout.stop=END", "rollout.stop: must be a list"),
        ("rollout.stop=['']", "rollout.stop: "),
        ("rollout.stop=[null]", "rollout.stop: "),
        ("rollout.group_size=1", "rollout.group_size: the advantage group_normalized needs groups of 2"),
        ("rollout={engine: vllm, proposer: beam}", "rollout.engine: vLLM only samples"),
        ("rollout={engine: torch, tensor_parallel: 2}", "rollout.tensor_parallel: needs vLLM"),
        ("rollout.vllm.logprobs_mode=raw_logits", "rollout.vllm.logprobs_mode: rlsys sets this itself"),
        ("lora.alpha=8", "lora.alpha: does nothing while lora.rank is 0"),
        ("cluster.learner.offload=all", "cluster.learner.offload: all needs a zero_stage of at least 3"),
        ("cluster={colocate: true, rollout: {gpus: 1}}", "cluster.rollout.gpus: must be auto"),
        ("cluster.reward.resources.GPU=1", "cluster.reward.resources.GPU: is no custom resource"),
        ("cluster.reward.resources.big=1.5", "cluster.reward.resources.big: must be a fraction or a whole number"),
        ("cluster.learner.zero_stage=4", "cluster.learner.zero_stage: must be at most 3"),
        ("cluster.rollout.cpus=lots", "cluster.rollout.cpus: "),
        ("cluster.learner={workers: 2, gpus: 0.5}", "cluster.learner.gpus: two ranks cannot share"),
        ("algorithm.name=dpo", "algorithm.name: no preset 'dpo'"),
        ("algorithm.advantage=best", "algorithm.advantage: 'best' is not one of"),
        ("algorithm.clip_low=1", "algorithm.clip_low: must be below 1"),
        ("algorithm.dual_clip=1", "algorithm.dual_clip: must be above 1"),
        ("algorithm.reference.beta=-1", "algorithm.reference.beta: must be at least 0"),
        ("algorithm.clip_mode=ring", "algorithm.clip_mode: belongs to the surrogate rec, but the surrogate is clipped"),
        ("algorithm={name: rec, clip_high: 0.3}", "algorithm.clip_high: belongs to the surrogate clipped"),
        ("algorithm={name: rec, clip_mode: both}", "algorithm.clip_mode: "),
        ("algorithm={name: rec, epsilon_low: 0}", "algorithm.epsilon_low: must be above 0"),
        ("algorithm.importance_cap=0.5", "algorithm.importance_cap: must be at least 1"),
        ("algorithm.importance_cap=true", "algorithm.importance_cap: "),
        ("algorithm.value_lr=0.1", "algorithm.value_lr: belongs to the advantage gae"),
        ("algorithm.gamma=0.9", "algorithm.gamma: belongs to the advantage gae"),
        ("algorithm.surrogate_args={a: 1}", "algorithm.surrogate_args: only your own function"),
        ("algorithm.mini_batches=99", "algorithm.mini_batches: 99 is more than"),
        ("sync={offline: true, interval: 5}", "sync.interval: "),
    ],
)
def test_bad_settings_are_refused_by_name(override, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}"):
        load_config(MINIMAL, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a config is a YAML mapping"),
        ("- a\n", "a config is a YAML mapping"),
        ("run:\n\tsteps: 3\n", "line 2: not valid YAML"),
        ("run:\n  dir:\xa0a\n  steps: 3\n", "no-break spaces"),
        ("run: {steps: 1}\nrun: {steps: 2}\n", "line 2: not valid YAML: found duplicate key run"),
        ("run: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("data: {train: a}\nrewards: [{fn: exact_match}]\n", "model.path: is required"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(tmp_path / "job.yaml")


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
    st.sampled_from(["{}e-6", "{}.0E-06", "0.00000{}", "'{}e-6'"]),
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path_factory, encoding, ending, digit, form):
    lines = ["model: {path: m}", "data:", "  train: é.csv  ", "", "rewards: [{fn: length}]", "optimizer:"]
    file = tmp_path_factory.mktemp("saved") / "job.yaml"
    file.write_bytes(ending.join([*lines, f"  lr: {form.format(digit)}"]).encode(encoding))
    config = load_config(file)
    assert (config.optimizer.lr, config.data.train) == (float(f"{digit}e-6"), str(file.with_name("é.csv")))


@given(st.lists(st.sampled_from([*"\n\t :-[]{},&*!'${1", "run", "steps", "rewards", "fn", "algorithm", "name"])))
def test_any_text_is_a_config_or_an_input_error(tmp_path_factory, pieces):
    (file := tmp_path_factory.mktemp("any") / "job.yaml").write_text("model: {path: m}\n" + "".join(pieces))
    with pytest.raises(InputError):
        load_config(file)


def test_an_amount_with_a_unit_is_refused_in_plain_words(configure):
    with pytest.raises(InputError, match=r"rollout\.cache_gb: Value '20GB' is not a plain number or auto$"):
        configure("rollout.cache_gb=20GB")


def test_an_override_adds_to_a_mapping_and_an_empty_one_empties_it(configure):
    assert configure("run.wandb={project: a}", "run.wandb={name: b}").run.wandb == {"project": "a", "name": "b"}
    assert configure("run.wandb={project: a}", "run.wandb={}").run.wandb == {}
