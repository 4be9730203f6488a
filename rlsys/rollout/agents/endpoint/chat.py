"""A request and its reply apart from their format, and the errors in OpenAI's shape."""

import base64
import binascii
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlsys.model.tree.prefix_tree import content_key
from rlsys.trajectory import Messages, Picture

MODEL = "policy"
Json = dict[str, Any]

_MOST_STOPS = 16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# They change nothing in a reply.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
# With another value than these, each would draw the reply from another distribution than the one that is trained.
_OVERRIDDEN = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "min_p": 0}
_OVERRIDDEN |= {"seed": None, "parallel_tool_calls": True, "reasoning_effort": None, "verbosity": None}
SAMPLING = ("temperature", "top_p", "top_k")  # overridden where they differ from the job's
_SHARED = {"model", "stream", "tools", "tool_choice", "chat_template_kwargs", *_WITHOUT_EFFECT, *_OVERRIDDEN, *SAMPLING}


class ApiError(Exception):
    """A refusal, with its HTTP status and the fields of OpenAI's error object."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unsupported(param: str, why: str) -> ApiError:
    """Returns the error for a valid request that rlsys does not serve."""
    return ApiError(f"{param} is not supported: {why}.", "unsupported_parameter", param)


def checked(value: Any, kind: Any, param: str) -> Any:
    """Returns `value` if it is of this kind. Raises ApiError."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ApiError(f"Invalid type for '{param}': got {json.dumps(value)[:80]}.", "invalid_type", param)
    return value


@dataclass
class ChatRequest:
    """What an agent asks of the policy, with messages and tools as chat templates take them."""

    messages: Messages = field(default_factory=list)
    pictures: dict[int, Picture] = field(default_factory=dict)  # by the `key` of their parts in the messages
    tools: list[Json] = field(default_factory=list)
    may_call_tools: bool = True  # if not, a call comes back as text
    template_args: Json = field(default_factory=dict)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    stream: bool = False
    sampling: Json = field(default_factory=dict)  # what it asks of SAMPLING
    overridden: list[str] = field(default_factory=list)  # the other parameters that it does not get

    def read_shared(self, body: Json, own: Collection[str]) -> None:
        """Reads the parameters that both formats have. Raises ApiError for any that is neither that nor its `own`."""
        if unknown := [name for name in body if name not in _SHARED and name not in own]:
            raise unsupported(unknown[0], "see docs/agents.md for what the endpoint takes")
        self.stream = checked(body.get("stream", False), bool, "stream")
        self.template_args = checked(body.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
        self.sampling = {name: body[name] for name in SAMPLING if name in body}
        self.overridden += [name for name, usual in _OVERRIDDEN.items() if body.get(name, usual) != usual]
        self.overridden += ["model"] if body.get("model", MODEL) != MODEL else []
        choice = body.get("tool_choice", "auto")
        self.overridden += ["tool_choice"] if choice not in ("auto", "none") else []
        self.may_call_tools = choice != "none"
        self.tools = [_tool(tool) for tool in checked(body.get("tools", []), list, "tools")]

    def read_limit(self, body: Json, param: str) -> None:
        """Reads a limit on the reply's tokens, if there is one."""
        if param in body:
            self.max_tokens = checked(body[param], int, param)
            if body[param] < 1:
                raise ApiError(f"Invalid '{param}': it must be at least 1.", "integer_below_min_value", param)

    def read_stop(self, stop: Any) -> None:
        """Reads a stop string, or a list of them."""
        self.stop = [checked(text, str, "stop") for text in (stop if isinstance(stop, list) else [stop])]
        if "" in self.stop or len(self.stop) > _MOST_STOPS:
            raise ApiError(f"Invalid 'stop': up to {_MOST_STOPS} strings, and none empty.", "invalid_value", "stop")

    def add_message(self, role: Any, content: Any, param: str) -> Json:
        """Appends a message, and returns it. Its content is text, or a list of parts if it holds an image."""
        if checked(role, str, f"{param}.role") not in _ROLES:
            raise ApiError(f"Invalid role {role[:80]!r}: use one of {', '.join(_ROLES)}.", "invalid_value", param)
        if checked(content, str | list | None, f"{param}.content") is None or isinstance(content, str):
            content = content or ""
        else:
            content = [self._part(part, f"{param}.content") for part in content]
            if all(part["type"] == "text" for part in content):
                content = "".join(part["text"] for part in content)
        self.messages.append({"role": _ROLES[role], "content": content})
        return self.messages[-1]

    def add_result(self, call_id: Any, content: Any, param: str) -> None:
        """Appends a tool's result, with the name that some chat templates want."""
        calls = (call for message in reversed(self.messages) for call in message.get("tool_calls", ()))
        call = next((call for call in calls if call["id"] == call_id), None)
        if call is None:
            raise ApiError("A tool's result must answer a call in an earlier message.", "invalid_value", param)
        self.add_message("tool", content, param).update(tool_call_id=call_id, name=call["function"]["name"])

    def _part(self, part: Any, param: str) -> Json:
        kind = checked(part, dict, param).get("type")
        if kind in _TEXT_PARTS:
            return {"type": "text", "text": checked(part.get("text"), str, f"{param}.text")}
        if kind not in ("image_url", "input_image"):
            raise unsupported(param, f"a part must be a text or an image, not {kind!r:.80}")
        url = part.get("image_url")
        url = checked(url.get("url") if isinstance(url, dict) else url, str, f"{param}.image_url")
        if not url.startswith("data:"):
            raise unsupported(param, "images are not downloaded, so send a data: URL")
        try:
            content = base64.b64decode("".join(url.partition(",")[2].split()), validate=True)
        except (binascii.Error, ValueError):
            raise ApiError("An image's bytes are not base64.", "invalid_base64", param) from None
        key = content_key(content)
        self.pictures[key] = Picture(key, content)
        return {"type": "image", "key": key}


@dataclass(frozen=True)
class ChatReply:
    """The policy's reply."""

    message: Json  # with `content`, and where it has them `reasoning_content` and `tool_calls`
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


def tool_call(call_id: Any, function: Mapping[str, Any], param: str) -> Json:
    """Returns a call from a history, with its arguments parsed. Raises ApiError."""
    try:
        arguments = json.loads(checked(function.get("arguments") or "{}", str, f"{param}.arguments"))
    except ValueError:
        raise ApiError("The arguments of a tool call are not JSON.", "invalid_value", param) from None
    named = {"name": checked(function.get("name"), str, f"{param}.name"), "arguments": arguments}
    return {"type": "function", "id": checked(call_id, str, f"{param}.id"), "function": named}


def written(function: Mapping[str, Any]) -> Json:
    """Returns a call's name and its arguments as JSON text, which is how the API gives them."""
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _tool(tool: Any) -> Json:
    """Chat completions nest the function, and responses do not."""
    if checked(tool, dict, "tools").get("type") != "function":
        raise unsupported("tools", f"a tool must be a function, not {tool.get('type')!r:.80}")
    function = checked(tool.get("function", tool), dict, "tools.function")
    described = {
        "name": checked(function.get("name"), str, "tools.function.name"),
        "description": checked(function.get("description") or "", str, "tools.function.description"),
        "parameters": checked(function.get("parameters") or {}, dict, "tools.function.parameters"),
    }
    return {"type": "function", "function": described}
