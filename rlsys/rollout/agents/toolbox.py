"""The tools of `env.tools`: plain functions, and those of MCP servers."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rlsys.errors import InputError
from rlsys.rollout.agents.environments import Reply
from rlsys.rollout.agents.mcp_servers import McpServer, ServerLost, is_mcp_server
from rlsys.rollout.agents.programs import Program
from rlsys.utils.functions import load_function
from rlsys.utils.redaction import redact
from rlsys.utils.waiting import awaited

_MOST_ERROR_CHARACTERS = 2000


class Toolbox:
    """Loads the functions and servers that `specs` name, and runs calls of them. Raises InputError where it cannot."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._servers: list[McpServer] = []
        self._tools: dict[str, Callable[[Mapping[str, Any]], str]] = {}
        self._described: list[Callable[..., Any] | dict[str, Any]] = []  # a function, or a server's schema
        for index, spec in enumerate(specs):
            key = f"env.tools[{index}]"
            tool = load_function(spec, key, also=is_mcp_server)
            if not is_mcp_server(tool):
                self._add(tool.__name__, partial(_call_function, tool), tool)
                continue
            self._servers.append(server := McpServer(tool))
            try:
                schemas = server.schemas()
            except ServerLost as error:
                raise InputError(f"{key}: {error}") from None
            for schema in schemas:
                name = schema["function"]["name"]
                self._add(name, partial(server.call, name), schema)

    def schemas(self) -> list[dict[str, Any]]:
        """Returns the tools as chat templates take them."""
        return [tool if isinstance(tool, dict) else _schema(tool) for tool in self._described]

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Returns a tool's result as text. A failed call is the policy's mistake, so it gets to read the error."""
        return self._tools[name](arguments) if name in self._tools else f"Error: there is no tool {name}"

    def close(self) -> None:
        """Disconnects from the servers."""
        for server in self._servers:
            server.close()

    def _add(self, name: str, call: Callable[[Mapping[str, Any]], str], described: Any) -> None:
        if name in self._tools:
            raise InputError(f"env.tools: two of them have the same name, {name}")
        self._tools[name] = call
        self._described.append(described)


class ToolsProgram(Program):
    """The `Program` that answers a turn's tool calls. Without a `shared` toolbox, it opens one of its own."""

    def __init__(self, specs: Sequence[str], shared: Toolbox | None) -> None:
        self._specs = specs
        self._toolbox = shared
        self._is_shared = shared is not None

    def start(self) -> None:
        self._toolbox = self._toolbox or Toolbox(self._specs)

    def step(self, message: Sequence[Mapping[str, Any]]) -> Reply:
        """Takes each call's name and arguments, and returns a message for each. Without any, the episode ends."""
        assert self._toolbox is not None
        results = [{"role": "tool", "name": call["name"], "content": self._toolbox.call(**call)} for call in message]
        return Reply(results or None)

    def close(self) -> None:
        if self._toolbox and not self._is_shared:
            self._toolbox.close()


def _call_function(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    try:
        result = awaited(function(**json.loads(json.dumps(arguments))))  # a copy, as rewards see them
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (Exception, SystemExit) as error:
        return f"Error: {type(error).__name__}: {redact(str(error))[:_MOST_ERROR_CHARACTERS]}"


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"env.tools: {function.__name__} needs type hints, and a docstring with `Args:`. {error}"
        ) from None
