"""Tools from servers of the `mcp` package."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from rlsys import InputError
from rlsys.rollout.agents.mcp_servers import ServerLost
from rlsys.rollout.agents.toolbox import Toolbox
from tests import chats
from tests.nodes import until

SERVER = """
import os, sys
from mcp import StdioServerParameters
from mcp.server import MCPServer
inside = MCPServer("sums")
child = StdioServerParameters(command=sys.executable, args=[__file__])

@inside.tool()
def add(a: int, b: int) -> int:
    "Adds."
    if a < 0:
        os._exit(1)
    return a + b

if __name__ == "__main__":
    inside.run(*sys.argv[1:2], **({"port": int(sys.argv[2])} if sys.argv[2:] else {}))
"""


def calling(arguments):
    return [f'<tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call><|im_end|>', "5<|im_end|>"]


@pytest.fixture
def tools(request, tmp_path):
    """The spec of a server's tools. It runs in the worker, as its child, or behind a URL."""
    (tmp_path / "sums.py").write_text(SERVER)
    if request.param != "url":
        yield f"{tmp_path}/sums.py:{request.param}"
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "remote.py").write_text(f"url = 'http://127.0.0.1:{port}/mcp'")
    with subprocess.Popen([sys.executable, tmp_path / "sums.py", "streamable-http", str(port)]) as server:
        try:
            until(lambda: any(link.status == "LISTEN" for link in psutil.Process(server.pid).net_connections()))
            yield f"{tmp_path}/remote.py:url"
        finally:
            server.kill()


@pytest.mark.parametrize("tools", ["inside", "child", "url"], indirect=True)
def test_tools_come_from_a_server(configure_chat, monkeypatch, tools):
    before = set(psutil.Process().children())
    config = configure_chat({"prompt": "2 + 3?", "answer": "5"}, "data.as_chat=true", f"env.tools=['{tools}']")
    played = chats.Played(config, monkeypatch, calling('{"a": 2, "b": 3}'), calling('{"a": 2}'))
    right, wrong = (trajectory.turns[1] for trajectory in played.group.trajectories)
    assert right == {"role": "tool", "name": "add", "content": "5"} and wrong["content"].startswith("Error: ")
    assert '"name": "add", "description": "Adds."' in played.texts()[0]
    assert set(psutil.Process().children()) <= before  # not even a zombie; one of an earlier test may have gone


@pytest.mark.parametrize("tools", ["child"], indirect=True)
def test_a_lost_server_is_no_error_for_the_policy_and_is_started_again(tools):
    with closing(Toolbox([tools])) as toolbox:
        assert toolbox.call("add", {"a": json.loads("[" * 300 + "]" * 300), "b": 0}).startswith("Error: ")
        with pytest.raises(ServerLost, match="in a call of add"):
            toolbox.call("add", {"a": -1, "b": 0})
        assert toolbox.call("add", {"a": 1, "b": 1}) == "2"


def test_a_server_that_does_not_start_is_named(tmp_path):
    (tmp_path / "none.py").write_text("import mcp\nserver = mcp.StdioServerParameters(command='/no/such/program')")
    with pytest.raises(InputError, match=r"env.tools\[0\]: cannot connect to the MCP server: .*no/such/program"):
        Toolbox([f"{tmp_path}/none.py:server"])
