"""OpenAI's format of responses, as far as an agent needs it that sends its whole history with each call."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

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

_OWN = ("input", "instructions", "max_output_tokens", "include", "text", "reasoning", "truncation")
_STATEFUL = ("previous_response_id", "conversation")


class ModelResponse:
    """One exchange at /responses. It reads the `body` into `request`, and raises ApiError where it cannot."""

    def __init__(self, body: Json) -> None:
        if stateful := [name for name in _STATEFUL if name in body]:
            raise unsupported(stateful[0], "send the whole history in `input`")
        self.request = request = ChatRequest()
        request.read_shared(body, _OWN)
        if checked(body.get("text", {}), dict, "text").get("format", {"type": "text"}) != {"type": "text"}:
            raise unsupported("text.format", "constrained sampling would bias training, so ask in the prompt")
        if body.get("truncation", "disabled") != "disabled":
            raise unsupported("truncation", "rlsys never cuts a prompt")
        request.overridden += ["reasoning"] if body.get("reasoning") else []
        request.read_limit(body, "max_output_tokens")
        if body.get("instructions"):
            request.add_message("system", body["instructions"], "instructions")
        items = checked(body.get("input"), str | list, "input")
        self._is_in_reply = False  # whether the last item was one of the several that make up an assistant's message
        for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
            self._read_item(checked(item, dict, f"input[{index}]"), f"input[{index}]")
        self._id = uuid.uuid4().hex
        self._response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": body.get("tools", []),
        }
        self._numbers = itertools.count()

    def whole(self, reply: ChatReply) -> Json:
        """Returns the body of an answer that is not streamed."""
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        ending: Json = {"status": "completed"}
        if reply.is_cut_off:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response | ending | {"output": list(self._output(reply.message)), "usage": usage}

    def opening(self) -> str:
        """Returns the events of a stream that come before the reply is sampled."""
        return self._event("response.created", response=self._response)

    def events(self, reply: ChatReply) -> str:
        """Returns the rest of the stream."""
        response = self.whole(reply)
        events = [event for index, item in enumerate(response["output"]) for event in self._item_events(index, item)]
        return "".join(events) + self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        """Returns the event that ends a stream with an error."""
        return self._event("error", code=error.code, message=str(error), param=None, **error.body)

    def _read_item(self, item: Json, param: str) -> None:
        kind = item.get("type", "message")
        request = self.request
        if kind == "reasoning":
            parts = checked(item.get("content") or [], list, f"{param}.content")
            thinking = "".join(checked(checked(part, dict, param).get("text"), str, param) for part in parts)
            request.add_message("assistant", "", param)["reasoning_content"] = thinking
        elif kind == "function_call":
            message = request.messages[-1] if self._is_in_reply else request.add_message("assistant", "", param)
            message.setdefault("tool_calls", []).append(tool_call(item.get("call_id"), item, param))
        elif kind == "function_call_output":
            request.add_result(item.get("call_id"), item.get("output"), param)
        elif kind == "message":
            only_thought = self._is_in_reply and not request.messages[-1]["content"]
            message = request.add_message(item.get("role"), item.get("content"), param)
            if only_thought and message["role"] == "assistant":
                request.messages[-2:] = [request.messages[-2] | message]
        else:
            raise unsupported(param, f"an item must be a message, reasoning, a call or its output, not {kind!r:.80}")
        self._is_in_reply = request.messages[-1]["role"] == "assistant"

    def _output(self, message: Json) -> Iterator[Json]:
        calls = message.get("tool_calls", ())
        done = {"status": "completed"}
        if thinking := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thinking}]
            yield {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "content": content}
        if message["content"] or not calls:
            content = [{"type": "output_text", "text": message["content"], "annotations": []}]
            yield {"type": "message", "id": f"msg_{self._id}", "role": "assistant", "content": content, **done}
        for call in calls:
            ids = {"id": f"fc_{self._id}_{call['id']}", "call_id": call["id"]}
            yield {"type": "function_call", **ids, **written(call["function"]), **done}

    def _item_events(self, index: int, item: Json) -> Iterator[str]:
        place = {"output_index": index, "item_id": item["id"]}
        emptied: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield self._event("response.output_item.added", output_index=index, item=item | emptied)
        if item["type"] == "function_call":
            yield self._event("response.function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event(
                "response.function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
        elif item["type"] == "message":
            (part,) = item["content"]
            place["content_index"] = 0
            yield self._event("response.content_part.added", **place, part=part | {"text": ""})
            yield self._event("response.output_text.delta", **place, delta=part["text"], logprobs=[])
            yield self._event("response.output_text.done", **place, text=part["text"], logprobs=[])
            yield self._event("response.content_part.done", **place, part=part)
        yield self._event("response.output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        data = json.dumps({"type": kind, "sequence_number": next(self._numbers), **fields})
        return f"event: {kind}\ndata: {data}\n\n"
