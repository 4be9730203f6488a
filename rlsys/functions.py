"""Users' functions, named in the config as `file.py:function` or `module:function`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlsys.errors import InputError


def is_url(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def is_function_spec(spec: str) -> bool:
    source, _, name = spec.rpartition(":")
    return bool(source) and name.isidentifier() and not is_url(spec)


def file_of(spec: str) -> Path | None:
    """The file that a spec names, if it names one."""
    source = spec.rpartition(":")[0]
    return Path(source) if source.endswith(".py") else None


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the config key that holds `spec`, for messages."""
    source, _, name = spec.rpartition(":")
    file = file_of(spec)
    if file is not None and not file.is_file():
        raise InputError(f"{key}: no file {file}")
    try:
        if file is None:
            search_also(Path.cwd())
        module = importlib.import_module(source) if file is None else _import_file(file)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {source} has no function {name!r}")
    return function


def named_arguments(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those that it names, or all if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def what_it_raised(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"


def local_imports(start: Path, names: Iterable[str] | None = None) -> list[Path]:
    """A Python file, or the modules of a folder that have these `names`; and all there that they import in turn."""
    folder = start.parent if names is None else start
    waiting, found = [start] if names is None else [file for name in names for file in _module_files(folder, name)], []
    while waiting:
        if (file := waiting.pop()) not in found:
            found.append(file)
            try:
                nodes = list(ast.walk(ast.parse(file.read_bytes())))
            except SyntaxError as error:
                raise InputError(f"{file}, line {error.lineno}: {error.msg}") from None
            modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
            for name in {module.partition(".")[0] for module in modules} - {"rlsys"}:
                waiting += _module_files(folder, name)
    return found


def _module_files(folder: Path, name: str) -> list[Path]:
    return [*folder.glob(f"{name}.py"), *(folder / name).rglob("*.py")]


def _import_file(file: Path) -> ModuleType:
    # Named by path, so that a user's `rewards.py` or `math.py` hides no other module.
    name = f"rlsys_user_{hashlib.sha256(str(file.resolve()).encode()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    search_also(file.parent)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def search_also(*folders: str | Path) -> None:
    """Lets imports find modules in these folders, after all the others."""
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.append(folder)
