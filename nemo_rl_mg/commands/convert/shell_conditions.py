"""Bash's arithmetic and tests. A test that can't be decided gives a mark, in place of true or false."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable
from typing import Any

from nemo_rl_mg.commands.convert.unknowns import mark_in, unknown, without_unset
from nemo_rl_mg.errors import InputError

Status = bool | str


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Pow: lambda a, b: a ** min(b, 64 + b % 2),
    ast.LShift: lambda a, b: a << min(b, 64),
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
    values = {name: variable(name) for name in re.findall(r"\b[A-Za-z_]\w*", text)}
    if mark := mark_in(values):
        return mark

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = int(values[name] or 0)
            case ast.UnaryOp(sign, operand):
                result = OPERATORS[type(sign)](value(operand))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                result = int(OPERATORS[type(sign)](value(left), value(right)))
            case _:
                raise ValueError
        if abs(result) >= 2**63:
            raise OverflowError
        return result

    try:
        return str(value(ast.parse(text, mode="eval").body))
    except (ZeroDivisionError, OverflowError) as error:
        raise InputError(f"$(({text:.80})) divides by zero, or is too large.") from error
    except (SyntaxError, ValueError, KeyError, MemoryError):
        return unknown(f"$(({text}))")


def negate(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def combine(first: Status, second: Status, decisive: bool) -> Status:
    """`or` if true is decisive, `and` if false is."""
    return decisive if first is decisive or second is decisive else mark_in([first, second]) or not decisive


def decide(words: list[str], has_patterns: bool = False) -> Status:
    """What is between the brackets of a test."""
    words = [without_unset(word) for word in words]
    undecided = mark_in(words) or unknown(f"[ {' '.join(words)} ]")
    if "(" in words:
        return undecided
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((at for at, word in enumerate(words) if at and word in joiners), 0):
            return combine(decide(words[:at], has_patterns), decide(words[at + 1 :], has_patterns), decisive)
    match words:
        case ["!", *rest] if rest:
            return negate(decide(rest, has_patterns))
        case _ if mark_in(words):
            return undecided
        case [] | ["-z", _]:
            return words[1:] == [""]
        case [text] | ["-n", text]:
            return bool(text)
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatch.fnmatchcase(left, right) if has_patterns else left == right) != (sign == "!=")
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as sign, right]:
            if re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
                return bool(getattr(operator, sign[1:])(int(left), int(right)))
    return undecided
