"""No secret in what a run saves or shows, wherever and however it was written."""

import json
import re
from dataclasses import replace

import pytest

import rlsys
from rlsys import InputError
from rlsys.cli import main
from rlsys.config.loading import load_saved, load_with_objects, to_yaml
from rlsys.config.secrets import find_secrets, hiding_secrets, public_config, texts_to_hide
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import differences
from rlsys.runs.logs import SAMPLES, Logs
from rlsys.training.plan import make_plan
from tests import chats
from tests.runs.test_folder import contents, opened, save

URL = "http://127.0.0.1:9/score"
ENVIRONMENT = {"OPENAI_API_KEY_2": "s3-first\r", "DB_PASS": "s3x", "JUDGE_URL": f"{URL}/s3-path", "PIN": "737373"}


@pytest.fixture
def anything(tmp_path, monkeypatch):
    """A reward that takes any arguments."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "mine.py").write_text("def f(completions, **args): return [0] * len(completions)")
    return f"{tmp_path}/mine.py:f"


@pytest.mark.parametrize(
    "reward",
    [
        {"args": {"a": "${oc.env:OPENAI_API_KEY_2}", "b": ["x ${oc.env:DB_PASS}"], "c": "${.a}"}},
        {"args": {"n": "${oc.decode:${oc.env:PIN}}"}},
        {"fn": "${oc.env:JUDGE_URL}"},
        {"fn": f"{URL}?model=a&api_key=s3-query&token=s3-other"},
        {"fn": "http://s3-token@127.0.0.1:9"},
        {"fn": "http://s3-token:x-oauth-basic@127.0.0.1:9"},
        {"fn": URL, "args": {"headers": {"X-Anything": "s3", "Authorization": "Bearer s3-bearer"}}},
        {"args": {"openai_key": "s3", "github_token": "s3-hub", "clientSecret": "s3", "db": "pg://me:s3@host/a"}},
        {"args": {"password": 737373, "db": "host=a user=b password=s3-pg", "odbc": "Server=a;Pwd=s3-odbc;"}},
    ],
    ids=lambda reward: json.dumps(reward)[:40],
)
def test_a_run_folder_holds_references_and_loads_back_the_same(configure, anything, monkeypatch, reward):
    config = load_with_objects(configure(f"rewards={json.dumps([{'fn': anything} | reward])}"), {})
    with opened(config):
        save(folder := RunFolder(config.run.dir), 1)
    saved = b"".join(text for path, text in contents(folder).items() if path.name != "run.json").decode()
    record = json.loads((folder.path / "run.json").read_text())["identity"]
    assert not re.search(
        "s3|737373", saved + json.dumps([record, public_config(config)]).replace(str(folder.path.parent), "")
    )
    assert load_saved(folder.config_file).model == make_plan(config).config.model
    if any(name.startswith("RLSYS") for name in find_secrets(config)):
        with pytest.raises(InputError, match=r"RLSYS_SECRET_.* is not set.*original job file"):
            rlsys.load_config(folder.config_file)
    for name, value in find_secrets(config).items():
        monkeypatch.setenv(name, value)
    again = rlsys.load_config(folder.config_file)
    assert again.rewards == config.rewards
    told = []
    with opened(again, lambda *event: told.append(event)) as checkpoint:
        assert checkpoint.step == 1 and not told


def test_what_is_no_secret_stays(configure, anything):
    args = {
        "answer_key": "final_answer",
        "eos_token": "<|endoftext|>",
        "key": "answer",
        "max_tokens": 10,
        "text": "\\${x}",
    }
    config = configure(f"rewards={json.dumps([{'fn': anything, 'args': args}])}")
    assert not find_secrets(config) and all(str(value) in to_yaml(config) for value in args.values())


def test_a_word_or_a_path_from_the_environment_is_not_filtered_out_of_texts(configure, anything, monkeypatch, tmp_path):
    for name, value in {"TASK": "geometry", "ROOT": str(tmp_path), "OTHER": "x7f3k2m9"}.items():
        monkeypatch.setenv(name, value)
    args = ["${oc.env:TASK}", "${oc.env:ROOT}", "${oc.env:OTHER}"]
    config = configure(f"rewards={json.dumps([{'fn': anything, 'args': {'all': args}}])}")
    assert texts_to_hide(config) & set(config.rewards[0].args["all"]) == {"x7f3k2m9"}
    assert public_config(config)["rewards"][0]["args"]["all"] == args


def test_a_changed_value_is_an_event_that_shows_neither(configure, anything, monkeypatch):
    def config(path):
        args = {"a": "${oc.env:OPENAI_API_KEY_2}", "b": "${oc.env:DB_PASS}"}
        return configure(f"rewards={json.dumps([{'fn': anything, 'args': args}, {'fn': URL + path}])}")

    with opened(config("")):
        save(RunFolder(config("").run.dir), 1)
    monkeypatch.setenv("OPENAI_API_KEY_2", "s3-second")
    told = []
    with opened(config("/2"), lambda *event: told.append(event)):
        assert told == [
            ("changed", "the server of rewards[1] has changed"),
            ("changed", "the value of rewards[0].args.a has changed"),
        ]


def test_a_secret_that_an_earlier_release_stored_is_neither_compared_nor_shown(configure, anything):
    args = {"a": "${oc.env:DB_PASS}", "n": 1}
    identity = make_plan(configure(f"rewards={json.dumps([{'fn': anything, 'args': args}])}")).identity
    assert not differences(identity | {"rewards[0].args": {"a": "s3-old", "n": 1}}, identity)
    (change,) = differences(identity | {"rewards[0].args": {"a": "s3-old", "n": 2}}, identity)
    assert '"n": 2' in change and "s3" not in change


@pytest.mark.parametrize(
    "override",
    [
        "rewards.7.args.api_key=s3-typed-secret",
        "rewards.0.args.api_key:s3-typed-secret",
        "rewards=['http://s3-typed-secret@judge']",
        "rewards.0.args=s3-typed-secret",
        "rewards.0.weight=${oc.env:OPENAI_API_KEY_2}",
        "rewards=[{fn: 'MINE:g', args: {key: '${oc.env:OPENAI_API_KEY_2}'}}]",
    ],
)
def test_no_error_shows_one(configure, anything, tmp_path, capfd, override):
    (tmp_path / "job.yaml").write_text(to_yaml(configure()))
    (tmp_path / "loud.py").write_text(
        "def g(key): print(key); raise ValueError(f'{key!r} {key.strip()}' + 'a' * 272 + key)"
    )
    assert main(["check", str(tmp_path / "job.yaml"), override.replace("MINE", f"{tmp_path}/loud.py")]) == 2
    printed = "".join(capfd.readouterr())
    assert "error: " in printed and "s3" not in printed.replace(str(tmp_path), "")


def test_neither_a_log_nor_the_model_gets_one(configure_chat, anything, monkeypatch, tmp_path):
    (tmp_path / "tool.py").write_text(
        'import os\ndef look() -> str:\n    """Looks."""\n    raise KeyError(os.environ["OPENAI_API_KEY_2"])'
    )
    config = configure_chat(
        {"prompt": "Go.", "answer": 1}, "data.as_chat=true", f"env.tools=['{tmp_path}/tool.py:look']"
    )
    with hiding_secrets(texts_to_hide(config)):
        played = chats.Played(config, monkeypatch, ['{"name": "look", "arguments": {}}<eos>', "<eos>"])
        Logs(tmp_path).append(SAMPLES, [{"judge/said": "with s3-first"}])
    assert "Error: KeyError: '<secret>" in played.texts()[0] and "s3" not in played.texts()[0]
    assert Logs(tmp_path).read(SAMPLES) == [{"judge/said": "with <secret>"}]


def test_a_program_that_changes_a_value_saves_the_new_one(configure, anything):
    config = configure(f"rewards=[{{fn: '{anything}', args: {{a: '${{oc.env:DB_PASS}}'}}}}]")
    assert "${oc.env:DB_PASS}" in to_yaml(replace(config, run=replace(config.run, seed=1)))
    config.rewards[0].args["a"] = "plain"
    assert "a: plain" in to_yaml(config)
    with pytest.raises(InputError, match="NOT_SET"):
        configure("rewards.0.args.a=${oc.env:NOT_SET}")
