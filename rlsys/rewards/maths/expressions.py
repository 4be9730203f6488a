"""Whether two expressions are equal, by math-verify. Only the process that `values` starts imports this."""

import logging
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import math_verify
import sympy

from rlsys.rewards.maths.values import decimal_places

MAX_DIGITS = 10_000  # of a power or a factorial that is worked out

# The caller's time limit takes the place of math-verify's own, so its warning about having none is untrue.
for _logger in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_logger).addFilter(lambda record: not record.getMessage().startswith("Timeout is disabled"))


def same_expression(reply: str, expected: str) -> bool:
    """Returns whether two pieces of LaTeX have the same value. It may never return, so call it with a time limit."""
    parsed = [_parse(expected), _parse(reply)]
    if any(expression is None for expression in parsed):
        return False
    try:
        exponents = [exponent for expression in parsed for exponent in _exponents(expression)]
    except OverflowError:
        return parsed[0] == parsed[1]
    except RecursionError:
        return False  # nested too deeply to work out, as when a policy repeats a sign
    places = decimal_places(min(exponents, default=0))
    return math_verify.verify(*parsed, float_rounding=places, numeric_precision=places + 9, timeout_seconds=None)


@lru_cache(maxsize=20_000)
def _parse(latex: str) -> Any:
    """Returns the SymPy object for the whole of the LaTeX, or None."""
    # Its own removal of units would make 2 of `2ab` and of `2t`.
    normalization = math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    expressions = math_verify.parse(
        f"$${latex}$$",
        [math_verify.LatexExtractionConfig(boxed_match_priority=-1, normalization_config=normalization)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return expressions[0] if expressions else None


def _exponents(expression: Any) -> Iterator[float]:
    """Yields log10 of the size of each constant within a SymPy object, innermost first.

    Raises OverflowError before it meets one that is too large to work out, which would take all of the time limit.
    """
    parts = expression.flat() if hasattr(expression, "flat") else getattr(expression, "args", ())  # a matrix is flat
    for part in parts:
        yield from _exponents(part)
    if any((_exponent(count) or 0) > math.log10(MAX_DIGITS) for count in _repetitions(expression)):
        raise OverflowError
    exponent = _exponent(expression)
    if exponent is not None:
        if abs(exponent) > MAX_DIGITS:
            raise OverflowError
        yield exponent


def _repetitions(expression: Any) -> list[Any]:
    """Returns the parts that say how often it multiplies or adds: the 5 of 2^5, of 5! or of a sum from 1 to 5."""
    match type(expression).__name__:
        case "Pow" | "binomial":
            return [expression.args[1]]
        case "exp" | "factorial" | "gamma":
            return [expression.args[0]]
        case "Sum" | "Product":
            return [bound for limits in expression.limits for bound in limits]
    return []


def _exponent(expression: Any) -> float | None:
    """Returns log10 of the size of a constant; None for zero, infinity and what is no constant."""
    if not getattr(expression, "is_number", False):
        return None
    try:
        size = abs(expression.evalf())
    except (TypeError, ValueError, ZeroDivisionError, AttributeError, NotImplementedError):
        return None  # malformed, as a set to a power: math-verify will find it unequal
    # A sum that cancels, such as sin²1 + cos²1 - 1, gives a tiny float without a single significant bit.
    if not size.is_Float or not size.is_comparable or size.is_zero:
        return None
    return float(sympy.log(size)) / math.log(10)
