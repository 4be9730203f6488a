"""Several sources with weights, rows from Python, and retiring prompts."""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import datasets
import numpy as np
import pandas
import pytest

import rlsys
from rlsys import InputError
from rlsys.api import _planned
from rlsys.config.loading import to_yaml
from rlsys.data.order import PromptOrder
from rlsys.runs.identity import differences
from rlsys.training.plan import make_plan
from rlsys.training.retirement import Retirement
from tests import tiny

TASKS = """
import itertools, random

def rows(letter="a"):
    while True:
        yield {"prompt": letter + "".join(random.choices("cdgh", k=6)), "answer": "e"}

def seeded(seed):
    return [f"a{'b' * (seed % 7)}"]

def broken():
    yield {"prompt": "a"}
    raise KeyError("the third column")

def empty():
    return iter(())

def odd():
    return [{"prompt": "a", "when": object()}]

def mine(completions, key):
    return [0.5] * len(completions)

def down(completions):
    raise ConnectionError("the judge is down")
"""


@pytest.fixture
def mixture(configure, tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    tiny.write_rows(tmp_path / "maths.jsonl", tiny.task_rows())
    (tmp_path / "quiz.csv").write_text("Question,Gold\na b,e\nb b,f\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda sources, *overrides: configure(f"data.train={sources}", *overrides)


def test_every_stretch_of_a_run_has_the_shares_and_each_source_is_gone_through_whole():
    order = PromptOrder([10, 1000, 3], 8, seed=0, weights=[3, 1, 0.5])
    rows = [order.index(batch, slot) for batch in range(900) for slot in range(8)]
    sources = [(row >= 10) + (row >= 1010) for row in rows]
    for start in range(0, len(rows) - 9, 7):
        assert Counter(sources[start : start + 9]) == {0: 6, 1: 2, 2: 1}
    first = [row for row in rows if row < 10]
    assert all(sorted(first[start : start + 10]) == list(range(10)) for start in range(0, 100, 10))
    assert first[:10] != first[10:20] and len({row for row in rows[:4500] if 10 <= row < 1010}) == 1000
    assert all(order.index(5, slot, 1) in order.source_rows(order.index(5, slot)) for slot in range(8))


def test_sources_have_their_own_columns_and_rewards_and_the_saved_config_is_the_same_job(
    mixture, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRADER", "from-the-environment")
    own = '[{fn: "tasks.py:mine", args: {key: "${oc.env:GRADER}"}}]'
    config = mixture(
        "[{path: maths.jsonl, weight: 3}, {path: quiz.csv, prompt_column: Question, answer_column: Gold}, "
        f'{{path: "tasks.py:rows", name: logic, rows: 50, args: {{letter: b}}, rewards: {own}}}, '
        "{path: gone.csv, weight: 0}]",
        "rewards=[{fn: exact_match}]",
    )
    plan = make_plan(config)
    assert plan.source_sizes == [12, 2, 50] and "only the first 50 rows" in plan.notes["data.train (logic)"]
    assert plan.notes["mixture"] == "60% maths (12 rows), 20% quiz (2 rows), 20% logic (50 rows)"
    assert [(p.source, p.content[0], p.answer_column) for p in (plan.train[12], plan.train[14])] == [
        ("quiz", "a", "Gold"),
        ("logic", "b", None),
    ]
    scoring = {name: [r.name for r in config.rewards if config.scores_source(r, name)] for name in ("quiz", "logic")}
    assert scoring == {"quiz": ["exact_match"], "logic": ["logic.mine"]}
    (saved := tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert "from-the-environment" not in saved.read_text() and rlsys.load_config(saved) == config
    assert not differences(plan.identity, make_plan(config).identity)
    config.data.train[0].weight = 2
    assert "maths (12 rows, weight 3)" in differences(plan.identity, make_plan(config).identity)[0]


def test_a_function_gives_held_out_sources_and_other_seeds_other_rows(mixture):
    def prompts(*overrides):
        plan = make_plan(
            mixture('[{path: "tasks.py:rows", rows: 5}]', 'data.eval=[{path: "tasks.py:rows", rows: 5}]', *overrides)
        )
        return [{prompt.content for prompt in rows} for rows in (plan.train, plan.held_out)]

    train, held_out = prompts()
    assert [train, held_out] == prompts() and not train & held_out and not train & prompts("run.seed=1")[0]
    assert len(make_plan(mixture("tasks.py:seeded", "rewards=[{fn: length}]")).train) == 1


def test_a_held_out_sources_rewards_are_tried_and_never_train(mixture):
    held_out = 'data.eval=[{path: "tasks.py:rows", rows: 3, name: %s, rewards: [{fn: "tasks.py:down"}]}]'
    with pytest.raises(InputError, match=r"data.eval\[0\]: has the name of a training source"):
        mixture("[maths.jsonl]", held_out % "maths")
    with pytest.raises(InputError, match="the judge is down"):
        rlsys.check(mixture("[maths.jsonl]", held_out % "other"))
    same = "[{path: maths.jsonl, rewards: [{fn: exact_match}]}]"
    assert [reward.name for reward in mixture(same, f"data.eval={same}", "rewards=[]").rewards] == ["maths.exact_match"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("[]", "data.train: lists no source"),
        ("[{path: maths.jsonl, weight: 0}]", "every source has a weight of 0"),
        ("[{path: maths.jsonl, weight: -1}]", r"data.train\[0\].weight: must be at least 0"),
        ("[{path: maths.jsonl, wieght: 1}]", r"data.train\[0\].wieght: unknown key"),
        ("[maths.jsonl, {path: quiz.csv, name: maths}]", "two sources are named 'maths'"),
        ("[{name: maths}]", r"data.train\[0\]: must be a source"),
        ('[maths.jsonl, "tasks.py:empty"]', r"data.train \(empty\): .*tasks.py:empty has no rows"),
        ('["tasks.py:broken"]', r"tasks.py:broken raised KeyError: 'the third column' .*tasks.py:13"),
        ('["tasks.py:odd"]', "row 1: it holds a object"),
        ('["tasks.py:absent"]', "has no function 'absent'"),
        ("[maths.jsonl, quiz.csv]", r"data.train \(quiz\): .*prompt_column"),
    ],
)
def test_a_bad_source_is_named_with_its_cause(mixture, sources, message):
    with pytest.raises(InputError, match=message):
        make_plan(mixture(sources))


def test_a_list_a_data_frame_and_a_data_set_are_read_as_their_file_is(configure, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": text}], "answer": answer, "level": level}
        for text, answer, level in (("a", "e", 1.5), ("b", "f", None))
    ]
    from_file = make_plan(configure(f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}")).train
    dataset = datasets.Dataset.from_list(rows)
    with_numpy = [row | {"level": np.float64(row["level"] or np.nan)} for row in rows]
    given = (
        rows,
        with_numpy,
        pandas.DataFrame(rows),
        dataset,
        dataset.to_pandas(),
        dataset.to_iterable_dataset(),
        iter(rows),
    )
    for data in (*given, dataset.select([1, 0]).select([1, 0]), lambda: iter(rows)):
        with _planned(configure(), {"data": data}, needs_ray=False) as plan:
            assert [(p.tokens.tolist(), p.columns) for p in plan.train] == [
                (p.tokens.tolist(), p.columns) for p in from_file
            ]
    with pytest.raises(InputError, match=r"is a mapping of \['train'\]; choose a split"):
        rlsys.check(configure(), data=datasets.DatasetDict(train=dataset))
    with pytest.raises(InputError, match="has a transform"):
        rlsys.check(configure(), data=dataset.with_transform(lambda batch: batch))


def test_a_prompt_that_keeps_tying_gives_way_once_no_batch_in_flight_can_have_it(configure):
    config = configure("data={retire_after: 2, prompts_per_step: 2}", "sync.offset=1")

    def batch(**rewards_by_row):
        groups = [
            SimpleNamespace(
                prompt=SimpleNamespace(row=int(row[1])), trained=rewards, tied=len(set(rewards) - {None}) < 2
            )
            for row, rewards in rewards_by_row.items()
        ]
        return SimpleNamespace(groups=groups, replaced=[])

    retirement = Retirement(config)
    retirement.record(0, batch(r0=[1, 1], r1=[0, 0], r2=[0, 0], r3=[None, 1]))
    retirement.record(1, batch(r1=[0, 1], r3=[None, 1]))
    resumed = Retirement(config)
    resumed.restore(json.loads(json.dumps(retirement.state())))
    assert resumed.record(2, batch(r0=[1, 1], r1=[0, 0], r2=[0, 0])) == {"data/retired": 2}
    assert resumed.active_row(0, range(4), place=7, attempt=0) == 0
    assert {resumed.active_row(0, range(4), place, 0) for place in range(8, 60)} == {1, 3}
    assert resumed.active_row(0, range(1), place=8, attempt=0) == 0


def test_the_recipe_on_reasoning_gym_is_graded_by_that_package(chat_model, capsys):
    import reasoning_gym

    from rlsys.examples import gym

    rlsys.check(rlsys.load_config("reasoning-gym", [f"model.path={chat_model()}"]))
    assert "1/0, 1/0 on the first rows" in capsys.readouterr().out
    task = reasoning_gym.create_dataset("countdown", seed=3, size=4)
    for row, item in zip(gym.rows("countdown", 3, 4), task, strict=True):
        replies = [item["answer"], f"So <answer> {item['answer']} </answer>", "1 + 1"]
        expected = [1, 1, task.score_answer("1 + 1", item)]
        assert row["prompt"] == item["question"] and gym.score(replies, [row["extra_info"]]) == expected
