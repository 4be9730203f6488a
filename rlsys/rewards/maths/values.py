"""Whether two values are equal. Plain numbers, times and words are compared here, and all else by math-verify."""

import math
import re
import sys
from fractions import Fraction

from rlsys.rewards.maths.notation import MAX_CHARACTERS, Quantity, has_words
from rlsys.utils.processes import LimitedFunction, LimitExceeded
from rlsys.utils.text import shown

CPU_SECONDS = 5.0  # for one comparison. The clock would make a reward depend on how busy the machine is
# A decimal equals a value to which it rounds at this many places, or at more where that leaves too few digits.
DECIMAL_PLACES = 6
SIGNIFICANT_DIGITS = 5

PLAIN_NUMBER = re.compile(r"[-+]?\d{1,1000}(?:\.\d{1,1000})?")
_TIME_OR_DATE = re.compile(r"\d\d?(?::[0-5]\d){1,2}|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")

# SymPy can work for ever on a short reply.
_SAME_EXPRESSION = LimitedFunction("rlsys.rewards.maths.expressions:same_expression")


def are_equal(reply: Quantity, expected: Quantity) -> bool:
    """Returns whether a reply's value equals the answer's. A unit may be left out, but not be another one."""
    if reply.unit and expected.unit and reply.unit != expected.unit:
        return False
    if _same_value(reply.latex, expected.latex):
        return True
    # 50% is 0.5 too.
    if reply.unit == "percent" and not expected.unit:
        return _same_value(_hundredth(reply.latex), expected.latex)
    if expected.unit == "percent" and not reply.unit:
        return _same_value(reply.latex, _hundredth(expected.latex))
    return False


def same_text(first: str, second: str) -> bool:
    """Returns whether two texts differ only in case and spacing."""
    space = re.compile(r"(?<!\d) | (?!\d)")  # 2 1/2 is not 21/2
    return space.sub("", first.casefold()) == space.sub("", second.casefold())


def decimal_places(smallest_exponent: float) -> int:
    """Returns the places to which two values must agree, given log10 of the size of the smallest number in them."""
    return max(DECIMAL_PLACES, SIGNIFICANT_DIGITS - 1 - math.floor(smallest_exponent))


def _hundredth(latex: str) -> str:
    return rf"\frac{{{latex.rpartition('=')[2]}}}{{100}}"


def _same_value(reply: str, expected: str) -> bool:
    expected = _exact_side(expected)
    # Of `\pi \approx 3.14`, the side counts that is written as the answer is.
    reply = reply.rpartition(r"\approx")[2].strip() if PLAIN_NUMBER.fullmatch(expected) else _exact_side(reply)
    if same_text(reply, expected):
        return True
    if PLAIN_NUMBER.fullmatch(reply) and PLAIN_NUMBER.fullmatch(expected):
        numbers = [Fraction(reply), Fraction(expected)]
        exponents = [math.log10(abs(number.numerator)) - math.log10(number.denominator) for number in numbers if number]
        places = decimal_places(min(exponents, default=0))
        return round(numbers[0], places) == round(numbers[1], places)
    if _TIME_OR_DATE.fullmatch(reply) or _TIME_OR_DATE.fullmatch(expected):
        return _time_fields(reply) == _time_fields(expected)
    if has_words(reply) or has_words(expected) or max(len(reply), len(expected)) > MAX_CHARACTERS:
        return False
    try:
        return _SAME_EXPRESSION.call(CPU_SECONDS, reply, expected)
    except LimitExceeded:
        cause = f"comparing it with {shown(expected)} took too much CPU time or memory"
        print(f"warning: the reward math counts {shown(reply)} as wrong, since {cause}", file=sys.stderr)
        return False


def _exact_side(latex: str) -> str:
    exact, _, rounded = (side.strip() for side in latex.partition(r"\approx"))
    return rounded if rounded and re.fullmatch("[a-zA-Z]?", exact) else exact


def _time_fields(latex: str) -> list[int] | None:
    """Returns the numbers of a time or a date, or None.

    3:30 is no quotient, and not 1:10. But 9:16 may be a ratio, so a fraction in lowest terms has fields too.
    """
    fields = [int(digits) for digits in re.findall(r"\d{1,4}", latex)]
    is_ratio = re.fullmatch(r"\d+/\d+|\\[dt]?frac\{\d+\}\{\d+\}", latex) and math.gcd(*fields) == 1
    return fields if is_ratio or _TIME_OR_DATE.fullmatch(latex) else None
