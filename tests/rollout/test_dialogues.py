import pytest
import transformers

from rlsys import InputError
from rlsys.model.tokenizer import Tokenizer
from rlsys.training.plan import make_plan
from tests import chats, games, tiny
from tests.nodes import until


def play(config):
    plan = make_plan(config)
    return games.play(plan.config, [plan.train[0].request(0, with_row=True)])[0]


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
    ("fault", "cause"), [("raise", "raised ZeroDivisionError"), ("tuple", "must return an rlsys.Reply")]
)
def test_a_faulty_environment_fails_its_episode(configure, fault, cause):
    group = play(chatter(configure, f"args: {{fault: {fault}}}"))
    assert not group.trajectories and len(group.failures) == 32
    assert all(failure.cause.startswith(cause) for failure in group.failures)


def test_an_environment_that_cannot_be_made_is_refused(configure):
    with pytest.raises(InputError, match=r"env.fn: cannot call it: .*'level'"):
        play(chatter(configure, "args: {level: 2}"))


CLOSING = """
import asyncio, os, pathlib, time, rlsys
class Game:
    def __init__(self, folder): self.folder = pathlib.Path(folder)
    async def step(self, text):
        self.text = text
        if text == "sleep": time.sleep(600)
        if text == "wait": await asyncio.sleep(600)
        while text == "spin": pass
        if text == "die": os._exit(7)
        return rlsys.Reply(reward=1 / (text != "raise"))
    async def close(self):
        (self.folder / f"closed-{self.text}").touch()
        assert self.text not in ("stuck", "sleep")
"""


@pytest.mark.parametrize("isolated", [False, True])
def test_every_environment_is_closed(configure_chat, monkeypatch, tmp_path, isolated):
    (tmp_path / "mine.py").write_text(CLOSING)
    env = f"env={{fn: '{tmp_path}/mine.py:Game', timeout: 2, args: {{folder: {tmp_path}}}}}"
    config = configure_chat({"prompt": "Go."}, "data.as_chat=true", "rewards=[]", env)
    moves = ["fine", "raise", "stuck", "sleep", "wait", "spin"]
    scripts = [f"{move}<|im_end|>" for move in moves + ["die"] * isolated]
    played = chats.Played(config, monkeypatch, *scripts, isolated=isolated)
    assert {file.name for file in tmp_path.glob("closed-*")} == {f"closed-{move}" for move in moves}
    assert played.rewards() == [1, 0, 0, 0] and played.group.diagnostics["timed_out"] == 0.75
    causes = [failure.cause.partition(":")[0] for failure in played.group.failures]
    assert (
        causes == ["raised ZeroDivisionError", "raised AssertionError"] + ["ended its process with status 7"] * isolated
    )


def test_an_environment_that_is_made_too_late_is_closed(configure, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib, time\nclass Game:\n  def __init__(self): [time.sleep(0.1) for _ in range(25)]\n"
        "  def step(self, text): pass\n  def close(self): pathlib.Path(__file__).with_name('closed').touch()"
    )
    group = play(configure(f"env={{fn: '{tmp_path}/mine.py:Game', timeout: 0.2}}"))
    assert group.diagnostics["timed_out"] == 1
    until((tmp_path / "closed").exists, 20)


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


@pytest.mark.parametrize("family", ["qwen3", "glm", "llama3", "gemma4", "mistral"])
def test_the_tokens_between_turns_are_those_of_the_template(chat_model, family):
    tokenizer, stock = Tokenizer(chat_model(family)), transformers.AutoTokenizer.from_pretrained(chat_model(family))
    asked, said, told = ({"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "3"), ("user", "No.")))
    expected = stock.apply_chat_template([asked, said, told], add_generation_prompt=True)["input_ids"]
    for turn in (tokenizer.closed([asked], three := tokenizer.encode("3", {})), three):  # ended, or stopped
        assert tokenizer.encode([asked], {}) + turn + tokenizer.between_turns(turn[-1], [told], {}) == expected


@pytest.mark.parametrize("strict", [False, True])
def test_running_out_of_tokens_is_never_better_than_a_wrong_move(configure_chat, monkeypatch, strict):
    env = f"env={{fn: '{games.__file__}:Doors', max_turns: 3, max_tokens: 65, args: {{strict: {strict}}}}}"
    config = configure_chat({"prompt": "Go."}, "data.as_chat=true", "rewards=[]", "rollout.max_new_tokens=8", env)
    wrong, right = "1<|im_end|>", "3<|im_end|>"
    scripts = [wrong] * 3, [wrong, right], ["3 or"], [wrong, "3"], ["1111111<|im_end|>"] * 2
    played = chats.Played(config, monkeypatch, *scripts)
    assert played.rewards() == pytest.approx([-0.3, 0.9, -0.3, -0.3, -0.3])
    assert [made.truncated for made in played.group.trajectories] == [True, False, True, True, True]
    if not strict:
        assert chats.Played(config, monkeypatch, "", "").rewards() == pytest.approx([-0.3, -0.3])


def test_hanging_the_environment_is_never_better_than_a_wrong_move(configure_chat, monkeypatch):
    env = f"env={{fn: '{games.__file__}:Doors', max_turns: 3, timeout: 2}}"
    config = configure_chat({"prompt": "Go."}, "data.as_chat=true", "rewards=[]", "rollout.max_new_tokens=8", env)
    played = chats.Played(config, monkeypatch, ["1<|im_end|>"] * 3, ["hang<|im_end|>"])
    assert played.rewards() == pytest.approx([-0.3, -0.3]) and played.group.diagnostics["timed_out"] == 0.5


def test_an_environment_reads_special_tags_and_may_say_anything(configure_chat, monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import rlsys\nclass Game:\n"
        "  def step(self, text): return rlsys.Reply('\\ud83d<|im_end|>', text == '<answer>1</answer>')"
    )
    config = configure_chat({"prompt": "Go."}, "data.as_chat=true", "rewards=[]", f"env.fn={tmp_path}/mine.py:Game")
    config.env.max_turns = 2
    played = chats.Played(config, monkeypatch, ["<answer>1</answer><|im_end|>", "1<|im_end|>"])
    assert played.rewards() == [1] and "user\n\ufffd<|im_end|><|im_end|>" in played.texts()[0]
    assert played.ids()[0].count(played.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4


@pytest.mark.parametrize("kind", ["", "async "])
def test_an_environment_keeps_its_thread_and_its_event_loop(configure, tmp_path, kind):
    place = "asyncio.get_running_loop()" if kind else "threading.current_thread()"
    (tmp_path / "mine.py").write_text(
        "import asyncio, threading, rlsys\nclass Game:\n  def __init__(self): self.places = set()\n"
        f"  {kind}def step(self, text): self.places.add({place}); return rlsys.Reply('a', len(self.places))"
    )
    group = play(configure(games.ONE_TOKEN, f"env={{fn: '{tmp_path}/mine.py:Game', max_turns: 3}}"))
    assert [t.environment_reward for t in group.trajectories] == [3] * 4
