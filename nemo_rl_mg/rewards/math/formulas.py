"""Whether two LaTeX formulas are the same. math-verify parses them, and they are compared by value.

Its own comparison takes any two values below 1e-15 for equal, and can spend minutes in `simplify` and `solve`.
"""

import re
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from sympy.core.function import AppliedUndef

from nemo_rl_mg.rewards.math.numbers import Number, are_close

type Formula = Any  # one of SymPy's
type Point = dict[str, Formula]  # a value for each variable

TIMEOUT_SECONDS = 5
# How much longer and deeper than the reference an answer may be. The parser's time grows steeply with both.
MORE_CHARACTERS = 80
MORE_DEPTH = 3
MOST_BITS = 200_000  # of any value on the way
DIGITS = 100
# Far from round, of both signs and of several sizes, so that |x| is not x, nor floor(x / 50) zero.
COORDINATES = ("1.3719", "-2.6143", "0.4327", "103.2891")
# The parser works these out as it goes, or they are a way to have the reward do the problem.
COMPUTING = re.compile(r"\\(?:sum|prod|int|lim|det|gcd|lcm|operatorname|begin)")
PROSE = re.compile(r"(?<![\\A-Za-z])[a-z]{4,} [a-z]{3}")  # the parser would take seconds to multiply its letters
# A factorial, or any exponent but a small one that stands alone.
MAY_BE_HUGE = re.compile(r"!|Gamma|\^(?!(?:\d|\{-?\d\d?\})(?![\d^]))")
BINOMIAL = re.compile(r"binom|choose")

# LaTeX only, which has a grammar. math-verify's reader of plain expressions evaluates them as Python.
LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True),
)


class _NoValue(Exception):
    """It is too large, or undefined, or no number."""


def are_equal(given: str, reference: str) -> bool:
    if not _is_worth_parsing(given, reference):
        return False
    if _capitals(given) != _capitals(reference):  # the parser reads R as r
        return False
    # The last resort is an alarm signal, which only the main thread can have.
    seconds = TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        return bool(timeout(seconds)(_parse_and_compare)(given, reference))
    except (TimeoutException, Exception):  # the parser and SymPy raise all kinds on text that means nothing
        return False


def _is_worth_parsing(given: str, reference: str) -> bool:
    if len(given) > 2 * len(reference) + MORE_CHARACTERS or _depth(given) > _depth(reference) + MORE_DEPTH:
        return False
    if PROSE.search(given) or PROSE.search(reference):
        return False
    if "," in given and (MAY_BE_HUGE.search(given) or given.count("^") > 2):
        return False  # the parser works out an interval's ends, before we can size them
    if BINOMIAL.search(given) and re.search(r"\d{5}", given):
        return False
    return set(COMPUTING.findall(given)) <= set(COMPUTING.findall(reference))


def _capitals(text: str) -> set[str]:
    return set(re.findall("[A-Z]", re.sub(r"\\mathbb ?\{?\w|\\[a-zA-Z]+", "", text)))


def _depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        deepest = max(deepest, depth)
    return deepest + text.count("|") // 2


def _parse_and_compare(given: str, reference: str) -> bool:
    ours, theirs = _parse(given), _parse(reference)
    return ours is not None and theirs is not None and _are_equal(ours, theirs)


def _parse(text: str) -> Formula | None:
    text = re.sub(r"(?<![\\a-zA-Z])([a-eh-z]) ?\(", r"\1 \\cdot (", text)  # in n(n + 1), n is no function
    text = text.replace("%", r"\%")
    found = math_verify.parser.extract_target_from_pred(
        rf"\boxed{{{text}}}", math_verify.parser.get_extraction_regexes([LATEX]), extraction_mode="first_match"
    )
    return found[0] if found else None


def _are_equal(given: Formula, reference: Formula) -> bool:
    if given == reference:
        return True
    if isinstance(reference, sympy.MatrixBase):
        is_alike = isinstance(given, sympy.MatrixBase) and given.shape == reference.shape
        return is_alike and all(map(_are_equal, given, reference))
    if isinstance(given, sympy.Rel) and isinstance(reference, sympy.Rel):
        return _relations_are_equal(given, reference)
    if isinstance(given, sympy.And) and isinstance(reference, sympy.And):
        return _match_in_any_order(given.args, reference.args)
    if isinstance(given, sympy.Expr) and isinstance(reference, sympy.Expr):
        return _expressions_are_equal(given, reference)
    return _sets_are_equal(_as_set(given), _as_set(reference))


def _match_in_any_order(given: tuple[Formula, ...], reference: tuple[Formula, ...]) -> bool:
    return len(given) == len(reference) and all(any(_are_equal(ours, one) for ours in given) for one in reference)


def _as_set(formula: Formula) -> Formula:
    r"""The interval of `x \in (1, 2]` or of `1 < x \le 2`."""
    if isinstance(formula, sympy.Rel) and isinstance(formula.rhs, sympy.Set):
        return formula.rhs
    relations = formula.args if isinstance(formula, sympy.And) else [formula]
    if not all(isinstance(one, sympy.Rel) and (one.lhs.is_Symbol or one.rhs.is_Symbol) for one in relations):
        return formula
    for relation in relations:
        bound = relation.rhs if relation.lhs.is_Symbol else relation.lhs
        _value(bound, {}, DIGITS)  # which raises unless it is a number of a sane size
    return formula.as_set()


def _sets_are_equal(given: Formula, reference: Formula) -> bool:
    if isinstance(given, sympy.Interval) and isinstance(reference, sympy.Interval):
        has_same_ends = (given.left_open, given.right_open) == (reference.left_open, reference.right_open)
        return has_same_ends and _are_equal(given.start, reference.start) and _are_equal(given.end, reference.end)
    if isinstance(given, sympy.Tuple) and isinstance(reference, sympy.Tuple):
        return len(given) == len(reference) and all(map(_are_equal, given, reference))
    for kind in (sympy.Union, sympy.FiniteSet):
        if isinstance(given, kind) and isinstance(reference, kind):
            return _match_in_any_order(given.args, reference.args)
    return False


def _relations_are_equal(given: Formula, reference: Formula) -> bool:
    """With all on one side, one is a multiple of the other. For inequalities, a positive one."""
    given, reference = (one.reversed if one.rel_op in (">", ">=") else one for one in (given, reference))
    if given.rel_op != reference.rel_op:
        return False
    if isinstance(reference.rhs, sympy.Set):
        return given.lhs == reference.lhs and _are_equal(given.rhs, reference.rhs)
    ratios = []
    for point in _points(given, reference):
        ours, theirs = (_value(one.lhs, point, DIGITS) - _value(one.rhs, point, DIGITS) for one in (given, reference))
        ratios.append((ours / theirs).evalf(DIGITS))
    is_constant = all(abs(ratio / ratios[0] - 1) < 10 ** (-DIGITS // 2) for ratio in ratios)
    return len(ratios) > 1 and is_constant and (given.rel_op in ("==", "!=") or ratios[0] > 0)


def _expressions_are_equal(given: Formula, reference: Formula) -> bool:
    verdicts = []
    for point in _points(given, reference):
        try:
            verdicts.append(_are_equal_at(point, given, reference))
        except _NoValue:
            continue
    return bool(verdicts) and all(verdicts)


def _points(given: Formula, reference: Formula) -> Iterator[Point]:
    names = sorted({str(symbol) for symbol in given.free_symbols | reference.free_symbols} - {"i"})
    for start in range(len(COORDINATES) if names else 1):
        yield {
            name: sympy.Rational(COORDINATES[(start + index) % len(COORDINATES)]) + sympy.Rational(index**2, 97)
            for index, name in enumerate(names)
        }


def _are_equal_at(point: Point, given: Formula, reference: Formula) -> bool:
    ours, theirs = _value(given, point, DIGITS), _value(reference, point, DIGITS)
    if not point and ours.is_real and theirs.is_real and (given.is_Float or reference.is_Float):
        return are_close(_as_number(given, ours), _as_number(reference, theirs))
    gap = abs(ours - theirs)
    if gap.is_Rational:
        return gap == 0
    # A gap that is only rounding shrinks with more digits. A real one stays, however small it is.
    finer_gap = abs(_value(given, point, 2 * DIGITS) - _value(reference, point, 2 * DIGITS))
    size = max(abs(ours), abs(theirs))
    return bool(finer_gap <= max(gap * sympy.Rational(1, 10**50), size * sympy.Rational(1, 10 ** (2 * DIGITS - 20))))


def _as_number(formula: Formula, value: Formula) -> Number:
    exact = sympy.Rational(value)
    fraction = Fraction(exact.p, exact.q)
    if not formula.is_Float:
        return Number(fraction)
    places = 0
    while (fraction * 10**places).denominator > 1:
        places += 1
    return Number(fraction, Fraction(1, 10**places))


def _value(formula: Formula, point: Point, digits: int) -> Formula:
    """Exact while it is rational, so that 2^{2000} - 1 is not 2^{2000}. Each step is sized before it is taken."""
    if formula.is_Symbol:
        if str(formula) == "i":
            return sympy.I
        if str(formula) not in point:
            raise _NoValue
        return point[str(formula)]
    if formula.is_Float:
        return sympy.Rational(str(formula))
    if isinstance(formula, sympy.UnevaluatedExpr):
        return _value(formula.args[0], point, digits)
    if not isinstance(formula, sympy.Expr):
        raise _NoValue
    arguments = [_value(argument, point, digits) for argument in formula.args]
    if _bits_of_result(formula, arguments) > MOST_BITS:
        raise _NoValue
    value = _apply(formula, arguments, digits)
    if not value.is_Rational:
        value = value.evalf(digits)
    if not (value.is_number and value.is_finite):
        raise _NoValue
    return value


def _apply(formula: Formula, arguments: list[Formula], digits: int) -> Formula:
    """Its outermost operation, on these values."""
    if isinstance(formula, AppliedUndef):  # for f(x), any function will do that differs by name and has no symmetry
        weighted = sum(place * argument for place, argument in enumerate(arguments, start=1))
        return sympy.sin(sum(map(ord, formula.name)) + weighted)
    if formula.is_Pow and not arguments[1].is_Integer:
        base, exponent = arguments
        base = base.evalf(digits)  # an exact root would factorise it
        if base.is_negative and exponent.is_Rational and exponent.q % 2 == 1:  # the cube root of -8 is -2
            return (-1) ** (exponent.p % 2) * (-base) ** exponent
        return base**exponent
    return formula.func(*arguments) if arguments else formula


def _bits_of_result(formula: Formula, arguments: list[Formula]) -> Formula:
    """Roughly, and no fewer."""
    if formula.is_Add or formula.is_Mul:
        return sum(map(_bits, arguments))
    if formula.is_Pow:
        base, exponent = arguments
        return _bits(base) * abs(exponent)
    if isinstance(formula, sympy.log | sympy.Abs | sympy.floor | sympy.ceiling):
        return 0
    return sum(abs(argument) * _bits(argument) for argument in arguments)  # as for a factorial


def _bits(value: Formula) -> int:
    if value.is_Rational:
        return int(max(abs(value.p), value.q).bit_length())
    return 1 if value.is_zero else 1 + int(abs(sympy.log(abs(value).evalf(5), 2)))
