import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlsys.rewards.maths import is_gradable, is_right
from rlsys.rewards.maths import values as maths_values
from tests.nodes import running_children

MINUS = "\N{MINUS SIGN}"
TIMES = "\N{MULTIPLICATION SIGN}"

MARKED = [
    ("#### 18\nI checked it 2 times.", "18", True),
    ("#### 18\nI checked it 2 times.", "2", False),
    ("#### 18 (checked 2 times)", "18", True),
    ("#### $18.00", "18", True),
    ("#### 18 dollars\r\nBye 2", "18", True),
    ("#### Tuesday\nI checked it 2 times.", "Tuesday", True),
    ("#### Step 1\nAdd them.\n#### Step 2\nShe has 18.", "18", True),
    ("#### 1. Add them\nShe has 18.", "18", True),
    ("\\boxed{18}\n#### Check 2\nIt holds.", "18", True),
    ("<answer>18</answer>", "18", True),
    ("<answer>\n18\n</answer> after 2 tries", "18", True),
    ("9 times 2. <answer>18", "18", True),
    ("<answer>She makes $18 a day.</answer>", "18", True),
    (r"<answer>So $\boxed{18}$ in 2 days</answer>", "18", True),
    (r"so $\boxed{0.5}$", r"\frac{1}{2}", True),
    (r"\boxed{18} after 2 tries", "18", True),
    (r"\boxed{18}, in \boxed{} as asked", "18", True),
    (r"\boxed{\boxed{18}}", "18", True),
    (r"\boxed{\{1,2\}}", r"\{2,1\}", True),
    (r"\boxed{17}. Wait, that is wrong: \boxed{18}", "18", True),
    (r"\boxed{17}. Wait, that is wrong: \boxed{18}", "17", False),
    ("\\boxed{17}\n#### 18", "18", True),
    ("#### 17\nNo. <answer>18</answer>", "17", False),
    ("#### 17\n#### 18", "18", True),
    (r"\boxed{17}. No, the final answer is 18.", "17", False),
    (r"The answer is 17? No: \boxed{18}", "18", True),
    (r"18 \boxed{\text{unknown}}", "18", False),
]
HEDGED = [
    *(
        (reply, answer, False)
        for reply in (
            r"\boxed{17} or \boxed{18}",
            r"$\boxed{17}$, or it could be $\boxed{18}$",
            r"\boxed{17} \boxed{18}",
            r"\boxed{17, 18}",
            r"\boxed{17 \text{ or } 18}",
            r"\boxed{17\quad 18}",
            "<answer>17\n18</answer>",
            "<answer>17</answer> or <answer>18</answer>",
            "#### 17 or 18",
            "#### 17 eggs or 18 eggs",
            "It is 17 or 18.",
            "The answer is 17, or maybe 18.",
            "The answer is 17. Or maybe 18.",
            "It is between 17 and 18.",
            "16, 17, 18",
            "16 17 18",
            "17-18",
        )
        for answer in ("17", "18", "35")
    ),
    ("The answer is not 18.", "18", False),
    (r"\boxed{\text{not } 18}", "18", False),
    (r"\boxed{18 \text{ or more}}", "18", False),
    (r"\boxed{x > 18}", "18", False),
    (r"\boxed{\pm 18}", "18", False),
    ("It is 18, not 17.", "18", True),
    (r"\boxed{0.5} or \boxed{\frac12}", "1/2", True),
    (r"$x = \boxed{1}$ and $x = \boxed{2}$", "2, 1", True),
    ("x = 1 or x = 2", "1, 2", True),
    (r"\boxed{1}", "1, 2", False),
]
PROSE = [
    ("It is 18.", "9 * 2 #### 18", True),
    ("It is 19.", "18", False),
    ("It's 18!", "18", True),
    ("**18**", "18", True),
    ("She has **18** eggs after 2 days.", "18", True),
    ("The answer is 18. I checked it 2 times.", "18", True),
    ("The answer is 18 (3 boxes of 6).", "18", True),
    ("**Final Answer:**\n\n\\[\n18\n\\]\nI checked it 2 times.", "18", True),
    ("Answer: She has 16 eggs. She sells 9, and makes $18.", "18", True),
    ("Answer:\n1. Take 9 eggs.\n2. Sell them for $18.", "18", True),
    ("9 * 2 = 18\nAnswer: She makes $18.\nI checked it 2 times.", "18", True),
    ("She pays $5 and gets $18 a day.", "18", True),
    ("So 9 * $2 = $18", "18", True),
    ("9 eggs x 2 dollars = 18 dollars", "18", True),
    ("She makes 9 * 2 = <<9*2=18>>18 dollars.", "18", True),
    ("Total:\n- 18 eggs", "18", True),
    ("On day 3, 18 eggs are left.", "18", True),
    ("That is 90 minutes, or 1.5 hours.", "1.5", True),
    ("He is an 18-year-old.", "18", True),
    ("So there are $18$ values of $x$.", "18", True),
    ("(So it is 18)", "18", True),
    ("答案是18。", "18", True),
    (r"The answer is 2\sqrt{3}.", r"\sqrt{12}", True),
    (r"The answer is 2\sqrt{3}.", "2", False),
    (r"The answer is 2\sqrt{3}.", "3", False),
    ("So the derivative is 2x + 1.", "1+2x", True),
    ("So the derivative is 2x + 1.", "1", False),
    ("The point is (1, 2).", "(1,2)", True),
    ("The point is (1, 2).", "2", False),
    ('{"answer": "18", "confidence": 0.9}', "18", True),
    ("**2.** So she gets 18", "18", True),
    ("It is < 18", "18", False),
    ("It is negative 7.", "-7", True),
    ("It is the square root of 3.", "3", False),
    ("It is 3 out of 4.", "0.75", True),
    ("The answer is 9 times 2, which is 18.", "9", False),
    ("", "0", False),
    ("I do not know.", "0", False),
]
NOTATION = [
    (r"2\sqrt{3}", "2", False),
    (r"2\sqrt{3}", r"2\sqrt3", True),
    ("2√3", r"2\sqrt{3}", True),
    ("√12", r"2\sqrt{3}", True),
    ("√3", "3", False),
    ("2*sqrt(3)", r"\sqrt{12}", True),
    ("π", r"\pi", True),
    ("2pi", "2π", True),
    ("2π", "2", False),
    ("1e-3", "0.001", True),
    ("1e-3", "1", False),
    ("0.00002", "2e-05", True),
    (r"$2 \times 10^{-5}$", "2e-05", True),
    (f"3 {TIMES} 10^5", "300000", True),
    (f"3 {TIMES} 10^5", "5", False),
    ("3 x 10⁵", "3e5", True),
    (r"6.022 \cdot 10^{23}", "6.022e23", True),
    ("2^10", "1024", True),
    ("2**10", "1024", True),
    ("2^10", "10", False),
    ("+7", "7", True),
    ("-$7", "-7", True),
    ("$-7", "-7", True),
    ("-$7", "7", False),
    (f"{MINUS}7", "-7", True),
    (f"{MINUS}7", "7", False),
    ("$1,000", "1000", True),
    ("1 000", "1000", True),
    ("1 000", "0", False),
    (r"\boxed{1\,000}", "1,000", True),
    (r"\boxed{\$1{,}000.50}", "1000.5", True),
    ("10000", r"10,\!000", True),
    ("1.5 million", "1500000", True),
    ("18 million", "18", False),
    ("50%", "0.5", True),
    ("50%", "50", True),
    ("12.5 percent", r"12.5\%", True),
    ("0.5", "50%", True),
    ("0.5%", "50%", False),
    ("3/4", "0.75", True),
    ("3/4", "4", False),
    (".75", "¾", True),
    ("2 1/2", "2.5", True),
    ("2 1/2", "21/2", False),
    ("2½", r"2\frac{1}{2}", True),
    (r"\boxed{2(3)}", "5", False),
    (r"\boxed{2(3)}", "6", True),
    (r"0.\overline{3}", "1/3", True),
    ("0.5", r"\[\frac{1}{2}\]", True),
    ("x", r"\(x\)", True),
    (r"\(x\)", "x", True),
    ("1 + x", "x+1", True),
    ("x+2", "x+1", False),
    ("yx", "xy", True),
    (r"\boxed{4pqr+1}", "1+4prq", True),
    (r"\boxed{\frac{mgh}{2}}", "0.5mgh", True),
    (r"\boxed{2{3}}", "5", False),
    (r"\boxed{\color{red}{18}}", "18", True),
    ("(x+1)(x-1)", "x² - 1", True),
    ("(2,1)", "(1,2)", False),
    ("[1,2]", "(1,2)", False),
    ("(100, 200)", "(100,200)", True),
    (r"$\left(3, \frac{\pi}{2}\right)$", "(3, π/2)", True),
    ("x = 5", "5", True),
    ("5", "x=5", True),
    ("x ≤ 3", r"3 \ge x", True),
    ("It is 1/3 ≈ 0.33", "0.33", True),
    ("It is 1/3 ≈ 0.33", r"\frac13", True),
    ("17 ≈ 18", "17", False),
    (r"\boxed{\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}0.5\\2\end{pmatrix}", True),
    (r"\boxed{\log_2 8}", "3", True),
    ("101_3", "101_2", False),
    ("101", "101_2", True),
]
UNITS = [
    ("18", "18 dollars", True),
    ("It costs $18.", "18 dollars", True),
    ("19 dollars", "18 dollars", False),
    ("It costs 18 cents.", "18 dollars", False),
    (r"\boxed{18 \text{ apples}}", "18", True),
    ("5 centimeters", r"5\text{ cm}", True),
    ("5 m", "5 cm", False),
    ("It is 5m.", "5", True),
    ("It goes at 18 km/h.", "18", True),
    ("It goes at 18 m/s.", "18", True),
    ("The area is 18 cm².", "18", True),
    (r"\boxed{18\,\text{cm}^2}", "18 square units", True),
    ("30°", r"30^\circ", True),
    ("It is 30°C.", "30", True),
    ("He came 3rd.", "3", True),
    ("It is 5 N.", r"5\text{ N}", True),
    (r"\boxed{5\text{ Hz}}", "5", True),
    ("2", "2m", False),
    ("2", "2t", False),
    (r"\boxed{2ab}", "2", False),
    (r"\boxed{2x}", "2", False),
    ("3:30", "3:30", True),
    ("It is at 03:30 p.m.", r"3:30\text{ PM}", True),
    ("3:30 am", "3:30 pm", False),
    ("1:10", "3:30", False),
    ("0.1", "3:30", False),
    ("3:30", "30", False),
    ("1:2", "1/2", True),
    (r"\frac{9}{16}", "9:16", True),
    ("2018", "2024-01-05", False),
]
PRECISION = [
    ("3e-07", "2e-07", False),
    ("0", "2e-07", False),
    ("2e-07", "0", False),
    ("0.0000002", "2e-07", True),
    (r"\frac{1}{5000000}", "2e-07", True),
    (r"\frac{1}{4000000}", "2e-07", False),
    ("(3e-07, 1)", "(2e-07, 1)", False),
    ("2^{-100}", "2^{-99}", False),
    ("e^{-50}", "e^{-60}", False),
    ("0.333333", "1/3", True),
    ("0.33", "1/3", False),
    ("0.3", "0.30000000000000004", True),
    ("5", "5.0", True),
    ("100000000000000000001", "100000000000000000000", False),
]
OPTIONS_AND_WORDS = [
    *(
        (reply, answer, answer == "B")
        for reply in (
            "(B)",
            "b",
            "Answer: B",
            "**Answer: (B)**",
            "B) vitamin C",
            r"\boxed{\text{(B)}}",
            r"\boxed{\textbf{(B) } 42}",
            r"The answer is $B$, as A is too small.",
            "I think that B is right, as 2 + 2 = 4.",
            "A triangle has 3 sides, so it is **B**.",
        )
        for answer in "ABC"
    ),
    ("A or B", "B", False),
    ("The answer is A or B.", "A", False),
    ("A B C D", "D", False),
    (r"\boxed{A, B}", "B", False),
    (r"\boxed{2B}", "B", False),
    (r"\boxed{\text{not } B}", "B", False),
    ("<answer>(B) vitamin C</answer>", "B", True),
    ("It is not B.", "B", False),
    ("E", r"\text{(E)}", True),
    ("Yes.", "yes", True),
    ("Yes, 7 is prime.", "yes", True),
    ("No it is not prime", "no", True),
    ("No, it is not.", "yes", False),
    ("There is no other factor, so yes.", "no", False),
    ("yes or no", "no", False),
    ("Yes. No.", "yes", False),
    ("That is not true.", "true", False),
    ("True", "true", True),
    ("on", "no", False),
    (r"\boxed{sey}", "yes", False),
    (r"\boxed{silent}", "listen", False),
    ("It falls on a Tuesday.", "Tuesday", True),
    ("The answer is **Tuesday**. I checked it 2 times.", "Tuesday", True),
    (r"\boxed{\text{tuesday}}", "Tuesday", True),
    ("Evelyn", r"\text{Evelyn}", True),
    ("It is not Tuesday.", "Tuesday", False),
    ("Monday or Tuesday", "Tuesday", False),
    ("Monday, Tuesday", "Tuesday", False),
    ("There is no solution.", r"\text{No solution}", True),
    ("June 5", "May 5", False),
]
SOLUTIONS = [
    ("18", "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18", True),
    ("1080", "#### 1,080", True),
    ("1/2", r"Of $4$ cases, $2$ hold, so it is $\boxed{\frac{1}{2}}$, as in 1 of 2.", True),
    ("5", r"So $x = \boxed 5$.", True),
    ("18", "The sum of $8$ and $10$ is $18$.", True),
    ("18", "The answer is 18.", True),
]
TABLES = MARKED + HEDGED + PROSE + NOTATION + UNITS + PRECISION + OPTIONS_AND_WORDS + SOLUTIONS


@pytest.mark.parametrize(("reply", "answer", "right"), TABLES)
def test_finished_replies(reply, answer, right):
    assert is_right(reply, answer, finished=True) is right


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("So the total is 18. Then we must subtract the", False),
        ("The answer is 18", False),
        ("18", False),
        (r"\boxed{18", False),
        ("<answer>18", False),
        ("#### 18", False),
        ("#### Step 18\n", False),
        (r"\boxed{18}. Let me check that 9 times", True),
        (r"\boxed{18}. So it is \boxed{1", True),
        (r"\boxed{18}. No, \boxed{17}. Let me", False),
        ("<answer>18</answer> and then 2", True),
        ("#### 18\n", True),
        ("#### 18\nI checked it 2", True),
    ],
)
def test_of_a_cut_off_reply_only_a_complete_mark_counts(reply, right):
    assert is_right(reply, "18", finished=False) is right


@pytest.mark.parametrize("answer", sorted({answer for _, answer, _ in TABLES} | {r"\langle 1,2\rangle", "5!", "∞"}))
def test_answers_match_themselves(answer):
    assert is_gradable(answer)
    assert is_right(answer, answer, finished=True)


@pytest.mark.parametrize(
    "answer", ["", " ", "?", "nan", "####", r"\boxed{}", r"\frac{1}{", "She has 9 eggs and sells them for 18 in all."]
)
def test_answers_that_say_nothing_are_not_gradable(answer):
    assert not is_gradable(answer)


def test_plain_numbers_are_not_parsed(monkeypatch):
    monkeypatch.setattr(maths_values, "_SAME_EXPRESSION", None)
    assert all(is_gradable(f"She has 2 more.\n#### {number:,}") for number in range(0, 20_000, 10))
    assert not is_right("It is $17.", "18", finished=True)


@pytest.mark.parametrize(
    "piece",
    ["1", "1 ", "1+", "(", "{", "$", " ", "\n", "a", r"\[", "\\boxed{", r"\boxed{1}", "<answer>", "#### ", "answer: "],
)
def test_a_huge_reply_takes_bounded_time(piece):
    started = cpu_seconds_with_children()
    assert not is_right(piece * (500_000 // len(piece)), "18", finished=True)
    assert not is_right(f"<answer>{piece * 4000}</answer>", "18", finished=True)
    assert cpu_seconds_with_children() - started < 10


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        "9^{9^{9^9}}",
        "9^9^9^9",
        "(9^{9^{9^9}}, 1)",
        r"\gcd(9^{9^9}, 2)",
        "(10^{9})!",
        "999999999!",
        r"\binom{10^9}{10^8}",
        "1E999999999",
        "(x+y+z+1)^{900}",
        r"\sum_{k=1}^{10^{12}} k^k",
        r"\operatorname{eye}(999999)",
        # These come to one multiplication of huge integers, during which no Python runs.
        "9^{x+999999999}",
        r"\sum_{k=9}^{9} 9^{9^k}",
    ],
)
def test_a_huge_value_takes_bounded_time(monkeypatch, value, in_thread):
    assert is_right("1+x", "x+1", finished=True)
    started = cpu_seconds_with_children()
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(maths_values, "CPU_SECONDS", 0.5)
        if in_thread:
            assert not thread.submit(is_right, rf"\boxed{{{value}}}", "x+1", finished=True).result()
        else:
            assert not is_right(rf"\boxed{{{value}}}", "x+1", finished=True)
    assert cpu_seconds_with_children() - started < 5
    assert is_right("1+x", "x+1", finished=True)


def test_an_outer_timer_goes_on():
    def handler(*_):
        raise TimeoutError

    outer_handler = signal.signal(signal.SIGALRM, handler)
    outer_timer = signal.setitimer(signal.ITIMER_REAL, 100)
    try:
        assert is_right("1+x", "x+1", finished=True)
        assert 50 < signal.getitimer(signal.ITIMER_REAL)[0] < 100
        assert signal.getsignal(signal.SIGALRM) is handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, *outer_timer)
        signal.signal(signal.SIGALRM, outer_handler)


def test_a_reply_that_exceeds_the_limit_is_named_in_a_warning(monkeypatch, capsys):
    assert is_right(r"\boxed{2*sqrt(3)}", r"\sqrt{12}", finished=True)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(maths_values, "CPU_SECONDS", 0.5)
    assert not is_right(r"\boxed{9^{x+999999999}}", "x+1", finished=True)
    assert capsys.readouterr().err == (
        "warning: the reward math counts '9^{x+999999999}' as wrong, "
        "since comparing it with 'x+1' took too much CPU time or memory\n"
    )


@pytest.mark.parametrize("count", [200, 400, 900])
def test_a_sign_that_is_repeated_without_end_is_wrong_and_no_error(count):
    assert not is_right(rf"\boxed{{x{'!' * count}}}", "x+1", finished=True)


def cpu_seconds_with_children():
    """The CPU time of this process, of its children that have ended, and of the one that compares expressions."""
    comparing = [child for child, command in running_children().items() if "rlsys.utils.processes" in command]
    return sum(os.times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in comparing)


PIECES = [*"0129xeB.,:+-*/^=!%$(){}[]| \n√π", r"\boxed{", r"\frac", r"\{", r"\}", r"\infty", "####", " or ", "Answer: "]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@settings(deadline=None)
@given(TEXTS, TEXTS)
def test_any_text_is_graded_without_an_error(reply, answer):
    assert is_right(reply, answer, finished=True) in (True, False)
