"""Functions and data that a job is given as Python objects. They travel beside its config, which holds their names."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

from rlsys.errors import InputError

PREFIX = "<python>:"  # of an object's name. What follows is an identifier, so that it reads as `module:function`

_objects: dict[str, Any] = {}  # of the job that this process works for
_pickled: dict[str, bytes] = {}  # its functions, as other processes get them


class GivenObjects:
    """A job's objects by name. A copy shares them, and a pickled one has none."""

    def __init__(self, earlier: "GivenObjects | None" = None) -> None:
        self.by_name: dict[str, Any] = dict(earlier.by_name) if earlier else {}
        self.functions: dict[str, str] = dict(earlier.functions) if earlier else {}  # that workers run, with their keys

    def add(self, value: Any, key: str, *, is_data: bool) -> str:
        """Takes the `value` that was given for a config `key`, and returns the name that stands for it there."""
        described = getattr(value, "func", value)
        stem = getattr(described, "__name__", "rows" if is_data else type(described).__name__)
        stem = "function" if stem == "<lambda>" else re.sub(r"\W|^(?=\d)", "_", stem)
        names = (PREFIX + stem + f"_{number}" * (number > 1) for number in range(1, len(self.by_name) + 2))
        name = next(name for name in names if self.by_name.get(name, value) is value)
        self.by_name[name] = value
        if not is_data:
            self.functions[name] = key
        return name

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Lets `given_object` find them within the block. Raises InputError for a function that cannot be sent."""
        import cloudpickle

        try:
            _objects.update(self.by_name)
            for name, key in self.functions.items():
                try:
                    _pickled[name] = cloudpickle.dumps(self.by_name[name])
                except Exception as error:
                    raise InputError(
                        f"{key}: workers get a copy of this function and of all that it uses, and that fails with "
                        f"{type(error).__name__}: {error}. Open clients and files inside the function"
                    ) from None
            yield
        finally:
            _objects.clear()
            _pickled.clear()

    def __deepcopy__(self, _: object) -> "GivenObjects":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenObjects, ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GivenObjects) and self.by_name.keys() == other.by_name.keys()


def given_object(name: str, key: str) -> Any:
    """Returns the object of that `name`. Raises InputError, with the config `key`, if this job was not given it."""
    if name not in _objects and name in _pickled:
        import cloudpickle

        try:
            _objects[name] = cloudpickle.loads(_pickled[name])  # from the driver, and never from a file
        except Exception as error:
            raise InputError(f"{key}: a worker cannot rebuild {name}: {type(error).__name__}: {error}") from None
    if name not in _objects:
        raise InputError(f"{key}: {name} was an object in a Python program; give it to `rlsys.train` again")
    return _objects[name]


def pickled_functions() -> dict[str, bytes]:
    """Returns what another process of this job must `receive_functions`."""
    return dict(_pickled)


def receive_functions(pickled: Mapping[str, bytes]) -> None:
    """Takes the job's functions, each of which is rebuilt when it is first needed."""
    _pickled.update(pickled)


def function_digest(name: str) -> str:
    """Returns a digest of a given function's code, and of the numbers and texts that it has captured."""
    function = _objects.get(name)
    captured = []
    if isinstance(function, partial):
        captured += [*function.args, *function.keywords.values()]
        function = function.func
    if not inspect.isfunction(function):  # a class, or an object that can be called
        owner = function if inspect.isclass(function) else type(function)
        codes = [_spelled(method.__code__) for method in vars(owner).values() if inspect.isfunction(method)]
    else:
        codes = [_spelled(function.__code__)]
        variables = inspect.getclosurevars(function)
        captured += [*(function.__defaults__ or ()), *variables.nonlocals.values(), *variables.globals.values()]
    plain = [value for value in captured if isinstance(value, int | float | str)]
    return hashlib.sha256(repr([codes, plain]).encode()).hexdigest()[:16]


def _spelled(code: CodeType) -> list[Any]:
    """Returns what a function's code does, without its file and lines, which change with a notebook's cells."""
    constants = [
        _spelled(value)
        if isinstance(value, CodeType)
        else sorted(map(repr, value))
        if type(value) is frozenset
        else value
        for value in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]
