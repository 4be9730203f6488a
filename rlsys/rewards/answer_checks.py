"""Finding, before a run, the rows whose answers a built-in reward could never match."""

from collections.abc import Sequence

from rlsys.config.schema import Config, RewardConfig
from rlsys.data.answers import find_answer, is_missing, is_nan, spellings
from rlsys.errors import InputError
from rlsys.rewards import maths
from rlsys.rewards.text import BUILT_IN
from rlsys.trajectory import Prompt
from rlsys.utils.text import shown


def check_answers(config: Config, prompts: Sequence[Prompt], key: str) -> str:
    """Checks that the built-in rewards can grade each row's answer. Raises InputError, naming `key` and the row.

    Returns a note on the rows without an answer, which only other rewards score, or "" if there are none.
    """
    graders = [reward for reward in config.rewards if grades_the_answer(reward)]
    if not graders:
        return ""
    grader = graders[0].fn
    unanswered = []
    for prompt in prompts:
        column, answer = find_answer(prompt.columns, config.data.answer_column)
        if is_nan(answer):
            raise InputError(f"{key}: {prompt.where}: the answer in {column!r} is NaN; fill it in, or remove the row")
        if is_missing(answer):
            unanswered.append(prompt)
        elif isinstance(answer, list | dict | bytes):
            raise InputError(f"{key}: {prompt.where}: {grader} needs text or a number, not {shown(answer)}")
        elif any(reward.fn == "math" for reward in graders) and not maths.is_gradable(spellings(answer)[0]):
            raise InputError(
                f"{key}: {prompt.where}: math does not find the answer {shown(answer)} equal to itself, so no reply "
                "could earn its reward"
            )
    if not unanswered:
        return ""
    missing = f"{unanswered[0].where}: the answer is missing ({len(unanswered):,} of {len(prompts):,} rows lack one)"
    # A set of mixed tasks has other rewards for such rows. A length or a format alone would not teach the task.
    has_other_reward = any(
        reward.weight and (reward.fn not in BUILT_IN or reward.fn in ("environment", "judge"))
        for reward in config.rewards
    )
    if len(unanswered) == len(prompts) or not has_other_reward:
        raise InputError(
            f"{key}: {missing}, and {grader} needs it; fill it in, remove the row, or set data.answer_column"
        )
    return f"{missing}; {grader} skips these"


def grades_the_answer(reward: RewardConfig) -> bool:
    """Returns whether the reward is a built-in one that compares the reply with the row's answer."""
    return reward.fn in ("exact_match", "math") or (reward.fn == "regex" and "(?P<answer>" in str(reward.args))
