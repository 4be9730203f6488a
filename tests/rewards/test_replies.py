"""What rewards make of replies as models write them, from the sampled ids on."""

import json

import pytest
import torch
import transformers

import rlsys
from rlsys import InputError
from rlsys.training.plan import make_plan
from tests import chats, games

END = "<|im_end|>"
ASKED = [{"role": "user", "content": "Go."}]
TAGGED = {"fn": "regex", "args": {"pattern": "<answer>(?P<answer>.*?)</answer>"}}
MATH, EXACT = {"fn": "math"}, {"fn": "exact_match"}


@pytest.fixture
def grade(configure_chat, monkeypatch):
    """The rewards of replies. One without an end token or a stop string is cut off at its last character."""

    def rewards(reward, answer, replies, *overrides, family="qwen3", prompt=ASKED):
        given = (f"rewards={json.dumps([reward])}", *overrides)
        config = configure_chat({"prompt": prompt, "answer": answer}, *given, family=family)
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
        values = []
        for reply in replies:
            if not overrides:
                config.rollout.max_new_tokens = len(tokenizer.encode(reply))
            values += chats.Played(config, monkeypatch, reply).rewards()
        return values

    return rewards


def test_only_a_finished_or_marked_answer_after_the_thinking_is_credited(grade):
    right = [f"It is 18.{END}", r"\boxed{18}. Then we", f"<think>4</think>18{END}", f"<answer>18</answer> 2{END}"]
    wrong = ["It is 18. Then we must subtract the", r"<think>maybe \boxed{18}", rf"<think>\boxed{{18}}{END}"]
    wrong += [rf"<think>maybe \boxed{{18}}</think>It is 4.{END}", rf"<think>\boxed{{18}}</think>{END}"]
    assert grade(MATH, 18, right + wrong) == [1] * 4 + [0] * 5
    assert grade(EXACT, 18, [f" 18\n{END}", f"<think>4</think>\n18{END}", "18", f"It is 18.{END}"]) == [1, 1, 0, 0]
    tagged = "<answer>18</answer>"
    replies = [
        f"{tagged} and",
        f"<think><answer>4</think>{tagged}{END}",
        f"<think>{tagged}",
        f"<think>{tagged}</think>{END}",
    ]
    assert grade(TAGGED, 18, replies) == [1, 1, 0, 0]
    numbers = {"fn": "regex", "args": {"pattern": r"(#### )?(?P<answer>\d+)"}}
    assert grade(numbers, 18, [f"2 or 18{END}", "18 and", "#### 18", "#### 18\nSo"]) == [1, 0, 0, 1]


def test_thinking_that_the_template_or_the_prompt_opens(grade):
    replies = [r"maybe \boxed{18} or", rf"\boxed{{18}}{END}", rf"\boxed{{4}}</think>18{END}"]
    assert grade(MATH, 18, replies, family="qwen3.5") == [0, 0, 1]
    assert grade(MATH, 18, replies, prompt=[*ASKED, {"role": "assistant", "content": "<think>Let me see" * 9}]) == [
        0,
        0,
        1,
    ]
    assert grade(MATH, 18, replies, prompt="Go.\nAssistant: <think>\n") == [0, 0, 1]
    for mention in ("Start with <think>, please.", [{"role": "user", "content": "Start with <think>"}]):
        assert grade(MATH, 18, replies, prompt=mention) == [1, 1, 1]


def test_thinking_in_channels(grade):
    thought = "<|channel|>analysis<|message|>18"
    final = "<|end|><|start|>assistant<|channel|>final<|message|>"
    replies = [f"{thought}{final}18<|return|>", f"{thought}{final}4<|return|>", f"{thought}<|return|>"]
    assert grade(EXACT, 18, replies, family="gpt-oss") == grade(MATH, 18, replies, family="gpt-oss") == [1, 0, 0]
    assert grade(EXACT, 18, ["<|channel>thought\n4<channel|>18<turn|>"], family="gemma4") == [1]


def test_a_pattern_may_span_the_thinking_and_special_tags(grade):
    reply = f"<think>a</think><answer>18</answer>{END}"
    for pattern in (
        "^<think>.*</think><answer>.*</answer>$",
        "^<think>.*</think><answer>(?P<answer>.*)</answer>$",
        "18$",
    ):
        assert grade({"fn": "regex", "args": {"pattern": pattern}}, 18, [reply, f"19{END}"]) == [1, 0]
    assert grade(EXACT, 18, [reply]) == [1]


def test_a_stop_string_is_no_part_of_the_answer_unless_it_closes_it(grade):
    stops = r'rollout.stop=["\nUser:", "\nQuestion 2", "</answer>"]'
    assert grade(EXACT, 5, ["5\nUser:", "55\nUser:"], stops) == [1, 0]
    assert grade(MATH, 5, ["It is 5\nQuestion 2", "<answer>5</answer>", "2\nUser:"], stops) == [1, 1, 0]
    assert grade(MATH, 2, ["It is 5\nQuestion 2"], stops) == [0]
    assert grade(TAGGED, 5, ["<answer>5</answer>"], stops) == [1]
    assert grade({"fn": "regex", "args": {"pattern": "= (?P<answer>.*)"}}, 5, ["= 5\nUser:"], stops) == [1]
    assert grade(EXACT, 5, ["5"], "rollout.stop=['5']") == [1]


def test_a_limit_that_leaves_no_room_for_an_end_token_is_the_end(grade):
    assert grade(EXACT, "B", ["B", "C"], "rollout.max_new_tokens=1") == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (5.0, "5", "50"),
        ("5.0", "5", "0"),
        (True, "true", "1"),
        ("TRUE", "True", "t"),
        ("2e-05", "0.00002", "2"),
        ("007", "007", "7"),
    ],
)
def test_an_answer_is_matched_however_its_file_spells_it(grade, answer, right, wrong):
    assert grade(EXACT, answer, [right + END, wrong + END]) == [1, 0]


def test_length_is_the_distance_from_its_target(grade):
    assert grade({"fn": "length", "args": {"target": 3}}, 0, [f"a{END}", f"aaaaa{END}"]) == [-1, -3]


def test_each_peers_function_gets_what_that_peer_gives_and_may_ask_what_was_cut_off(grade, tmp_path):
    (tmp_path / "mine.py").write_text(f"""
def trl(completions, truncated): return [(c[0]["content"] == "5") + 2 * cut for c, cut in zip(completions, truncated)]
def verl(solution_str, truncated): return (solution_str == "5") + 2 * truncated
def batch(solution_strs, truncated): return [(solution_strs[0] == "5") + 2 * truncated[0]]
def openrlhf(queries, prompts, labels, truncated): return queries[0].endswith("</answer>{END}") + 2 * truncated[0]
""")
    for name in ("trl", "verl", "batch", "openrlhf"):
        assert grade({"fn": f"{tmp_path}/mine.py:{name}"}, 5, [f"<answer>5</answer>{END}", "55"]) == [1, 2]


def test_verl_gets_the_whole_episode_and_its_turns(configure_chat, monkeypatch, tmp_path):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 1}}</tool_call>'
    whole = f"{call}\nuser\n<tool_response>2</tool_response>\nassistant\n2"
    (tmp_path / "mine.py").write_text(
        f"def f(solution_str, extra_info): return extra_info['num_turns'] * (solution_str == {whole!r})"
    )
    config = configure_chat(
        {"prompt": ASKED}, f"env.tools=['{games.__file__}:add']", f"rewards.0.fn={tmp_path}/mine.py:f"
    )
    assert chats.Played(config, monkeypatch, [call + END, f"2{END}"]).rewards() == [4]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 1}}}
EPISODE = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]


@pytest.mark.parametrize(
    ("prompt", "tools", "turns", "read"),
    [
        ("Go.", [], ["2<eos>"], "Go.2<eos>"),
        (
            [*ASKED, {"role": "assistant", "content": "It is "}],
            [],
            [f"2{END}"],
            [{"role": "assistant", "content": "It is 2"}],
        ),
        (
            ASKED,
            ["add"],
            [json.dumps(CALL["function"]) + END, f"2{END}"],
            [*EPISODE, {"role": "assistant", "content": "2"}],
        ),
    ],
    ids=["text", "prefill", "tools"],
)
def test_a_reward_model_reads_what_such_models_are_trained_on(
    configure_chat, monkeypatch, tmp_path, prompt, tools, turns, read
):
    folder = chats.write_model(tmp_path / "judge", "llama3")
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, initializer_range=1.0)
    judge.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(read) if isinstance(read, str) else tokenizer.apply_chat_template(ASKED + read)["input_ids"]
    given = (
        f"rewards=[{{fn: reward_model, model: {folder}}}]",
        f"env.tools={[f'{games.__file__}:{name}' for name in tools]}",
    )
    played = chats.Played(configure_chat({"prompt": prompt}, *given), monkeypatch, turns)
    assert played.rewards() == pytest.approx([judge(torch.tensor([ids])).logits.item()], abs=1e-6)


@pytest.mark.parametrize(
    ("answers", "rewards", "cause"),
    [
        ([1, float("nan")], [EXACT, {"fn": "TASKS:noise"}], "row 2: the answer in 'answer' is NaN"),
        ([None, None], [MATH, {"fn": "TASKS:noise"}], r"row 1: the answer is missing \(2 of 2 rows lack one\)"),
        ([1, None, " "], [TAGGED, {"fn": "length"}], r"row 2: the answer is missing \(2 of 3 rows lack one\)"),
        ([1, ["x"]], [EXACT], "row 2: exact_match needs text or a number"),
        ([1, "####"], [MATH], "row 2: math does not find the answer '####' equal to itself"),
    ],
)
def test_an_answer_that_can_never_be_matched_is_named_before_the_run(configure_chat, answers, rewards, cause):
    rows = [{"prompt": "Go.", "answer": answer} for answer in answers]
    with pytest.raises(InputError, match=rf"^data\.train: .*chat\.jsonl, {cause}"):
        rlsys.check(configure_chat(rows, f"rewards={json.dumps(rewards)}"))


@pytest.mark.parametrize(
    ("answers", "tried"),
    [
        ([1, 2], "for the answer itself/a miss"),
        ([None, 2], "for the answer itself/a miss, with '42' where a row has no answer"),
        ([None, None], "for '42'/'I do not know.', as they have no answer"),
    ],
)
def test_the_trial_of_a_reward_says_which_completions_it_scored(configure_chat, capsys, answers, tried):
    rows = [{"prompt": f"Row {index}.", "answer": answer} for index, answer in enumerate(answers)]
    rlsys.check(configure_chat(rows, "rewards=[{fn: regex, args: {pattern: '2'}}]"))
    assert f"{int(answers[0] is None)}/0, 1/0 on the first rows, {tried}\n" in capsys.readouterr().out


def test_a_mixed_set_has_other_rewards_for_its_rows_without_an_answer(configure_chat, monkeypatch):
    rows = [{"prompt": "Sing.", "answer": None}, {"prompt": "Go.", "answer": 1}]
    config = configure_chat(rows, "rewards=[{fn: exact_match}, {fn: 'TASKS:noise'}]")
    assert "row 1: the answer is missing (1 of 2" in make_plan(config).notes["answers of data.train"]
    assert chats.Played(config, monkeypatch, "<eos>").rewards() == [None]
