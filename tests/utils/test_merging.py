import asyncio

import pytest

from rlsys.utils.merging import Merger


def test_items_that_wait_share_a_call_and_its_error_and_no_call_outlives_its_callers():
    calls = []

    async def process(items):
        calls.append(items)
        await asyncio.sleep(600 if items == [-1] else 0.01)
        return [1 / item for item in items]

    async def run():
        merger = Merger(process, size=3, most_calls=lambda: 1)
        first = asyncio.ensure_future(merger.result(1))
        await asyncio.sleep(0.001)
        results = await asyncio.gather(first, *map(merger.result, [2, 4, 8, 0, 5]), return_exceptions=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(merger.result(-1), 0.01)
        return results, await merger.result(10)

    results, last = asyncio.run(run())
    assert calls == [[1], [2, 4, 8], [0, 5], [-1], [10]] and results[:4] == [1, 0.5, 0.25, 0.125] and last == 0.1
    assert all(isinstance(error, ZeroDivisionError) for error in results[4:])
