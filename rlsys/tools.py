"""Plain functions as tools: told to the model through its chat template, and called where it writes a call."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlsys.config import Config
from rlsys.environments import Reply
from rlsys.errors import InputError
from rlsys.functions import load_function
from rlsys.waiting import awaited


def load_tools(config: Config) -> dict[str, Callable[..., Any]]:
    tools = [load_function(spec, f"env.tools[{index}]") for index, spec in enumerate(config.env.tools)]
    named = {tool.__name__: tool for tool in tools}
    if len(named) < len(tools):
        raise InputError("env.tools: two of them have the same name")
    return named


def template_arguments(config: Config, tokenizer: Any) -> dict[str, Any]:
    """`data.chat_template_args`, with the tools' descriptions."""
    from transformers.utils.chat_template_utils import get_json_schema

    given, schemas = config.data.chat_template_args, []
    for name, tool in load_tools(config).items():
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:
            raise InputError(f"env.tools: {name} needs type hints, and a docstring with `Args:`. {error}") from None
    if not schemas:
        return given
    try:
        text = tokenizer.prompt_text([{"role": "user", "content": "a"}], arguments := given | {"tools": schemas})
        tokenizer.between_turns(0, [{"role": "tool", "name": "a", "content": "a"}], arguments)
    except ValueError as error:
        raise InputError(f"env.tools: {error}") from None
    if schemas[0]["function"]["name"] not in text:
        raise InputError("env.tools: the model's chat template does not tell it of tools")
    return arguments


class Toolbox:
    """The environment that answers calls. A turn without one ends the episode."""

    def __init__(self, tools: Mapping[str, Callable[..., Any]]) -> None:
        self._tools = tools

    def step(self, text: str) -> Reply:
        answers = [{"role": "tool", "name": name, "content": self._call(name, given)} for name, given in _calls(text)]
        if not answers and "<tool_call>" in text.rpartition("</think>")[2]:
            answers = [{"role": "tool", "name": "", "content": "Error: a call is JSON with a name and arguments"}]
        return Reply(answers or None)

    def _call(self, name: str, arguments: Any) -> str:
        """A call that fails is the policy's mistake, so it gets to read the error."""
        if name not in self._tools:
            return f"Error: there is no tool {name}"
        try:
            result = self._tools[name](**json.loads(arguments) if isinstance(arguments, str) else arguments)
            result = awaited(result)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"


def _calls(text: str) -> Iterator[tuple[str, Any]]:
    """JSON objects with a name and arguments, whatever tags stand around them, and none from a <think> part."""
    text, end = text.rpartition("</think>")[2], 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        try:
            call, stop = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if start >= end and isinstance(call.get("name"), str) and {"arguments", "parameters"} & call.keys():
            end = stop
            yield call["name"], call.get("arguments", call.get("parameters"))
