"""Bash's arithmetic and tests. A test that can't be decided gives a mark, in place of true or false."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable

from nemo_rl_mg.commands.convert.unknowns import mark_in, unknown, without_unset
from nemo_rl_mg.errors import InputError

Status = bool | str  # whether a command succeeds, or the mark of what that depends on


def _quotient(a: int, b: int) -> int:
    """Bash rounds towards 0, and Python down: -7 / 2 is -3."""
    magnitude = abs(a) // abs(b)
    return magnitude if (a < 0) == (b < 0) else -magnitude


def _remainder(a: int, b: int) -> int:
    return a - b * _quotient(a, b)


def _power(a: int, b: int) -> int:
    """A larger exponent would overflow all the same, but slowly. The cap keeps its parity, for a base of -1."""
    return a ** min(b, 64 + b % 2)


def _shift_left(a: int, b: int) -> int:
    return a << min(b, 64)


OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: _remainder,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Pow: _power,
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def calculate(expression: str, variable: Callable[[str], str]) -> str:
    """A whole number, or a mark."""
    text = " ".join(expression.split()) or "0"
    if mark := mark_in(text):
        return mark
    variables = {name: variable(name) for name in re.findall(r"\b[A-Za-z_]\w*", text)}
    if mark := mark_in(variables):
        return mark
    try:
        return str(_evaluate(ast.parse(text, mode="eval").body, variables))
    except (ZeroDivisionError, OverflowError) as error:
        raise InputError(f"$(({text:.80})) divides by zero, or is too large.") from error
    except (SyntaxError, ValueError, KeyError, MemoryError):
        return unknown(f"$(({text}))")


def _evaluate(node: ast.expr, variables: dict[str, str]) -> int:
    match node:
        case ast.Constant(int(number)):
            result = number
        case ast.Name(name):
            result = int(variables[name] or 0)
        case ast.UnaryOp(sign, operand):
            result = OPERATORS[type(sign)](_evaluate(operand, variables))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            function = OPERATORS[type(sign)]
            result = int(function(_evaluate(left, variables), _evaluate(right, variables)))
        case _:
            raise ValueError
    if abs(result) >= 2**63:
        raise OverflowError
    return result


def negate(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def either(first: Status, second: Status) -> Status:
    if first is True or second is True:
        return True
    if mark := mark_in([first, second]):
        return mark
    return False


def both(first: Status, second: Status) -> Status:
    if first is False or second is False:
        return False
    if mark := mark_in([first, second]):
        return mark
    return True


def decide(words: list[str], has_patterns: bool = False) -> Status:
    """What is between the brackets of a test. Within double brackets, the right side of == is a pattern."""
    words = [without_unset(word) for word in words]
    undecided = mark_in(words) or unknown(f"[ {' '.join(words)} ]")
    if "(" in words:
        return undecided
    # "Or" binds less tightly, so it is split at first.
    for joiners, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        for index in range(1, len(words)):
            if words[index] in joiners:
                return combine(decide(words[:index], has_patterns), decide(words[index + 1 :], has_patterns))
    match words:
        case ["!", *rest] if rest:
            return negate(decide(rest, has_patterns))
        case _ if mark_in(words):
            return undecided
        case []:
            return False
        case ["-z", text]:
            return not text
        case [text] | ["-n", text]:
            return bool(text)
        case [left, "=" | "==" | "!=" as sign, right]:
            is_equal = fnmatch.fnmatchcase(left, right) if has_patterns else left == right
            return not is_equal if sign == "!=" else is_equal
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as sign, right]:
            if re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
                compare = getattr(operator, sign.removeprefix("-"))
                return bool(compare(int(left), int(right)))
    return undecided
