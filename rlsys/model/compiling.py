"""Compiling with Inductor, for inputs whose sizes change at every call, and keeping the result between runs.

Inductor shapes a kernel, and so its rounding, by the first sizes that it sees. Those would differ in a resumed run. So
the axis that changes is marked with `vary`, which gives Inductor one fixed size to plan for.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from rlsys.objectives import StepScores, score_logits
from rlsys.utils.files import cache_home

MIN_WIDTH = 512  # a narrower model's steps are too short to win back the time of compiling
_TYPICAL_SIZE = 256
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_TRIAL_SOURCE = """#include <omp.h>
#include <ATen/cpu/vec/functional.h>
extern "C" void kernel(long) { at::vec::Vectorized<float>(0.0f).exp(); }
"""
_DYNAMO_SETTINGS = {
    # Each mix of type, gradient mode and optional arguments is a separate graph.
    "recompile_limit": 64,
    # FlexAttention's kernel takes its scale and cap only as constants.
    "specialize_float": True,
}


@cache
def compiled(function: Callable[..., Any], *, all_sizes_vary: bool = False) -> Callable[..., Any]:
    """Returns `function` compiled as one graph: what does not compile raises, and never runs slowly in silence.

    Unless `all_sizes_vary`, the graph is for fixed sizes, apart from the axes that were marked with `vary`.
    """
    _choose_cache()
    optimized = torch.compile(function, dynamic=all_sizes_vary, fullgraph=True, options=_inductor_settings())
    return torch._dynamo.config.patch(_DYNAMO_SETTINGS)(optimized)


def vary(tensor: Tensor, axis: int) -> Tensor:
    """Marks the axis of `tensor` whose size changes from call to call, and returns it. All such axes have one size."""
    torch._dynamo.decorators.mark_unbacked(tensor, axis, hint_override=_TYPICAL_SIZE, shape_id="rows")
    return tensor


def compiled_score_logits(
    logits: Tensor, choices: Tensor, *, reference_logits: Tensor | None = None, **options: Any
) -> StepScores:
    """Does as `score_logits`, in fused kernels that serve any number of steps."""
    reference = None if reference_logits is None else vary(reference_logits, 0)
    return compiled(score_logits)(vary(logits, 0), vary(choices, 0), reference_logits=reference, **options)


@cache
def cpu_kernel(names: tuple[str, ...], argument_types: Sequence[str], **constants: int) -> Callable[..., None]:
    """Returns the function `kernel` of some C++ files in `kernels/`, which are joined and built with these `constants`.

    It takes a tensor for each pointer, and checks neither its type nor its layout.
    """
    source = "".join(f"constexpr long {name} = {value};\n" for name, value in constants.items())
    source += "".join(files(__package__).joinpath("kernels", name).read_text() for name in names)
    return _build(source, argument_types)


def why_too_narrow(width: int) -> str | None:
    """Returns why compiling would not pay for a model with hidden states of this `width`, or None if it would."""
    return f"the model is narrower than {MIN_WIDTH}" if width < MIN_WIDTH else None


def why_no_cpu_compiler() -> str | None:
    """Returns why Inductor cannot build kernels for this CPU, or None if it can."""
    from torch._inductor.exc import CppCompileError, InvalidCxxCompiler

    try:
        _build(_TRIAL_SOURCE, ["long"])
    except InvalidCxxCompiler:
        named = os.environ.get("CXX")
        if named:
            return f"CXX is {named}, which does not run; correct it, or unset it"
        return "there is no C++ compiler; install g++, or set CXX"
    except CppCompileError as error:
        cause = next((line.strip() for line in error.output.splitlines() if "error" in line), "it gave no reason")
        return f"the C++ compiler does not build an extension of Python ({cause})"
    except (OSError, ImportError) as error:
        return f"kernels cannot be written or loaded ({error}); empty {os.environ.get(_CACHE_VARIABLE)}"
    return None


@cache
def _choose_cache() -> None:
    """Points Inductor to a cache that outlives the run, unless the user has chosen one or the home is not writable."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch fills the variable in with its default, which is in a temporary folder.
    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) != default_cache_dir():
        return
    # Nodes may share a home, and a kernel runs only on the kind of CPU that built it.
    cpu = hashlib.sha256(repr(sorted(torch.cpu.get_capabilities().items())).encode()).hexdigest()[:12]
    try:
        folder = cache_home() / "compiled" / cpu
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the second, where the user has no home
        print(f"Compiled kernels are not kept for the next run: {error}. Set {_CACHE_VARIABLE}.", file=sys.stderr)
    else:
        os.environ[_CACHE_VARIABLE] = str(folder)


def _inductor_settings() -> dict[str, Any]:
    # Precompiled headers go to the temporary folder, so each run would build them again.
    settings: dict[str, Any] = {"cpp_cache_precompile_headers": False}
    # On a CPU, each worker would start a pool of processes that gains nothing.
    return settings if torch.cuda.is_available() else settings | {"compile_threads": 1}


def _build(source: str, argument_types: Sequence[str]) -> Callable[..., None]:
    from torch._inductor import codecache, config

    _choose_cache()
    with config.patch(_inductor_settings()):
        return codecache.CppPythonBindingsCodeCache.load_pybinding(argument_types, source)
