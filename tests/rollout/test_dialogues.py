import json

import pytest

from rlsys import InputError, RunError
from rlsys.model_files import locate_model
from rlsys.plan import make_plan
from rlsys.policies.tokenizer import Tokenizer
from rlsys.rollout.worker import RolloutWorker
from rlsys.tools import Toolbox
from tests import games, tiny

CALL = '{"name": "add", "arguments": {"a": 2, "b": 3}}'


def play(config):
    plan = make_plan(config)
    return RolloutWorker(plan.config).generate([plan.train[0].request(0, with_row=True)])[0]


def chatter(configure, env):
    sampling = "rollout={group_size: 32, temperature: 5}"
    return configure(games.ONE_TOKEN, sampling, f"env={{fn: '{games.__file__}:Chatter', {env}}}")


def test_turns(configure, tmp_path):
    games.turns_keep_their_ids_and_only_they_are_trained(configure, tmp_path)


def test_tokens_and_time_are_bounded(configure):
    assert {t.count() for t in play(chatter(configure, "max_tokens: 9")).trajectories} == {3}  # 1 + 2 + 1 + 2 + 1
    group = play(chatter(configure, "max_turns: 2, timeout: 2, args: {fault: hang}"))
    hung = [t.text == "e" for t in group.trajectories]
    assert 0 < sum(hung) == 32 * group.diagnostics["timed_out"] and all(t.truncated for t in group.trajectories)


@pytest.mark.parametrize(
    ("env", "kind", "cause"),
    [
        ("args: {fault: raise}", RunError, "the environment, on prompt 'row-0', raised ZeroDivisionError"),
        ("args: {fault: tuple}", RunError, "must return an rlsys.Reply"),
        ("args: {level: 2}", InputError, "env.fn: cannot call it: .*'level'"),
    ],
)
def test_a_faulty_environment_is_named(configure, env, kind, cause):
    with pytest.raises(kind, match=cause):
        play(chatter(configure, env))


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call> and <tool_call>{CALL}</tool_call>", ["5", "5"]),
        (CALL.replace("arguments", "parameters"), ["5"]),
        (f"[{json.dumps({'name': 'add', 'arguments': json.dumps({'a': 1, 'b': 1})})}]", ["2"]),
        (f"<tool_call>{CALL[:-1]}</tool_call>", ["Error: a call is JSON with a name and arguments"]),
        (CALL.replace("add", "exec"), ["Error: there is no tool exec"]),
        (CALL.replace('"b"', '"c"'), ["Error: TypeError: add() got an unexpected keyword argument 'c'"]),
        (f'<think>{CALL}</think> It is {{"sum": 5}}.', []),
    ],
)
def test_calls_are_answered(text, answers):
    assert [message["content"] for message in Toolbox({"add": games.add}).step(text).observation or ()] == answers


def test_tools_are_told_through_the_chat_template(configure, tmp_path):
    given = (f"env.tools=['{games.__file__}:add']", "data.as_chat=true")
    with pytest.raises(InputError, match="chat template does not tell it of tools"):
        make_plan(configure(*given))
    folder = tiny.write_model(tmp_path / "model")
    template = "{% for t in tools %}{{ t.function.name }}{% endfor %}" + tiny.TEMPLATE
    (folder / "chat_template.jinja").write_text(template.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.raises(InputError, match="leaves out a message with the role 'tool'"):
        make_plan(configure(*given, f"model.path={folder}"))
    (folder / "chat_template.jinja").write_text(template)
    group = play(configure(*given, f"model.path={folder}"))
    assert [tiny.TOKENS[token] for token in group.trajectories[0].segments[0].tokens[:4]] == [*"add", "<s>"]
    assert group.diagnostics["turns"] == 1


def test_the_tokens_between_turns_are_those_of_a_real_template():
    tokenizer = Tokenizer(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    asked, said, told = ({"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "3"), ("tool", "No.")))
    for turn in (tokenizer.closed([asked], three := tokenizer.encode("3", {}), {}), three):  # ended, or stopped
        joined = tokenizer.encode([asked], {}) + turn + tokenizer.between_turns(turn[-1], [told], {})
        assert joined == tokenizer.encode([asked, said, told], {})


@pytest.mark.parametrize("kind", ["", "async "])
def test_an_environment_keeps_its_thread_and_its_event_loop(configure, tmp_path, kind):
    place = "asyncio.get_running_loop()" if kind else "threading.current_thread()"
    (tmp_path / "mine.py").write_text(
        "import asyncio, threading, rlsys\nclass Game:\n  def __init__(self): self.places = set()\n"
        f"  {kind}def step(self, text): self.places.add({place}); return rlsys.Reply('a', len(self.places))"
    )
    group = play(configure(games.ONE_TOKEN, f"env={{fn: '{tmp_path}/mine.py:Game', max_turns: 3}}"))
    assert [t.environment_reward for t in group.trajectories] == [3] * 4
