"""Agents at the endpoint, with real clients and the real engine."""

import asyncio
import base64
import io
import itertools
import json
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest
import transformers
from PIL import Image

import rlsys
from rlsys.rollout.agents.endpoint import server
from rlsys.rollout.worker import RolloutWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Segment, Trajectory
from tests import chats, games, plain, tiny
from tests.local import LocalJob, random_rewards
from tests.nodes import running_children
from tests.programs import ASKED, SEEN, TOOLS

END = "<|im_end|>"
CALL = f'<think>Hm.</think>Adding.<tool_call>{{"name":"add",  "arguments":{{"a":2,"b":3}}}}</tool_call>{END}'


def agent(name, **settings):
    return "env=" + json.dumps({"agent": f"tests.programs:{name}", **settings})


@pytest.fixture
def act(configure_chat, monkeypatch):
    """Plays one episode of a function that takes a client, in which the policy says these `turns`."""

    def play(function, *turns, overrides=(), **settings):
        monkeypatch.setitem(SEEN, "agent", function)
        config = configure_chat({"prompt": "Go."}, "rewards=[]", agent("delegated", **settings), *overrides)
        played = chats.Played(config, monkeypatch, list(turns))
        assert not played.group.failures, played.group.failures[0].traceback
        return played

    return play


def ask(client, messages=ASKED, **options):
    return client.chat.completions.create(**{"model": "policy", "messages": messages} | options)


class Watched(RolloutWorker):
    """Keeps each call as the engine saw it, by episode."""

    def __init__(self, config):
        super().__init__(config)
        self.calls = {}

    async def turn(self, request, params, turn):
        group = await super().turn(request, params, turn)
        self.calls.setdefault(turn.episode[1], []).append((request.tokens, group.trajectories[0]))
        return group


@pytest.mark.parametrize("reduction", ["trajectory", "token"])
def test_a_branched_episode_trains_as_its_calls_do_one_by_one(configure, tmp_path, reduction):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "ef"}, {"prompt": "g"}])
    sampling = "rollout={temperature: 12, group_size: 6, max_new_tokens: 8}"
    algorithm = f"algorithm={{reduction: {reduction}, reference: {{beta: 0.1}}}}"
    plan = make_plan(configure(f"data.train={rows}", "rewards=[]", sampling, algorithm, agent("branching")))
    job, oracle, engine = LocalJob(plan.config), plain.Trainer(plan.config), Watched(plan.config)
    groups = games.play(plan.config, [p.request(n, with_row=True) for n, p in enumerate(plan.train)], engine)

    one_by_one, spelled = [], set()
    for slot, group in enumerate(groups):
        episodes = []
        for member, made in enumerate(group.trajectories):
            calls = engine.calls[slot, member]
            inputs, replies = [tokens.tolist() for tokens, _ in calls], [turn.ids() for _, turn in calls]
            for later, earlier in ((1, 0), (3, 0), (4, 1)):
                assert (
                    inputs[later][: len(inputs[earlier]) + len(replies[earlier])] == inputs[earlier] + replies[earlier]
                )
            assert [segment["after"] for segment in made.conversation] == [None, None, [1, 1], None]
            assert len(made.segments) == 4 and made.count() == sum(map(len, replies))
            spelled |= {(tiny.TOKENS[a], tiny.TOKENS[b]) for a, b in itertools.pairwise(replies[0])}
            recorded = [turn.segments[0].steps["text"].logprobs[:, 0] for _, turn in calls]
            segments = map(Segment.continuing, map(np.array, inputs), ["text"] * 6, map(np.array, replies), recorded)
            episodes.append(Trajectory(tuple(segments)))
        one_by_one.append(replace(group, trajectories=tuple(episodes)))
    assert spelled & {("a", "b"), ("c", "d")}  # which the tokenizer would have merged

    metrics, _ = job.train(groups, rewards := random_rewards(groups, 0))
    expected = oracle.train(one_by_one, rewards)
    np.testing.assert_allclose([metrics["loss/total"], metrics["grad_norm"]], expected, rtol=1e-3, atol=1e-5)
    plain.assert_same_state(job.state(), oracle.state())
    assert metrics["policy/logprob_gap"] < 1e-5


@pytest.mark.parametrize("streamed", [False, True])
def test_the_official_client_calls_a_tool(act, chat_model, streamed):
    def function(client):
        def complete(messages):
            if not streamed:
                return ask(client, messages, tools=TOOLS, tool_choice="none" if messages[1:] else "auto")
            usage = {"include_usage": True}
            with client.chat.completions.stream(
                model="policy", messages=messages, tools=TOOLS, stream_options=usage
            ) as events:
                return events.get_final_completion()

        first = SEEN["first"] = complete(ASKED)
        (call,) = first.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
        last = complete([*ASKED, first.choices[0].message, result]).choices[0]
        assert [model.id for model in client.models.list()] == ["policy"]
        return (last.message.content, last.finish_reason) == ("5", "stop")

    played = act(function, CALL, f"5{END}")
    stock = transformers.AutoTokenizer.from_pretrained(chat_model())
    prompt = stock.apply_chat_template(ASKED, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    choice, usage = SEEN["first"].choices[0], SEEN["first"].usage
    assert (choice.message.content, choice.message.reasoning_content) == ("Adding.", "Hm.")
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": 2, "b": 3}
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(stock.encode(prompt)), len(stock.encode(CALL)))
    # The call keeps its own odd spacing, which the template would have changed.
    assert played.texts()[0].startswith(prompt + CALL) and played.group.diagnostics["segments"] == 1
    assert [message["role"] for message in played.group.trajectories[0].turns] == ["assistant", "tool", "assistant"]
    assert played.rewards() == [1] and not played.group.notes


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_an_agent_of_the_sdk(configure_chat, monkeypatch, api, streamed):
    env = agent("with_the_sdk", args={"api": api, "streamed": streamed})
    config = configure_chat({"prompt": "2 + 3?"}, "rewards=[]", env)
    played = chats.Played(config, monkeypatch, [CALL, f"5{END}"], [f"6{END}"])
    assert not played.group.failures, played.group.failures[0].traceback
    assert played.rewards() == [1, 0] and played.group.diagnostics["segments"] == 1
    assert CALL in played.texts()[0] and played.group.trajectories[0].turns[1]["content"] == "5"


def test_an_agent_that_is_a_child_process_and_has_a_proxy(configure_chat, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        code = "import openai; print(openai.OpenAI(timeout=20).responses.create(model='policy', input='?').output_text)"
        config = configure_chat({"prompt": "Go."}, "rewards=[]", agent("in_a_child", args={"code": code}))
        assert chats.Played(config, monkeypatch, f"0.25{END}").rewards() == [0.25]


def test_stop_strings_and_limits_are_the_calls_own(act):
    def function(client):
        stopped, cut = (ask(client, **limit).choices[0] for limit in ({"stop": "ND"}, {"max_completion_tokens": 2}))
        assert (stopped.message.content, stopped.finish_reason) == ("aE", "stop")
        assert (cut.message.content, cut.finish_reason) == ("aE", "length")

    (made,) = act(function, "aEND b", "aEND b").group.trajectories
    assert [len(segment.steps["text"]) for segment in made.segments] == [4, 2] and not made.truncated


def test_what_would_bias_training_is_overridden_and_named(act):
    def function(client):
        ask(client, temperature=0, top_p=1, frequency_penalty=0, presence_penalty=1, model="gpt", user="me")
        ask(client, tools=TOOLS, tool_choice="required", temperature=0.5)

    notes = act(function, END, END).group.notes
    assert [note.split("`")[1] for note in notes] == ["model", "presence_penalty", "temperature", "tool_choice"]


def test_refusals_have_the_shapes_of_the_api(act, monkeypatch):
    monkeypatch.setattr(server, "MOST_BODY_BYTES", 100_000)

    def saying(content, role="user"):
        return {"messages": [{"role": role, "content": content}]}

    def image(url):
        return saying([{"type": "image_url", "image_url": {"url": url}}])

    refusals = [
        ({"n": 2}, 400, "unsupported_parameter"),
        ({"logprobs": True}, 400, "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
        ({"extra_body": {"best_of": 2}}, 400, "unsupported_parameter"),
        ({"tools": [{"type": "web_search"}]}, 400, "unsupported_parameter"),
        (image("http://127.0.0.1/a.png"), 400, "unsupported_parameter"),
        (image("data:image/png;base64,AAAA"), 400, "unsupported_parameter"),
        ({"max_tokens": 0}, 400, "integer_below_min_value"),
        ({"max_tokens": "9"}, 400, "invalid_type"),
        ({"stop": [""]}, 400, "invalid_value"),
        ({"messages": []}, 400, "empty_array"),
        (saying("a", "User"), 400, "invalid_value"),
        (saying("a", "tool"), 400, "invalid_value"),
        (saying(7), 400, "invalid_type"),
        (saying("a" * 9000), 400, "context_length_exceeded"),
        (saying("a" * 90_000) | {"stream": True}, 400, "context_length_exceeded"),
        (saying("a" * 200_000), 413, "request_too_large"),
        ({"extra_headers": {"Authorization": "Bearer guess"}}, 401, "invalid_api_key"),
    ]

    def function(client):
        for options, status, code in refusals:
            with pytest.raises(openai.APIStatusError) as refused:
                ask(client, **options)
            assert (refused.value.status_code, refused.value.code) == (status, code), options
            assert refused.value.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="Unknown request URL"):
            client.embeddings.create(model="policy", input="a")
        with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
            client.responses.create(model="policy", input="a", previous_response_id="resp_1")
        ask(client)

    (made,) = act(function, END).group.trajectories
    assert made.count() == 1 and not made.truncated


def test_an_episode_fails_alone(configure_chat, monkeypatch):
    before = running_children()
    config = configure_chat({"prompt": "Go."}, "rewards=[]", agent("misbehaving", timeout=4, max_turns=3))
    failing = {
        "raise": "raised KeyError: '<secret>'",
        "exit": "raised SystemExit: 3",
        "text": "must return a finite number or None, not 'good'",
        "wait": "did not return within 4 s",
        "spin": "did not return within 4 s",
        **dict.fromkeys(("child", "async child", "reads"), "did not return within 4 s"),
    }
    played = chats.Played(
        config, monkeypatch, *([move + END] * 3 for move in ("fine", "none", "calls", "retries", *failing))
    )
    # Running into a limit is the policy's doing, so it is trained, and earns no more than any other.
    assert played.rewards() == [-2, None, -2, -2] and [t.truncated for t in played.group.trajectories] == [0, 0, 1, 1]
    for failure, (move, cause) in zip(played.group.failures, failing.items(), strict=True):
        assert failure.cause.startswith(cause) and failure.conversation[0]["messages"][1]["content"] == move
        assert "in misbehaving" in failure.traceback or move == "text"
    assert "sk-rlsys" not in repr(played.group) and SEEN.pop("cleaned up")
    assert running_children().keys() <= before.keys()
    assert SEEN.pop("never waited for").returncode == -signal.SIGKILL  # so it is no zombie
    assert not any(frame.f_code.co_name == "misbehaving" for frame in sys._current_frames().values())


def test_an_agent_that_never_calls_the_model_fails(configure_chat, monkeypatch):
    monkeypatch.setitem(SEEN, "agent", lambda client: 1.0)
    played = chats.Played(configure_chat({"prompt": "Go."}, "rewards=[]", agent("delegated")), monkeypatch, END)
    assert [failure.kind for failure in played.group.failures] == ["no call"] and not played.group.trajectories


def test_two_calls_at_once_are_two_segments(act):
    def function(client):
        with ThreadPoolExecutor(2) as threads:
            replies = threads.map(lambda _: ask(client).choices[0].message.content, range(2))
            return sorted(replies) == ["a", "b"]

    played = act(function, "a" + END, "b" + END)
    assert played.rewards() == [1] and played.group.diagnostics["segments"] == 2


@pytest.fixture
def slow_first_turn(monkeypatch):
    turn = RolloutWorker.turn

    async def slow(worker, request, params, place):
        group = await turn(worker, request, params, place)
        await asyncio.sleep(5 * (place.number == 0))
        return group

    monkeypatch.setattr(RolloutWorker, "turn", slow)


def timing_out(client):
    return ask(client, timeout=3).choices[0].message.content == "kept"


def hanging_up(client):
    with ask(client, stream=True) as chunks:
        assert next(chunks).choices[0].delta.role == "assistant"
    time.sleep(5.5)
    return timing_out(client)


def retrying_after_the_reply_was_sent(client):
    ask(client)
    return ask(client, extra_headers={"x-stainless-retry-count": "1"}).choices[0].message.content == "kept"


def returning_during_a_call(client):
    threading.Thread(target=pytest.raises, args=(openai.AuthenticationError, ask, client)).start()
    time.sleep(1)
    return timing_out(client)


@pytest.mark.usefixtures("slow_first_turn")
@pytest.mark.parametrize(
    "function", [timing_out, hanging_up, retrying_after_the_reply_was_sent, returning_during_a_call]
)
def test_only_the_reply_that_reached_the_agent_is_trained(act, function):
    played = act(function, "lost" + END, "kept" + END)
    assert played.rewards() == [1] and played.tokenizer.decode(played.group.trajectories[0].ids()) == "kept" + END


@pytest.mark.usefixtures("slow_first_turn")
def test_waiting_for_the_policy_is_not_the_agents_time(act):
    assert act(lambda client: len(ask(client).choices), END, timeout=4).rewards() == [1]


def test_a_key_is_good_for_one_episode(configure_chat, monkeypatch):
    clients = []

    def function(client):
        for earlier in clients:
            with pytest.raises(openai.AuthenticationError):
                ask(earlier)
        clients.append(client)
        ask(client, [{"role": "user", "content": f"My key is {client.api_key}"}])
        return len(clients)

    monkeypatch.setitem(SEEN, "agent", function)
    config = configure_chat({"prompt": "Go."}, "rewards=[]", agent("delegated", max_episodes=1))
    played = chats.Played(config, monkeypatch, END, END)
    assert played.rewards() == [1, 2] and all("My key is <secret>" in text for text in played.texts())
    assert clients[0].base_url.host == "127.0.0.1"


def test_an_error_of_the_engine_is_no_failure_of_the_agent(configure):
    plan = make_plan(configure("rewards=[]", agent("limited"), "rollout.cache_gb=1e-7"))
    with pytest.raises(rlsys.InputError, match=r"rollout\.cache_gb"):
        games.play(plan.config, [plan.train[0].request(0, with_row=True)])


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_images_join_a_conversation_at_any_turn(configure_seeing, monkeypatch, architecture):
    def shown(text, shade):
        Image.new("RGB", (28, 28), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
        }

    def function(client):
        first = ask(client, [shown("a", 0)]).choices[0].message
        ask(client, [shown("a", 0), first, shown("b", 255)])
        return len(first.content)

    monkeypatch.setitem(SEEN, "agent", function)
    plan = make_plan(configure_seeing(architecture, "rewards=[]", agent("delegated")))
    job = LocalJob(plan.config)
    groups = games.play(plan.config, [plan.train[0].request(0, with_row=True)], job.rollout)
    assert not groups[0].failures, groups[0].failures[0].traceback
    assert all([len(segment.contents) for segment in made.segments] == [2] for made in groups[0].trajectories)
    metrics, _ = job.train(groups, random_rewards(groups, 0))
    assert metrics["policy/logprob_gap"] < 1e-4 and metrics["grad_norm"] > 0


def test_check_tries_the_agent(configure_chat, capsys):
    rlsys.check(configure_chat({"prompt": "Go."}, "rewards=[]", agent("branching")))
    printed = " ".join(capsys.readouterr().out.split())
    assert "returned 14.0, where each reply is 'I do not know.' (calls: 6, segments: 4)" in printed
    rlsys.check(configure_chat({"prompt": "Go."}, "rewards=[]", agent("forgetful")))
    assert "the agent returned None" in capsys.readouterr().out and "returned None" not in printed
    dying = agent("unreliable", args={"behaviour": "dies"})
    with pytest.raises(rlsys.InputError, match=r"env.agent: on prompt 1, .* ended its process with status 5"):
        rlsys.check(configure_chat({"prompt": "Go."}, "rewards=[]", dying))
    with pytest.raises(rlsys.InputError, match=r"env.agent: cannot call it: .*'behaviour'. It is offered: .*base_url"):
        rlsys.check(configure_chat({"prompt": "Go."}, "rewards=[]", agent("unreliable")))
