"""`cluster.in_process`: a role's one worker inside the driver, where `breakpoint()` has the user's terminal."""

import asyncio
import inspect
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

import ray

from rlsys.cluster.actors import A
from rlsys.cluster.calls import result
from rlsys.cluster.monitor import Monitor
from rlsys.cluster.remote import Call, store
from rlsys.cluster.roles import Role, StartContext
from rlsys.cluster.work import Label, Limit
from rlsys.utils.waiting import DedicatedThread


class InProcessPool:
    """Serves what a `Pool` does for rewards and episodes, one call at a time and without a time limit."""

    size = 1

    def __init__(self, role: Role[A], context: StartContext, monitor: Monitor) -> None:
        self.role = role
        self.ready: dict[int, Any] = {}  # it has no actor that could be sent a call
        self.capacity = role.calls_at_once(context.config)
        self._actor = role.actor(f"{role.name} 0")
        self._context = replace(context, config=context.config.for_debugging())
        self._monitor = monitor
        self._thread = DedicatedThread()  # a reward may run an event loop of its own
        self._turn = asyncio.Lock()
        self._has_started = False

    async def started(self) -> None:
        if not self._has_started:
            await self._run(self.role.start(self._context))
            self._has_started = True
            self._monitor.ready(self.role.name, 1, 1)

    async def drain(self) -> None:
        async with self._turn:
            pass

    async def stop(self) -> None:
        if self.role.close and self._has_started:
            await cast(Any, self.role.close.method(self._actor))
        self._thread.close()

    async def call(self, call: Call[Any, Any], label: Label, limit: Limit | None = None, **_: Any) -> Any:
        with self._monitor.progress.waiting_for(label.at("this process")):
            return await self._run(call)

    async def produce(
        self, call: Call[Any, Any], objects: int, label: Label, rounds: int | None, claims: frozenset[Hashable]
    ) -> tuple[Any, list[Any]]:
        summary, *values = await self.call(call, label)
        return summary, list(map(store, values))

    async def _run(self, call: Call[Any, Any]) -> Any:
        arguments = [await result(own, self.role) if isinstance(own, ray.ObjectRef) else own for own in call.args]
        async with self._turn:
            if inspect.iscoroutinefunction(call.method):
                return await call.method(self._actor, *arguments, **call.kwargs)
            outcome = Future[Any]()
            outcome.set_running_or_notify_cancel()  # a thread cannot be called back

            def run() -> None:
                try:
                    outcome.set_result(call.method(self._actor, *arguments, **call.kwargs))
                except Exception as error:
                    outcome.set_exception(error)

            self._thread.start(run)
            return await asyncio.wrap_future(outcome)
