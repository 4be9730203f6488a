"""Posting JSON to a reward's server, with retries."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from rlsys.utils.text import one_line

FIRST_PAUSE = 0.5  # seconds; each is twice the last


async def post_json(url: str, body: Any, headers: Mapping[str, str], retries: int, silence: float | None = None) -> str:
    """Returns the text of the server's answer. Raises ConnectionError with the last cause if it gives none.

    It tries again after a connection error, 408, 429, 5xx or `silence` seconds without an answer, and no sooner than
    `Retry-After` says.
    """
    import aiohttp

    options: dict[str, Any] = {"headers": {"Content-Type": "application/json", **headers}, "data": json.dumps(body)}
    asked_pause = 0.0
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence)) as session:
        for attempt in range(retries + 1):
            if attempt:
                await asyncio.sleep(max(asked_pause, FIRST_PAUSE * 2 ** (attempt - 1)))
            try:
                async with session.post(url, allow_redirects=False, **options) as response:
                    text = await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = f"{type(error).__name__}: {error}"
                continue
            if response.status == 200:
                return text
            cause = f"status {response.status}: {one_line(text, 200)}"
            if response.status < 500 and response.status not in (408, 429):
                break
            asked_pause = _seconds(response.headers.get("Retry-After", ""))
    raise ConnectionError(f"the server gave no reward in {attempt + 1} tries; the last had {cause}")


def _seconds(retry_after: str) -> float:
    """Returns the pause that the header asks for, in seconds or as a date; 0 if it is neither."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    return 0.0
