"""Typed calls to actors, and Ray's object store. Ray's own handles take any arguments, so only this file holds them.

    call = remote_call(RolloutActor.generate, requests, params)

mypy checks the arguments here, the actor's class where the call is sent, and the result where it is used.
"""

import uuid
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

import ray

from rlsys.trajectory import Ref

A = TypeVar("A")  # an actor's class
P = ParamSpec("P")
T = TypeVar("T")
A_contra = TypeVar("A_contra", contravariant=True)
T_co = TypeVar("T_co", covariant=True)

_step = ContextVar[int | None]("step", default=None)


@dataclass(frozen=True)
class Call(Generic[A_contra, T_co]):
    """An actor's method with its arguments, which any actor of that class can be sent. `remote_call` makes one."""

    method: Callable[Concatenate[A_contra, ...], T_co]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    step: int | None

    @property
    def task_name(self) -> str:
        """What Ray's dashboard calls it."""
        return self.method.__qualname__ if self.step is None else f"step {self.step}: {self.method.__qualname__}"


@contextmanager
def for_step(step: int) -> Iterator[None]:
    """Labels with `step` the calls that are made in the block, and in the asyncio tasks that it starts."""
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


@overload
def remote_call(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> Call[A, T]: ...


@overload
def remote_call(method: Callable[Concatenate[A, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Call[A, T]: ...


def remote_call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any, Any]:
    """Returns a call of `method`, plain or async, with these arguments, and does not send it yet."""
    return Call(method, args, kwargs, _step.get())


class ActorHandle(Generic[A]):
    """A running actor, as the driver holds it."""

    def __init__(self, actor_class: type[A], run: str, name: str, **options: Any) -> None:
        """Creates the actor `name` of the run with the name `run`. `options` are Ray's."""
        remote_class: Any = ray.remote(actor_class)
        # In a namespace of its own, since the actor that it replaces may still have the name.
        self._handle = remote_class.options(name=f"{run}: {name}", namespace=uuid.uuid4().hex, **options).remote(name)

    def send(self, call: Call[A, T]) -> Ref[T]:
        """Starts a call, and returns a reference to its result."""
        return self.send_split(call, 1)[0]

    def send_split(self, call: Call[A, Any], count: int) -> list[Ref[Any]]:
        """Starts a call that returns or yields `count` values, and returns a reference to each."""
        method = getattr(self._handle, call.method.__name__).options(name=call.task_name, num_returns=count)
        returned = method.remote(*call.args, **call.kwargs)
        return returned if count > 1 else [returned]

    def send_unlisted(self, call: Call[A, T]) -> Ref[T]:
        """Does as `send`, for calls that are so many that they would drown all others in the dashboard."""
        method = getattr(self._handle, call.method.__name__).options(enable_task_events=False)
        return method.remote(*call.args, **call.kwargs)

    def ping(self) -> Ref[bool]:
        """Returns a reference that resolves once the actor answers, and fails if it is dead."""
        return self._handle.__ray_ready__.remote()

    def kill(self) -> None:
        """Ends the actor's process at once."""
        ray.kill(self._handle)


def store(value: T) -> Ref[T]:
    """Puts a value in the object store, and returns its reference."""
    return cast(Ref[T], ray.put(value))


def fetch(ref: Ref[T]) -> T:
    """Returns a stored value. It blocks, so it is for actors; the driver awaits `calls.result`."""
    return fetch_all([ref])[0]


def fetch_all(refs: Iterable[Ref[T]]) -> list[T]:
    """Returns stored values, which it fetches at once from all the nodes that hold some."""
    return ray.get(cast(list[ray.ObjectRef], list(refs)))


def fetched_on_arrival(ref: Ref[T]) -> T:
    """Lets a reference stand for a whole argument of a call: Ray puts the value in its place before the method runs."""
    return cast(T, ref)
