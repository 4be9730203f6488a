"""A reward behind a URL, in OpenRLHF's protocol."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlsys.rewards.http import post_json


class Server:
    """A reward function that posts completions to a URL."""

    def __init__(self, url: str) -> None:
        self._url = url

    async def __call__(
        self,
        queries: Sequence[str],
        prompts: Sequence[str],
        labels: Sequence[Any],
        headers: Mapping[str, str] | None = None,
        retries: int = 5,
    ) -> Any:
        body = {"query": queries, "prompts": prompts, "labels": labels}
        return json.loads(await post_json(self._url, body, headers or {}, retries))
