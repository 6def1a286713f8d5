"""Whether two answers are the same, from the whole down to each value. Wherever two are given, ours is first."""

import re

from nemo_rl_mg.rewards.math.choices import read_choice
from nemo_rl_mg.rewards.math.notation import LONGEST_ANSWER, WORDS, inside_brackets, split, tidy
from nemo_rl_mg.rewards.math.numbers import Number, are_close, read_number
from nemo_rl_mg.rewards.math.units import PERCENT, Quantity, can_be_the_same, is_number, read_quantity

MOST_PARTS = 32
EQUALS = re.compile(r"(?<![<>!])=")
INDEX = r"(?:_\{[^{}]*\}|_\w)"
NAME = re.compile(rf"(?:[A-Za-z ]+|\\[a-zA-Z]+(?: [A-Z]+)?){INDEX}?'?(?: ?\([^()]*\))?")  # x, a_1, f(2), \angle ABC
IN_A_BASE = re.compile(r"(\d[\dA-F.]*)(?:_\{? ?(\d+) ?\}?)?")
CLOCK = re.compile(r"\d{1,2}:\d\d")
SEVERAL_CHOICES = re.compile(r"[A-J](?:(?:, ?)?[A-J])+")
UNION = re.compile(r"(?<=[)\]]) ?\\cup ?(?=[(\[])")  # of intervals
COLUMN = re.compile(r"\\begin\{([pb]matrix)\}([^&]*)\\end\{\1\}")
ARITHMETIC = re.compile(r"(?:[\d.,() +*/-]|\\(?:times|cdot|div))+")


def are_equal(given: str, reference: str) -> bool:
    if max(len(given), len(reference)) > LONGEST_ANSWER:
        return given == reference and len(given) > 0
    given, reference = tidy(given), tidy(reference)
    if not given:
        return False
    if given == reference:
        return True

    wanted_choice = read_choice(reference, any_case=reference.startswith("("))
    given_choice = read_choice(given, any_case=wanted_choice is not None)
    if wanted_choice and given_choice:
        return given_choice.letter == wanted_choice.letter
    if wanted_choice and wanted_choice.text:
        reference = wanted_choice.text
    elif given_choice and given_choice.text:
        given = given_choice.text
    if (
        SEVERAL_CHOICES.fullmatch(given)
        and SEVERAL_CHOICES.fullmatch(reference)
        and ("," in given) != ("," in reference)
    ):
        return re.findall("[A-J]", given) == re.findall("[A-J]", reference)  # in order, since ABC may be a ranking
    return _lists_are_equal(given, reference)


def _lists_are_equal(given: str, reference: str) -> bool:
    """A list's order is free. One answer is a list of one, so a hedge has a part too many."""
    if is_number(reference) and re.fullmatch(r"-?\d+,(\d\d?|\d{4,})", given):
        given = given.replace(",", ".")  # a decimal comma
    given = re.sub(r"(?<=[a-z]{2}s) and [a-z]+s$", "", given) if is_number(reference) else given  # 3 cats and dogs
    given_parts, wanted_parts = _parts(given), _parts(reference)
    if not (0 < len(given_parts) <= MOST_PARTS and wanted_parts):
        return False
    if len(given_parts) != len(wanted_parts):
        # Brackets around a point are often left out.
        if _is_a_point(reference):
            return _are_the_same(_as_point(given_parts), reference)
        if _is_a_point(given):
            return _are_the_same(given, _as_point(wanted_parts))
    if len(given_parts) == 1 or len(wanted_parts) == 1:  # the others may say it again, as in `1/2 or 0.5`
        return all(_are_the_same(ours, theirs) for ours in given_parts for theirs in wanted_parts)
    if len(given_parts) != len(wanted_parts):
        return False
    unknowns = {_sides(part)[0] for part in wanted_parts if "=" in part}
    if len(unknowns) > 1 and "=" not in given:  # only their order says which is x and which y
        return all(map(_are_the_same, given_parts, wanted_parts))
    for wanted in wanted_parts:
        match = wanted if wanted in given_parts else next((p for p in given_parts if _are_the_same(p, wanted)), None)
        if match is None:
            return False
        given_parts.remove(match)
    return True


def _is_a_point(text: str) -> bool:
    return text.startswith("(") and text.endswith(")") and "," in (inside_brackets(text) or "")


def _as_point(parts: list[str]) -> str:
    """`(1, 2)`, of `1, 2` or of `y = 2, x = 1`."""
    if all("=" in part for part in parts):
        parts = [_sides(part)[-1] for part in sorted(parts)]
    return f"({', '.join(parts)})"


def _parts(text: str) -> list[str]:
    r"""`\{1, \pm 2\}` has 1, +2 and -2."""
    as_set = re.fullmatch(r"(?:\w ?(?:=|\\in) ?)?\\(\{.*)\\\}", text)
    if as_set and (elements := inside_brackets(as_set[1] + "}")):
        text = elements
    if re.fullmatch(r"-?0,\d{2,}", text):  # a decimal comma
        return [text]
    parts = []
    for part in split(UNION.sub(", ", text)):  # so that it has the parts of `x < 1 or x > 3`
        signs = ("+", "-") if part.count(r"\pm") == 1 else (r"\pm",)
        parts += [part.replace(r"\pm", sign) for sign in signs]
    return parts


def _are_the_same(given: str, reference: str) -> bool:
    """Of one answer each, which may be an equation."""
    if given.replace(" ", "") == reference.replace(" ", "") and not (is_number(given) or is_number(reference)):
        return True
    *wanted_left, wanted = _sides(_exact_part(reference, prefers_decimal=False))
    *given_left, value = _sides(_exact_part(given, prefers_decimal="." in wanted))
    if not wanted_left:
        return all(_can_lead_to(side, value) for side in given_left) and _values_are_equal(value, wanted)
    is_assignment = NAME.fullmatch(wanted_left[0]) is not None
    if not given_left:
        return (is_assignment or _is_arithmetic(wanted_left[0])) and _values_are_equal(value, wanted)
    if given_left[0] == wanted_left[0]:
        return all(_can_lead_to(side, value) for side in given_left[1:]) and _values_are_equal(value, wanted)
    if is_assignment and is_number(wanted):  # `2x = 10` is not yet `x = 5`
        return value == wanted_left[0] and _values_are_equal(given_left[0], wanted)
    return _formulas_are_equal(given, reference)


def _exact_part(text: str, prefers_decimal: bool) -> str:
    r"""Of `x = \sqrt{2} \approx 1.41`. Only one side is ever read, or it could hold two guesses."""
    exact, is_approximate, rounded = text.partition(r"\approx")
    exact = exact.strip()
    if not is_approximate:
        return text
    if not exact or NAME.fullmatch(exact) or (prefers_decimal and "." not in exact):
        return rounded.strip()
    return exact


def _sides(text: str) -> list[str]:
    return [side.strip() for side in EQUALS.split(text)]


def _can_lead_to(side: str, value: str) -> bool:
    """`x = 5`, `a + b = 5` and `2 + 3 = 5` give 5. `4 = 5` is a hedge, and `2x + 1 = 5` has not been solved."""
    if is_number(side):
        return not is_number(value) or _values_are_equal(value, side) or _is_restated(side, value)
    return NAME.fullmatch(side) is not None or not _is_unsolved(side, value)


def _is_unsolved(side: str, value: str) -> bool:
    """`2x + 1 = 5` and `x^2 - 4 = 0` ask for x. A question may well ask for `2a + b`, or for `x^2 + x^{-2}`."""
    # Without indices, powers, commands, words, and the x of 2 x 3.
    bare = re.sub(r"[_^](?:\{[^{}]*\}|\w)|\\[a-zA-Z]+|[A-Za-z]{3,}|(?<=\d) x (?=\d)", "", side)
    has_one_unknown = len(set(re.findall("[A-Za-z]", bare))) == 1 and re.search(r"\d", bare) is not None
    return has_one_unknown and ("^" not in side or value == "0")


def _is_restated(first: str, second: str) -> bool:
    """Of two numbers: in another unit, as `2 m = 200 cm`, or rounded, as `1/3 = 0.33`."""
    before, after = read_quantity(first), read_quantity(second)
    if not can_be_the_same(before.unit, after.unit):
        return True
    exact, rounded = read_number(before.value), read_number(after.value)
    assert exact is not None and rounded is not None
    return rounded.last_place is not None and abs(exact.value - rounded.value) < rounded.last_place


def _values_are_equal(given: str, reference: str) -> bool:
    given, reference = _column_as_point(given), _column_as_point(reference)
    given_inside, wanted_inside = inside_brackets(given), inside_brackets(reference)
    if given_inside and wanted_inside and "," in wanted_inside:  # a point or an interval
        given_items, wanted_items = (split(inside, has_thousands=False) for inside in (given_inside, wanted_inside))
        has_same_form = (given[0], given[-1], len(given_items)) == (reference[0], reference[-1], len(wanted_items))
        return has_same_form and all(map(_values_are_equal, given_items, wanted_items))

    is_a_product = len(reference) <= 2 and reference.islower()  # such as xy
    if WORDS.fullmatch(given) and WORDS.fullmatch(reference):
        if given.replace(" ", "").casefold() == reference.replace(" ", "").casefold():
            return True
        return is_a_product and reference != "no" and sorted(given) == sorted(reference)
    ours, theirs = read_quantity(given), read_quantity(reference)
    if _has_unit_as_variable(given, ours, theirs) or _has_unit_as_variable(reference, theirs, ours):
        return _formulas_are_equal(given, reference)
    return _quantities_are_equal(ours, theirs)


def _column_as_point(text: str) -> str:
    column = COLUMN.fullmatch(text)
    if not column:
        return text
    entries = [entry.strip() for entry in column[2].split("\\\\")]
    return f"({', '.join(filter(None, entries))})"


def _has_unit_as_variable(text: str, quantity: Quantity, other: Quantity) -> bool:
    """The m of `3 m` is no metre if the other answer is `m + 2m`."""
    letters = set(re.findall("[A-Za-z]", text.removeprefix(quantity.value)))
    variables = set(re.sub(r"\\[a-zA-Z]+", "", other.value))
    return bool(quantity.unit and letters) and letters <= variables


def _quantities_are_equal(given: Quantity, reference: Quantity) -> bool:
    if not can_be_the_same(given.unit, reference.unit):
        return False
    if CLOCK.fullmatch(reference.value):  # as a ratio, 4:30 would be 2:15
        return given.value.lstrip("0") == reference.value.lstrip("0")
    digits, wanted_digits = IN_A_BASE.fullmatch(given.value), IN_A_BASE.fullmatch(reference.value)
    if digits and wanted_digits and (digits[2] or wanted_digits[2]):  # like a unit, the base may be left out
        return digits[1] == wanted_digits[1] and len({digits[2], wanted_digits[2]} - {None}) == 1
    number, wanted = read_number(given.value), read_number(reference.value)
    if number is None or wanted is None:
        is_unfinished = wanted is not None and _is_arithmetic(given.value)  # it may be a copy of the question
        return not is_unfinished and _formulas_are_equal(given.value, reference.value)
    if are_close(number, wanted):
        return True
    if PERCENT in given.unit and not reference.unit:
        return are_close(_hundredth(number), wanted)
    if PERCENT in reference.unit and not given.unit:
        return are_close(number, _hundredth(wanted))
    return False


def _hundredth(number: Number) -> Number:
    return Number(number.value / 100, None if number.last_place is None else number.last_place / 100)


def _is_arithmetic(text: str) -> bool:
    return ARITHMETIC.fullmatch(text) is not None and len(re.findall(r"[\d.,]+", text)) > 1


def _formulas_are_equal(given: str, reference: str) -> bool:
    if given == reference:
        return True
    from nemo_rl_mg.rewards.math import formulas  # here, since SymPy takes a second that numbers have no need of

    return formulas.are_equal(given, reference)
