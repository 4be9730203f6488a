"""Users' functions, named in the config as `file.py:function` or `module:function`, or given as objects."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlsys.errors import InputError
from rlsys.utils.given_objects import PREFIX, given_object
from rlsys.utils.redaction import redact
from rlsys.utils.text import one_line, printable

_LARGEST_FLOAT32 = 3.4e38
_MOST_TRACEBACK_CHARACTERS = 8000


def is_url(spec: str) -> bool:
    """Returns whether a spec is an HTTP or HTTPS address."""
    return spec.startswith(("http://", "https://"))


def is_function_spec(spec: str) -> bool:
    """Returns whether a spec has the form `file.py`, `file.py:function` or `module:function`."""
    source, name = split_spec(spec)
    return bool(source) and (name.isidentifier() or spec == source) and not is_url(spec)


def names_rows_function(path: str) -> bool:
    """Returns whether the `path` of some data is a function or an object, as against a file or a hub name."""
    is_module = is_function_spec(path) and "/" not in path and not Path(path).exists()
    return is_module or file_of(path) is not None


def split_spec(spec: str) -> tuple[str, str]:
    """Returns the file or module that a spec names, and the function. A bare `file.py` names no function."""
    source, _, name = spec.rpartition(":")
    return (spec, "") if spec.endswith(".py") and not is_url(spec) else (source, name)


def file_of(spec: str) -> Path | None:
    """Returns the Python file that a spec names, or None if it names none."""
    source = split_spec(spec)[0]
    return Path(source) if source.endswith(".py") else None


def load_function(
    spec: str, key: str, usual_names: Sequence[str] = (), also: Callable[[Any], bool] = callable
) -> Callable[..., Any]:
    """Returns the function of `spec`; of a bare file, the first of `usual_names`. Errors name the config `key`.

    It may be any other value for which `also` holds.
    """
    if spec.startswith(PREFIX):
        return given_object(spec, key)
    source, name = split_spec(spec)
    file = file_of(spec)
    if file is not None and not file.is_file():
        raise InputError(f"{key}: no file {file}")
    try:
        if file is None:
            extend_import_path(Path.cwd())
        module = importlib.import_module(source) if file is None else _import_file(file)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {one_line(str(error))}"
        raise InputError(f"{key}: importing {source} failed with {cause}") from error
    names = [name] if name else usual_names
    for candidate in names:
        function: Any = getattr(module, candidate, None)
        if callable(function) or also(function):
            return function
    hint = "" if name else f"; name one, as in {Path(source).name}:function"
    raise InputError(f"{key}: {source} has no function {' or '.join(map(repr, names)) or 'named'}{hint}")


def named_arguments(function: Callable[..., Any], available: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the available arguments that the function names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in available.items() if takes_any or name in parameters}


def describe_exception(error: BaseException) -> str:
    """Returns one short line with the exception, and where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    try:
        message = one_line(str(error))
    except Exception as unprintable:
        message = f"(its message raised {type(unprintable).__name__})"
    return f"raised {type(error).__name__}: {message} ({frame.filename}:{frame.lineno})"


def explain_exception(error: BaseException) -> tuple[str, str, str]:
    """Returns an exception as one line, as what all of the same cause have in common, and as its traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
    return describe_exception(error), kind, traceback_text(traceback.format_exception(error))


def traceback_text(lines: Iterable[str]) -> str:
    """Returns the end of a formatted traceback, safe to store and to show."""
    text = redact("".join(lines))[-_MOST_TRACEBACK_CHARACTERS:]
    return "\n".join(map(printable, text.splitlines()))


def is_reward(value: Any) -> bool:
    """Returns whether a value is one real number that float32 can hold: Python's, NumPy's or a tensor."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    try:
        return hasattr(value, "__float__") and not isinstance(value, str) and abs(float(value)) <= _LARGEST_FLOAT32
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def local_imports(start: Path, names: Iterable[str] | None = None) -> list[Path]:
    """Returns the Python file `start`, and then every file in its folder that it imports, directly or not.

    With `names`, `start` is a folder, and the search begins at its modules of these names. A package counts whole, also
    without an `__init__.py`; `modulefinder` would miss such files. Raises InputError for a syntax error in a file
    directly in the folder.
    """
    folder = start.parent if names is None else start
    pending = [start] if names is None else [file for name in names for file in _module_files(folder, name)]
    files = []
    while pending:
        if (file := pending.pop()) not in files:
            files.append(file)
            try:
                nodes = list(ast.walk(ast.parse(file.read_bytes())))
            except SyntaxError as error:
                if file.parent == folder:
                    raise InputError(f"{file}, line {error.lineno}: {error.msg}") from None
                continue  # a package may hold files that nothing imports
            modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
            for name in {module.partition(".")[0] for module in modules} - {"rlsys"}:
                pending += _module_files(folder, name)
    return files


def _module_files(folder: Path, name: str) -> list[Path]:
    return [*folder.glob(f"{name}.py"), *(folder / name).rglob("*.py")]


def _import_file(file: Path) -> ModuleType:
    # Named by path, so that a user's `rewards.py` or `math.py` hides no other module.
    name = f"rlsys_user_{hashlib.sha256(str(file.resolve()).encode()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    extend_import_path(file.parent)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def extend_import_path(*folders: str | Path) -> None:
    """Lets imports find modules in these folders, after all the others."""
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.append(folder)
