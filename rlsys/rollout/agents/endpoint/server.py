"""The HTTP server. It listens on loopback, and a request's key says which episode it belongs to."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web

from rlsys.rollout.agents.agent_episode import AgentEpisode
from rlsys.rollout.agents.endpoint.chat import MODEL, ApiError, Json, checked
from rlsys.rollout.agents.endpoint.completions import ChatCompletion
from rlsys.rollout.agents.endpoint.responses import ModelResponse
from rlsys.rollout.agents.keys import new_key
from rlsys.utils.redaction import redact
from rlsys.utils.text import well_formed

MOST_BODY_BYTES = 32 << 20
_BACKLOG = 4096  # all the episodes of a step connect at once
_MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlsys"}
_NO_RETRY = {"x-should-retry": "false"}  # which OpenAI's clients obey


class Endpoint:
    """Serves the policy to the agents of one process, from `start` on."""

    base_url: str

    def __init__(self) -> None:
        self._episodes: dict[str, AgentEpisode] = {}  # by key
        application = web.Application(client_max_size=MOST_BODY_BYTES, middlewares=[_errors_as_openai])
        application.add_routes(
            [
                web.post("/v1/chat/completions", partial(self._exchange, ChatCompletion)),
                web.post("/v1/responses", partial(self._exchange, ModelResponse)),
                web.get("/v1/models", self._models),
                web.get(f"/v1/models/{MODEL}", self._model),
            ]
        )
        # A handler is cancelled when its client hangs up, which takes its reply out of the episode.
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def start(self) -> None:
        """Listens on a free port of the loopback address."""
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
        self.base_url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        """Stops listening."""
        await self._runner.cleanup()

    @contextmanager
    def serving(self, episode: AgentEpisode) -> Iterator[str]:
        """Yields a new key, which reaches `episode` during the block."""
        key = new_key()
        self._episodes[key] = episode
        try:
            yield key
        finally:
            del self._episodes[key]

    async def _models(self, request: web.Request) -> web.Response:
        self._episode_of(request)
        return web.json_response({"object": "list", "data": [_MODEL_CARD]})

    async def _model(self, request: web.Request) -> web.Response:
        self._episode_of(request)
        return web.json_response(_MODEL_CARD)

    async def _exchange(
        self, api_format: type[ChatCompletion | ModelResponse], request: web.Request
    ) -> web.StreamResponse:
        episode = self._episode_of(request)
        try:
            body = await _read_body(request)
        except web.HTTPRequestEntityTooLarge:
            episode.is_out_of_room = True
            message = f"The request is over the limit of {MOST_BODY_BYTES >> 20} MiB."
            raise ApiError(message, "request_too_large", status=413) from None
        exchange = api_format(body)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's clients mark one
        with episode.attempt(exchange.request, is_retry=is_retry) as attempt:
            if not exchange.request.stream:
                response = web.json_response(exchange.whole(await episode.reply(attempt)))
                await response.prepare(request)
                await response.write_eof()
                return response
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
            await stream.prepare(request)
            await stream.write(exchange.opening().encode())
            # In one piece, so that an agent has either the whole reply or none of it.
            try:
                rest = exchange.events(await episode.reply(attempt))
            except ApiError as error:
                rest = exchange.failure(error)
            await stream.write_eof(rest.encode())
            return stream

    def _episode_of(self, request: web.Request) -> AgentEpisode:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._episodes:
            raise ApiError("The API key is wrong, or its episode has ended.", "invalid_api_key", status=401)
        return self._episodes[key]


async def _read_body(request: web.Request) -> Json:
    """Returns the parameters that are not null, with no secret and no half of a surrogate pair in any text."""
    content = await request.read()
    try:
        body = redact(json.loads(well_formed(json.dumps(json.loads(content), ensure_ascii=False))))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON: {error}", "invalid_json") from None
    return {name: value for name, value in checked(body, dict, "body").items() if value is not None}


@web.middleware
async def _errors_as_openai(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
    try:
        with suppress(ConnectionError):  # the client has hung up, and will read nothing
            return await handler(request)
        return web.Response(status=499)
    except web.HTTPException as missing:
        known = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        error = ApiError(
            f"Unknown request URL {request.path:.80}. rlsys serves {known}.", "unknown_url", status=missing.status
        )
    except ApiError as refusal:
        error = refusal
    return web.json_response(error.body, status=error.status, headers=_NO_RETRY)
