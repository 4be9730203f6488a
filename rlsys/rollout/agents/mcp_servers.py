"""Tools that an MCP server offers."""

import asyncio
import json
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from rlsys.utils.functions import is_url
from rlsys.utils.imports import import_extra
from rlsys.utils.text import one_line
from rlsys.utils.waiting import in_thread

T = TypeVar("T")

_CONNECT_SECONDS = 120.0
_MOST_ERROR_CHARACTERS = 2000


class ServerLost(ConnectionError):
    """An MCP server cannot be reached. That is no mistake of the policy's."""


def is_mcp_server(value: Any) -> bool:
    """Returns whether a value is a URL, an `mcp.StdioServerParameters`, or a server of the `mcp` package."""
    if isinstance(value, str):
        return is_url(value)
    mcp = sys.modules.get("mcp")  # whoever made one has imported it
    return mcp is not None and isinstance(value, mcp.StdioServerParameters | mcp.server.MCPServer | mcp.server.Server)


class _Connection:
    """A client that stays open on a thread of its own, until it is closed or lost."""

    def __init__(self, server: Any) -> None:
        self._opened = Future[Any]()
        self.ended = in_thread(lambda: asyncio.run(self._stay_open(server)))
        wait([self._opened, self.ended], _CONNECT_SECONDS, "FIRST_COMPLETED")
        if not self._opened.done():
            cause = _innermost(self.ended.exception()) if self.ended.done() else f"no answer in {_CONNECT_SECONDS:g} s"
            raise ServerLost(f"cannot connect to the MCP server: {one_line(str(cause))}")

    def run(self, request: Callable[[Any], Awaitable[T]]) -> T:
        """Returns the result of a `request`, which takes the client."""

        async def send() -> T:
            return await request(self._opened.result())

        return asyncio.run_coroutine_threadsafe(send(), self._loop).result()

    def close(self) -> None:
        """Disconnects, which ends a server that the client has started."""
        if not self.ended.done():
            self._loop.call_soon_threadsafe(self._closing.set)
            wait([self.ended], _CONNECT_SECONDS)

    async def _stay_open(self, server: Any) -> None:
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        async with import_extra("mcp", "mcp").Client(server) as client:
            self._opened.set_result(client)
            await self._closing.wait()


class McpServer:
    """One server, which any thread may call. It connects when it is first needed, and again after a loss."""

    def __init__(self, server: Any) -> None:
        self._mcp = import_extra("mcp", "mcp")
        self._server = server
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    def schemas(self) -> list[dict[str, Any]]:
        """Returns the server's tools, as chat templates take them. Raises ServerLost."""

        async def list_all(client: Any) -> list[Any]:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            return [tool for page in pages for tool in page.tools]

        functions = (
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in self._connect().run(list_all)
        )
        return [{"type": "function", "function": function} for function in functions]

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Returns a tool's result, or its error, as text. Raises ServerLost."""
        connection = self._connect()
        try:
            result = connection.run(lambda client: client.call_tool(name, dict(arguments)))
        except Exception as error:
            is_closed = isinstance(error, self._mcp.MCPError) and error.code == self._mcp.types.CONNECTION_CLOSED
            if not (is_closed or connection.ended.done()):
                return f"Error: {one_line(str(error), _MOST_ERROR_CHARACTERS)}"
            self._disconnect(connection)
            raise ServerLost(f"lost the MCP server, in a call of {name}: {error}") from error
        parts = [part.text if part.type == "text" else f"[{part.type}]" for part in result.content]
        text = "\n".join(parts) if parts or result.structured_content is None else json.dumps(result.structured_content)
        return f"Error: {text}" if result.is_error else text

    def close(self) -> None:
        """Disconnects until the next call."""
        self._disconnect(self._connection)

    def _connect(self) -> _Connection:
        with self._lock:
            if self._connection is None or self._connection.ended.done():
                self._connection = _Connection(self._server)
            return self._connection

    def _disconnect(self, connection: _Connection | None) -> None:
        with self._lock:
            if connection is not None and connection is self._connection:
                self._connection = None
                connection.close()


def _innermost(error: BaseException | None) -> BaseException | None:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
