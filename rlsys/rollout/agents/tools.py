"""How the chat template tells the model of tools, and how its calls are read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlsys.model.chat.template import call_id
from rlsys.model.chat.thinking import split_thinking, without_marks
from rlsys.model.chat.tool_calls import SYNTAXES, CallSyntax, Schemas, syntax_of_response_template
from rlsys.model.tokenizer import Tokenizer
from rlsys.trajectory import Messages, Response, message_text
from rlsys.utils.text import one_line

_TRIAL_ARGUMENTS = {"count": 2, "word": "7"}
_TRIAL_PARAMETERS = {
    "type": "object",
    "properties": {"count": {"type": "integer", "description": "a"}, "word": {"type": "string", "description": "a"}},
    "required": list(_TRIAL_ARGUMENTS),
}
_TRIAL_TOOL = {"type": "function", "function": {"name": "try_it", "description": "a", "parameters": _TRIAL_PARAMETERS}}


@dataclass(frozen=True)
class ToolTurn:
    """One turn of the policy, as TRL gives it to rewards."""

    message: dict[str, Any]  # with `content`, and where it has them `reasoning_content` and `tool_calls`
    malformed: str = ""  # where a call was meant and cannot be read: how one is written

    @property
    def calls_tools(self) -> bool:
        return bool(self.malformed or self.message.get("tool_calls"))


class CallReader:
    """Reads tool calls in the syntax in which the model of `tokenizer` writes them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def require_syntax(self) -> str:
        """Returns a line for the plan on how calls are read. Raises ValueError if they cannot be."""
        return self._syntaxes[1]

    def require_tools(self, schemas: Schemas) -> str:
        """Does as `require_syntax`, and also raises unless the template writes these tools and their results."""
        require_tools_in_prompt(self._tokenizer, [{"role": "user", "content": "a"}], {"tools": schemas})
        self._tokenizer.between_turns(0, [{"role": "tool", "name": "a", "content": "a"}], {"tools": schemas})
        return self.require_syntax()

    def read(self, response: Response, schemas: Schemas) -> ToolTurn:
        """Parses a turn. Only what follows the thinking can hold a call, and only in a turn that was not cut off."""
        message = plain_reply(response)
        malformed = ""
        for syntax in self._syntaxes[0] if response.finished else ():
            try:
                content, calls = syntax.read(response.answer, schemas)
            except ValueError as error:
                malformed = malformed or str(error)
                continue
            if calls:
                content = self._tokenizer.without_special_tokens(content)
                return ToolTurn(message | {"content": content, "tool_calls": calls})
        return ToolTurn(message, malformed)

    @cached_property
    def _syntaxes(self) -> tuple[Sequence[CallSyntax], str]:
        return _find_syntaxes(self._tokenizer)


def plain_reply(response: Response) -> dict[str, Any]:
    """Returns a turn as an assistant's message without calls, with its thinking apart."""
    thinking = without_marks(response.text.removesuffix(response.answer))
    message = {"role": "assistant", "content": response.plain_answer.strip()}
    return message | ({"reasoning_content": thinking} if thinking else {})


def template_arguments(row: Mapping[str, Any], offered: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what a row adds to the chat template's arguments: its `chat_template_kwargs`, and the tools.

    Those are the schemas in its column `tools`, or else the `offered` ones of `env.tools`. Raises ValueError.
    """
    kwargs = row.get("chat_template_kwargs")
    arguments = {key: value for key, value in kwargs.items() if value is not None} if isinstance(kwargs, dict) else {}
    schemas: Any = row.get("tools")
    if not are_schemas(schemas):
        return arguments | ({"tools": list(offered)} if offered else {})
    for name in map(_name, schemas):
        if not isinstance(name, str):
            raise ValueError("each of its tools must have a name")
        if offered and name not in map(_name, offered):
            raise ValueError(f"its column `tools` has {name!r}, and env.tools has no such function")
    return arguments | {"tools": schemas}


def are_schemas(value: Any) -> bool:
    """Whether a row's `tools` describes functions. A list of names, say, is a column like any other."""
    return bool(value) and isinstance(value, list) and all(isinstance(schema, dict) for schema in value)


def require_tools_in_prompt(tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]) -> None:
    """Raises ValueError unless the template writes the tools in `arguments`, or a system message names them all."""
    if tokenizer.prompt_text(messages, arguments) != tokenizer.prompt_text(messages, {**arguments, "tools": []}):
        return
    system = "".join(message_text(message) for message in messages if message["role"] == "system")
    if not all(_name(schema) in system for schema in arguments["tools"]):
        raise ValueError("the model's chat template does not tell it of tools")


def _name(schema: Mapping[str, Any]) -> Any:
    function = schema.get("function")
    return (function if isinstance(function, dict) else schema).get("name")


def _find_syntaxes(tokenizer: Tokenizer) -> tuple[Sequence[CallSyntax], str]:
    """Renders a call and parses it back from its ids. Returns the syntaxes to read, and a line for the plan."""
    call = {"type": "function", "function": {"name": "try_it", "arguments": _TRIAL_ARGUMENTS}}
    message = {"role": "assistant", "tool_calls": [call | {"id": call_id(0)}]}
    arguments = {"tools": [_TRIAL_TOOL]}
    if "try_it" not in tokenizer.chat.render([{"role": "user", "content": "a"}, message], {"tools": []}):
        return SYNTAXES, "the chat template writes no calls, so each known syntax is read"
    ids = tokenizer.continuation("\n", tokenizer.chat.completion(message, arguments, tokenizer.end_tokens), {})
    text = tokenizer.decode_reply([token for token in ids if token not in tokenizer.end_ids])
    answer = split_thinking(text)[1]
    shipped = [syntax_of_response_template(tokenizer.response_template)] if tokenizer.response_template else []
    for syntax in (*SYNTAXES, *shipped):
        with suppress(ValueError):
            if syntax.read(answer, [_TRIAL_TOOL])[1] == [call]:
                return [syntax], f"rendered and parsed back: {answer.strip()}"
    raise ValueError(
        f"the chat template writes a call as {one_line(answer)}, which rlsys cannot parse back. Give the tokenizer a "
        "`response_template` for it, or read the calls in an env.fn"
    )
