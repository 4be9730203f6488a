"""Data and rewards as written for TRL, verl and OpenRLHF, from the file to the scores."""

import json
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest
import torch
import transformers

import rlsys
from rlsys import InputError, RunError
from rlsys.rewards.arguments import TrainerState
from rlsys.rewards.worker import RewardWorker
from rlsys.training.plan import make_plan
from rlsys.trajectory import Group, Response
from tests import tiny

CHAT = [{"role": "user", "content": "ab"}]
TRL = {"prompt": CHAT, "solution": r"\frac{1}{2}", "Level Name": "easy"}
VERL = {"data_source": "sums", "prompt": CHAT, "answer": "raw", "reward_model": {"ground_truth": "007"}}
VERL |= {"extra_info": {"index": 3}}
OPENRLHF = {"input": "ab", "label": "e"}


@pytest.fixture
def job(configure, tmp_path):
    def config(row, reward, source="", *overrides):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
        (tmp_path / "mine.py").write_text(source)
        rewards = "rewards=" + json.dumps([reward]).replace("MINE", f"{tmp_path}/mine.py")
        return configure(f"data.train={tmp_path}/rows.parquet", rewards, *overrides)

    return config


def scores(config, texts=("e", "f"), groups=1):
    """The completions have the tokens e, and f f f f, each with an end token."""
    plan, (e, f) = make_plan(config), map(tiny.TOKENS.index, "ef")
    prompt, worker = plan.train[0], RewardWorker(plan.config, role=config.rewards[0].role)
    made = [tiny.completion(prompt.tokens.tolist(), [*ids, tiny.EOS]) for ids in ([e], [f] * 4)]
    group = Group(
        tuple(replace(t, text=own, response=Response(own, own, own)) for t, own in zip(made, texts, strict=True)),
    )
    return worker.score(0, [(prompt, group)] * groups, 0, TrainerState(5, 20))[0]


def test_trls_hooks_and_columns(job):
    source = """
def f(completions, trainer_state, log_metric, log_extra, **columns):
    log_metric("seen", len(completions))
    log_extra("level", columns["Level Name"])
    return [trainer_state.global_step / trainer_state.max_steps, None]
"""
    got = scores(job(TRL, {"fn": "MINE:f"}, source))
    assert (got.values, got.metrics, got.extras) == ([0.25, None], {"seen": [2]}, {"level": ["easy", "easy"]})


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("accuracy_reward", {}, [1, 0]),
        ("reasoning_accuracy_reward", {}, [1, 0]),
        ("think_format_reward", {}, [1, 0]),
        ("get_soft_overlong_punishment", {"max_completion_len": 6, "soft_punish_cache": 2}, [0, -0.5]),
        ("get_repetition_penalty_reward", {"ngram_size": 1}, [0, -0.6]),
        ("get_cosine_scaled_reward", {"max_len": 4}, [0.75, -0.5]),
    ],
)
def test_the_rewards_that_trl_ships(job, name, args, expected):
    texts = (r"<think>so</think> $\boxed{0.5}$", r"$\boxed{2}$")
    assert scores(job(TRL, {"fn": f"trl.rewards:{name}", "args": args}), texts).values == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verl(job, kind):
    source = f"""
{kind} f(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth
    return {{"score": extra_info["index"] * right, "acc": right, "pred": data_source + solution_str}}
"""
    got = scores(job(VERL, {"fn": "MINE:f"}, source), ("007", "7"))
    assert (got.values, got.metrics, got.extras["pred"]) == ([3, 0], {"acc": [1, 0]}, ["sums007", "sums7"])
    assert scores(job(VERL, {"fn": "exact_match"}), ("007", "raw")).values == [1, 0]
    assert scores(job(VERL, {"fn": "exact_match"}, "", "data.answer_column=answer"), ("007", "raw")).values == [0, 1]


def test_the_answer_column_is_found_however_it_is_spelled(job):
    config = job(TRL, {"fn": "exact_match"}, "", "data.answer_column=LEVEL name")
    assert scores(config, ("easy", "hard")).values == [1, 0]


def test_a_column_that_an_environments_argument_would_hide_is_refused(job):
    row, reward = TRL | {"turns": 3}, {"fn": "exact_match"}
    assert make_plan(job(row, reward)).train[0].columns["turns"] == 3
    with pytest.raises(InputError, match="rewards get their own 'turns' argument"):
        make_plan(job(row, reward, "", "env.fn=rlsys.examples.guessing.game:Guessing"))


def test_verls_other_forms_and_a_function_that_changes_its_answer(job):
    source = """
def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(text) + info["index"] for text, info in zip(solution_strs, extra_infos)]
def compute_score(**kwargs):
    assert kwargs["extra_info"] == {"num_turns": 2, "rollout_reward_scores": {}} and len(kwargs) == 4
    return kwargs["ground_truth"].pop()
"""
    assert scores(job(VERL, {"fn": "MINE:batch"}, source), ("a", "bb")).values == [4, 5]
    row = {"prompt": "a", "answer": None, "solution": [1, 2]}
    assert scores(job(row, {"fn": "MINE:compute_score"}, source)).values == [2, 2]


@pytest.mark.parametrize("fn", ["MINE:reward_func", "MINE"])
@pytest.mark.parametrize("names", ["queries, prompts, labels, **kwargs", "texts, questions, answers", "q, p, l, **kw"])
@pytest.mark.parametrize("form", ["n", "[n]", "torch.tensor([n])", "torch.tensor(n)"])
def test_openrlhf_passes_one_query_at_a_time_by_position(job, fn, names, form):
    queries, prompts, labels = names.split(", ")[:3]
    source = f"""
import torch
def reward_func({names}):
    assert ({prompts}, {labels}) == (["<s>ab:?"], ["e"])
    n = [["<s>ab:?e</s>"], ["<s>ab:?ffff</s>"]].index({queries}) + 1.0
    return {{"rewards": {form}, "scores": {form}, "extra_logs": {{"odd": {form}}}}}
"""
    got = scores(job(OPENRLHF, {"fn": fn}, source, "data.as_chat=true"))
    assert (got.values, got.metrics) == ([1, 2], {"scores": [1, 2], "odd": [1, 2]})


def test_a_bare_file_may_be_verls_and_a_function_of_three_names_trls(job):
    source = """
def compute_score(data_source, solution_str, ground_truth, extra_info): return solution_str == ground_truth
def f(prompts, completions, answer): return [len(completions)] * len(answer)
"""
    assert scores(job(VERL, {"fn": "MINE"}, source), ("007", "7")).values == [1, 0]
    assert scores(job(VERL, {"fn": "MINE:f"}, source)).values == [2, 2]


@pytest.mark.parametrize("names", ["prompt, completion, answer", "question, response, gold", "text, answer, info"])
def test_three_names_that_cannot_be_openrlhfs_are_refused(job, names):
    with pytest.raises(InputError, match="missing a required argument"):
        make_plan(job(VERL, {"fn": "MINE:f"}, f"def f({names}): ..."))


def test_a_bare_file_without_a_usual_name_is_refused(job):
    with pytest.raises(InputError, match=r"mine\.py has no function 'reward_func' or 'compute_score'; name one"):
        make_plan(job(VERL, {"fn": "MINE"}, "def f(completions): ..."))


@pytest.fixture
def judge(monkeypatch):
    """Answers with the `statuses` first. It waits until `together` requests have come."""
    monkeypatch.setattr("rlsys.rewards.http.FIRST_PAUSE", 0.001)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.asked.append(asked | {"key": self.headers["Authorization"]})
            running.together.wait(30)
            self.send_response(running.statuses.pop(0) if running.statuses else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"rewards": len(*asked["query"])}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked, running.statuses, running.together = [], [], threading.Barrier(1)
        running.url = f"http://127.0.0.1:{running.server_port}/get_reward"
        threading.Thread(target=running.serve_forever).start()
        yield running
        running.shutdown()


def test_a_server_is_asked_again_and_for_all_groups_at_once(job, judge):
    judge.statuses, config = [503, 429], job(OPENRLHF, {"fn": judge.url, "args": {"headers": {"Authorization": "k"}}})
    assert scores(config).values == [10, 13] and make_plan(config).batched_rewards == (0,)
    asked = [
        {"query": [f"<s>ab{text}</s>"], "prompts": ["<s>ab"], "labels": ["e"], "key": "k"} for text in ("e", "ffff")
    ]
    assert len(judge.asked) == 4 and all(body in asked for body in judge.asked)
    judge.together = threading.Barrier(8)
    assert scores(config, groups=4).values == [10, 13]


def test_a_server_that_refuses_or_is_gone_is_named(job, judge):
    judge.statuses = [401]
    with pytest.raises(RunError, match=r"the reward server, on prompt 1, .* in 1 tries; the last had status 401"):
        scores(job(OPENRLHF, {"fn": judge.url}))
    with socket.socket() as deaf, pytest.raises(InputError, match="no reward in 3 tries") as caught:
        deaf.bind(("127.0.0.1", 0))
        rlsys.check(
            job(OPENRLHF, {"fn": f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}", "args": {"retries": 2}})
        )
    assert "hunter2" not in str(caught.value)


def test_check_calls_each_reward_on_real_rows(job, capsys):
    rlsys.check(job(VERL, {"fn": "exact_match"}))
    assert "reward exact_match  1/0 on the first rows" in capsys.readouterr().out
    source = "def f(solution_str, extra_info): return extra_info['split']\ndef g(solution_str, ground_truth): ..."
    with pytest.raises(InputError, match=r"rewards\[0\]: with a made-up completion, .* raised KeyError: 'split'"):
        rlsys.check(job(VERL, {"fn": "MINE:f"}, source))
    with pytest.raises(InputError, match=r"missing a required argument: 'ground_truth'.*data\.answer_column"):
        rlsys.check(job({"prompt": "a"}, {"fn": "MINE:g"}))


def test_a_reward_model_scores_as_transformers_does(job, model, tmp_path):
    folder = tiny.write_model(tmp_path / "judge")
    with pytest.raises(InputError, match="is not a model for sequence classification"):
        make_plan(config := job(TRL, {"fn": "reward_model", "model": str(folder)}))
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    judge.save_pretrained(folder)
    sequences = [[tiny.TOKENS.index(token) for token in ("<s>", "ab", ":", letter, ":")] for letter in "ef"]
    expected = [judge(torch.tensor([ids])).logits.item() for ids in sequences]
    assert scores(config).values == pytest.approx(expected, abs=1e-5) and "reward_model" in make_plan(config).roles
    with pytest.raises(RunError, match=r"tokens, and rewards\[0\]\.model reads \d+; lower rollout\.max_new_tokens"):
        scores(config, ("e", "f" * judge.config.max_position_embeddings))
