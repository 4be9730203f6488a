"""Compiled functions, for inputs whose sizes change at every call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# Each mix of type, gradient mode and optional arguments is a graph of its own.
_MOST_GRAPHS = 64


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As one graph: what does not compile raises, and never runs slowly in silence."""
    options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "recompile_limit": _MOST_GRAPHS}
    # FlexAttention's kernel takes its scale and cap only as constants.
    return torch._dynamo.config.patch(specialize_float=True)(torch.compile(function, **options))
