"""OpenAI's format of chat completions."""

import json
import time
import uuid

from rlsys.rollout.agents.endpoint.chat import (
    MODEL,
    ApiError,
    ChatReply,
    ChatRequest,
    Json,
    checked,
    tool_call,
    unsupported,
    written,
)

_OWN = ("messages", "max_tokens", "max_completion_tokens", "stop", "n", "logprobs", "response_format")


class ChatCompletion:
    """One exchange at /chat/completions. It reads the `body` into `request`, and raises ApiError where it cannot."""

    def __init__(self, body: Json) -> None:
        self.request = request = ChatRequest()
        request.read_shared(body, _OWN)
        if body.get("n", 1) != 1:
            raise unsupported("n", "make a call for each reply")
        if body.get("logprobs"):
            raise unsupported("logprobs", "rlsys keeps them for training")
        if body.get("response_format", {"type": "text"}) != {"type": "text"}:
            raise unsupported("response_format", "constrained sampling would bias training, so ask in the prompt")
        request.read_limit(body, "max_tokens")
        request.read_limit(body, "max_completion_tokens")
        request.read_stop(body.get("stop", []))
        for index, message in enumerate(checked(body.get("messages"), list, "messages")):
            self._read_message(checked(message, dict, f"messages[{index}]"), f"messages[{index}]")
        self._streams_usage = checked(body.get("stream_options", {}), dict, "stream_options").get("include_usage")
        self._header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}

    def whole(self, reply: ChatReply) -> Json:
        """Returns the body of an answer that is not streamed."""
        choice = {"index": 0, "message": _message(reply), "logprobs": None, "finish_reason": _finish_reason(reply)}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self) -> str:
        """Returns the events of a stream that come before the reply is sampled."""
        return self._chunk({"role": "assistant", "content": ""})

    def events(self, reply: ChatReply) -> str:
        """Returns the rest of the stream."""
        delta = {key: value for key, value in _message(reply).items() if key != "role"}
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        usage = self._event({"choices": [], "usage": _usage(reply)}) if self._streams_usage else ""
        return self._chunk(delta) + self._chunk({}, _finish_reason(reply)) + usage + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        """Returns the event that ends a stream with an error."""
        return f"data: {json.dumps(error.body)}\n\n"

    def _read_message(self, given: Json, param: str) -> None:
        if given.get("role") == "tool":
            self.request.add_result(given.get("tool_call_id"), given.get("content"), param)
            return
        message = self.request.add_message(given.get("role"), given.get("content"), param)
        if thinking := given.get("reasoning_content"):
            message["reasoning_content"] = checked(thinking, str, f"{param}.reasoning_content")
        param += ".tool_calls"
        for call in checked(given.get("tool_calls") or [], list, param):
            function = checked(checked(call, dict, param).get("function"), dict, f"{param}.function")
            message.setdefault("tool_calls", []).append(tool_call(call.get("id"), function, param))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def _event(self, fields: Json) -> str:
        return f"data: {json.dumps(self._header | {'object': 'chat.completion.chunk'} | fields)}\n\n"


def _message(reply: ChatReply) -> Json:
    message = dict(reply.message)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": written(call["function"])} for call in calls]
        message["content"] = message["content"] or None
    return message


def _finish_reason(reply: ChatReply) -> str:
    if reply.is_cut_off:
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _usage(reply: ChatReply) -> Json:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
