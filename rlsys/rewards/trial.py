"""Trying the rewards on real rows, with made-up completions, before any model is loaded.

Each is tried in a process of its own, as in a run, so that one that hangs or exits cannot take the command along.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlsys.config.schema import Config
from rlsys.data.answers import is_missing, spellings
from rlsys.errors import InputError, RunError
from rlsys.rewards.arguments import RewardInputs
from rlsys.rewards.function import Reward
from rlsys.trajectory import TEXT, Group, Prompt, Response, Segment, Trajectory
from rlsys.utils.files import write_json
from rlsys.utils.functions import extend_import_path
from rlsys.utils.given_objects import pickled_functions, receive_functions
from rlsys.utils.processes import python_command
from rlsys.utils.redaction import known_secrets, redact_worker_output
from rlsys.utils.waiting import in_thread

_POLL_SECONDS = 0.02
_ANY_ANSWER = "42"  # for a row that has none
_MISS = "I do not know."


def trial_inputs(config: Config, prompt: Prompt, context: Any) -> RewardInputs:
    """Returns reward inputs with two made-up trajectories: the row's answer or real frames, and a miss."""
    inputs = RewardInputs(config, prompt, Group(()), context=context)
    ids = np.abs(prompt.tokens[-1:]).clip(max=prompt.tokens.max())
    segment = Segment.continuing(prompt.tokens, TEXT, ids, np.zeros(1))
    texts = (_ANY_ANSWER if is_missing(inputs.answer) else spellings(inputs.answer)[0], _MISS)
    trajectories = tuple(Trajectory((segment,), text, response=Response(text, text, text)) for text in texts)
    return replace(inputs, group=Group(trajectories, pixels=config.kind.trial_pixels(prompt)))


def try_rewards(config: Config, prompts: Sequence[Prompt], context: Any) -> dict[str, str]:
    """Returns what each reward gave, in words. Raises InputError for one that fails."""
    notes = {}
    for index, reward in enumerate(config.rewards):
        own = [prompt for prompt in prompts if config.scores_source(reward, prompt.source)]
        if own and not reward.model and reward.fn != "environment":
            groups = [trial_inputs(config, prompt, context) for prompt in own]
            pairs = (_scores_from_here if config.cluster.in_process else _scores_from_a_process)(config, index, groups)
            formatted = ("/".join("None" if value is None else f"{value:.3g}" for value in pair) for pair in pairs)
            notes[f"reward {reward.name}"] = f"{', '.join(formatted)} on the first rows, for {_tried(config, groups)}"
    return notes


def _tried(config: Config, groups: Sequence[RewardInputs]) -> str:
    """Returns in words the two completions that each of the `groups` holds."""
    if not config.kind.writes_text:
        return "the real frames/a miss"
    missing = [is_missing(inputs.answer) for inputs in groups]
    if all(missing):
        return f"{_ANY_ANSWER!r}/{_MISS!r}, as they have no answer"
    return "the answer itself/a miss" + (f", with {_ANY_ANSWER!r} where a row has no answer" if any(missing) else "")


def _scores_from_here(config: Config, index: int, groups: list[RewardInputs]) -> list[list[float | None]]:
    reward = Reward(config, index)
    return [in_thread(partial(reward.score, [inputs])).result()[0].values for inputs in groups]


def _scores_from_a_process(config: Config, index: int, groups: list[RewardInputs]) -> list[list[float | None]]:
    """Returns the scores of reward `index` for each group, from a child process.

    The child writes the file `0` once it has loaded the reward, and one more file for each group.
    """
    reward = config.rewards[index]
    with tempfile.TemporaryDirectory(prefix="rlsys-") as folder:
        process = subprocess.Popen(python_command(_score_in_child, folder), stdin=subprocess.PIPE)
        try:
            assert process.stdin is not None
            with process.stdin:
                pickle.dump((sys.path, known_secrets(), pickled_functions(), config, index, groups), process.stdin)
            limits = [config.cluster.start_timeout] + [reward.timeout] * len(groups)
            results = []
            for number, (inputs, seconds) in enumerate(zip([groups[0], *groups], limits, strict=True)):
                result = _await_result(process, Path(folder, str(number)), seconds)
                if "values" not in result:
                    cause = (
                        result.get("error")
                        or f"the reward {reward.name}, on prompt {inputs.prompt.id!r}, {result['end']}"
                    )
                    raise InputError(f"rewards[{index}]: with a made-up completion, {cause}")
                results.append(result["values"])
            return results[1:]
        finally:
            process.kill()
            process.wait()


def _await_result(process: subprocess.Popen[bytes], file: Path, seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    while True:
        status = process.poll()
        if file.exists():
            return json.loads(file.read_bytes())
        if status is not None:
            return {"end": f"ended its process with status {status}"}
        if time.monotonic() > deadline:
            return {"end": f"gave no answer within its timeout of {seconds:g} s"}
        time.sleep(_POLL_SECONDS)


def _score_in_child(folder: str) -> None:
    """Runs in the child: reads a reward and its inputs from stdin, and writes the results into `folder`."""
    search_path, secrets, functions, config, index, groups = pickle.load(sys.stdin.buffer)
    receive_functions(functions)
    extend_import_path(*search_path)
    redact_worker_output(secrets)

    def report(number: int, result: dict[str, Any]) -> None:
        sys.stdout.flush()  # what the reward printed
        write_json(Path(folder, str(number)), result)

    number = 0
    try:
        config.rewards[index].max_failed = 0  # so that a failure shows
        reward = Reward(config, index)
        report(number, {"values": []})
        for number, inputs in enumerate(groups, 1):
            report(number, {"values": reward.score([inputs])[0].values})
    except (InputError, RunError) as error:
        report(number, {"error": str(error)})
