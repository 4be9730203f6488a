"""Rewards that may fail."""

import pytest

from rlsys import RunError
from rlsys.rewards.worker import RewardWorker
from tests import chats

REWARDS = """
import asyncio
def each(solution_str):
    return {"score": 1 / int(solution_str), "seen": solution_str}
def whole(completions):
    return [1 / int(text) for text in completions]
async def slow(solution_str):
    await asyncio.sleep(600 * (solution_str == "0"))
    return float("nan") if solution_str == "4" else 1.0
"""


@pytest.fixture
def score(configure_chat, monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)

    def scores(name, max_failed):
        reward = f"rewards=[{{fn: '{tmp_path}/mine.py:{name}', max_failed: {max_failed}, timeout: 1}}]"
        played = chats.Played(configure_chat({"prompt": "Go."}, reward), monkeypatch, *(f"{n}<eos>" for n in (2, 0, 4)))
        return played.scores()

    return scores


def test_a_failure_costs_the_trajectories_of_one_call(score):
    each = score("each", 0.5)
    assert each.values == [0.5, None, 0.25] and each.extras == {"seen": ["2", None, "4"]}
    assert list(each.failures) == [1] and "in each\n" in each.failures[1].traceback
    whole = score("whole", 0.5)
    assert whole.values == [None] * 3 and list(whole.failures) == [0, 1, 2]


def test_an_async_reward_fails_by_time_and_by_value(score):
    slow = score("slow", 0.5)
    assert slow.values == [1, None, None]
    assert slow.failures[1].cause.startswith("did not return within 1 s")
    assert slow.failures[2].cause.startswith("returned nan")


def test_groups_that_are_sent_together_share_their_time(configure_chat, monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import asyncio\nONE = asyncio.Lock()\n"
        "async def queued(completions):\n  async with ONE: await asyncio.sleep(0.4)\n  return [1]"
    )
    reward = f"rewards=[{{fn: '{tmp_path}/mine.py:queued', max_failed: 0.1, timeout: 1}}]"
    played = chats.Played(configure_chat({"prompt": "Go."}, reward), monkeypatch, "<eos>")
    scores = RewardWorker(played.plan.config).score(0, [(played.prompt, played.group)] * 4, 0)
    assert [of_group.values for of_group in scores] == [[1]] * 4


def test_by_default_none_may_fail(score):
    with pytest.raises(RunError, match="the reward each, on prompt 1, raised ZeroDivisionError"):
        score("each", 0)
