"""What holds of the math reward for any answer. Python's `Fraction` and integers are the oracle."""

import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nemo_rl_mg.rewards import math_reward

FRAMES = [
    r"So 3 and 4 give $\boxed{@}$, in 2 steps.",
    r"\boxed{0.77} No: \[ \boxed{ @ } \]",
    "First 7.\n**Final Answer:** $@$\nThat took 3 steps.",
    "6 * 7\n#### @",
    "<think>Maybe 5.</think><answer>@</answer>",
    "We add 1 and 2, and get $@$.",
    "@",
]
HEDGES = [
    r"\boxed{@ \text{ or } &}",
    r"\boxed{@, &}",
    r"\boxed{@ = &}",
    r"$\boxed{@}$ or $\boxed{&}$",
    "Answer: $@$ or maybe $&$",
    "It is $@$, or perhaps $&$.",
    "The answer is $@$. Or the answer is $&$.",
    "<answer>@</answer> or <answer>&</answer>",
]
COMMANDS = r"\boxed{ \frac \sqrt \text{ \pm \approx \pi \infty \overline{ \cup \left \{ \} \[ \] \( \) \\ \,"
WORDS = "25 1e9 (B) or cm million #### Answer: <answer>"
PIECES = [*COMMANDS.split(), *WORDS.split(), *"{}()[]$%^_=<,./-+*!|:01½²٣xA万 \n\x00\ud800", " + ", " = "]

frames = st.sampled_from(FRAMES)
noise = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
integers = st.integers(-(10**30), 10**30) | st.integers(-2000, 2000)
fractions = st.builds(Fraction, integers, st.sampled_from([1, 1, 2, 3, 7, 8, 100, 10**25]))


def exact_spellings(value):
    top, bottom = abs(value.numerator), value.denominator
    spellings = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    if bottom == 1:
        spellings += [str(top), f"{top:,}", f"{top:,}".replace(",", "{,}")]
    elif top > bottom:
        spellings.append(rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}")
    return st.sampled_from([("-" if value < 0 else "") + spelling for spelling in spellings])


@given(fractions, frames, st.data())
def test_any_spelling_of_a_value_equals_any_other(value, frame, data):
    ours, theirs = data.draw(exact_spellings(value)), data.draw(exact_spellings(value))
    assert math_reward(frame.replace("@", ours), theirs) == 1


@given(fractions, st.sampled_from([1, -1, Fraction(1, 10**40), 10**9]), frames, st.data())
def test_another_value_is_wrong_however_near(value, gap, frame, data):
    ours, theirs = data.draw(exact_spellings(value + gap)), data.draw(exact_spellings(value))
    assert math_reward(frame.replace("@", ours), theirs) == 0


@given(st.integers(1, 9999), st.integers(-60, 60), frames)
def test_scientific_notation_is_its_decimal_and_not_ten_times_that(digits, exponent, frame):
    decimal = f"{Decimal(digits).scaleb(exponent):f}"
    for spelling in (f"{digits}e{exponent}", rf"{digits} \times 10^{{{exponent}}}"):
        assert math_reward(frame.replace("@", spelling), decimal) == 1
    assert math_reward(frame.replace("@", f"{digits}e{exponent + 1}"), decimal) == 0


@given(fractions, fractions, st.sampled_from(HEDGES), st.data())
def test_a_hedge_equals_neither_of_its_guesses(first, second, hedge, data):
    assume(first != second)
    response = hedge.replace("@", data.draw(exact_spellings(first))).replace("&", data.draw(exact_spellings(second)))
    assert math_reward(response, [str(first), str(second)]) == 0


@given(st.lists(st.integers(-999, 999), min_size=2, max_size=5, unique=True), st.data())
def test_a_list_has_any_order_and_a_point_only_its_own(values, data):
    shuffled = data.draw(st.permutations(values))
    ours, theirs = (", ".join(map(str, one)) for one in (shuffled, values))
    assert math_reward(rf"\boxed{{{ours}}}", theirs) == 1
    assert math_reward(rf"\boxed{{{ours.partition(', ')[2]}}}", theirs) == 0
    assert math_reward(rf"\boxed{{({ours})}}", f"({theirs})") == (shuffled == values)


@settings(max_examples=15)
@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([0, 0, 1, -1]))
def test_a_product_equals_only_its_expansion(a, b, error):
    expansion = f"x^2 {a + b:+}x {a * b + error:+}"
    assert math_reward(rf"\boxed{{(x {a:+})(x {b:+})}}", expansion) == (error == 0)


@given(noise, st.booleans(), st.integers(0, 99))
def test_thinking_changes_nothing(thinking, is_right, answer):
    thought = rf"<think>{thinking} \boxed{{{answer}}}"
    assert math_reward(f"{thought}</think>It is {answer + (not is_right)}.", answer) == is_right
    assert math_reward(thought, answer) == 0


@settings(max_examples=100)
@given(noise, frames, noise | st.sampled_from(["1", "B", "x^2", "1, 2"]))
def test_any_text_gets_a_reward(text, frame, answer):
    assert math_reward(frame.replace("@", text), answer) in (0, 1)


HUGE_INPUTS = r"""
import resource
from nemo_rl_mg.rewards import math_reward

resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
for start in ("", "#### ", "Answer: 1", r"\boxed{1}", "The answer is "):
    for piece in (" ", "*", "\n", "9", "$", "{", "\\(", "1,", "#### ", "\\boxed{", "\\boxed ", "answer is ", ". Or "):
        text = start + piece * (200_000 // len(piece))
        assert math_reward(text + "!", "7") == math_reward("7", text + "!") == 0, (start, piece)

from nemo_rl_mg.rewards.math import formulas

formulas.TIMEOUT_SECONDS = None  # each is refused for its size, and not by the last resort
for given in (
    "9^{9^{9^9}}", "(10^{9})!", "1e999999999", r"10^{10^{10}}", r"\binom{10^{9}}{10^{8}}", r"\binom{9999999}{999999}",
    r"\sum_{k=1}^{10^9} k^k", "(x+1)^{99999999}", "e^{e^{e^{99}}}", "(" * 400 + "1" + ")" * 400, "2^" * 40 + "2",
    r"\Gamma(10^{9})", r"\sqrt{9^{9^{9}}}", "9" + "!" * 50, r"x < 9^{9^{9^9}}", r"(1, 9^{9^{9^9}})", r"\sin(9^{9^9})",
    r"\{1, 9^{9^{9}}\}", r"|9^{9^{9}}|", r"\lfloor 9^{9^9} \rfloor", r"\max(9^{9^9}, 1)", r"9^{9^9} \mod 7",
    r"[1, 9^{9^9}] \cup [2, 3]", r"\log_{9^{9^9}} 2", r"9^{9^9}\%", r"1 < x < 9^{9^9}", r"-9^{9^9}",
    r"\frac{1}{9^{9^9}}", "(1, 99999999!)", "(1, 9^9^9)", r"x \in (1, 9^{999999999})",
):
    for answer in ("7", r"\pi x", "(1, 2]"):
        assert math_reward(rf"\boxed{{{given}}}", answer) == 0, given
"""


@pytest.mark.slow
def test_huge_texts_and_values_are_refused():
    """In quadratic time, or with any of these values worked out, it would not end."""
    subprocess.run([sys.executable, "-c", HUGE_INPUTS], check=True, timeout=300)
