"""Fills in `${key}` and `${resolver:a,b}`.

OmegaConf's is not used: its resolvers are the whole process's, and can read the environment.
"""

import operator
import re
from collections.abc import Callable

from nemo_rl_mg.commands.convert.unknowns import mark_in, unknown
from nemo_rl_mg.commands.convert.values import MOST_VALUES, Values, as_number, is_number, nest, under
from nemo_rl_mg.errors import InputError

RESOLVERS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
OPENING_OR_CLOSING = re.compile(r"((?<!\\)\\*\$\{|\})")  # `${` with the backslashes before it, or `}`
WORK_PER_VALUE = 10


class Interpolator:
    """A `chain` is the keys whose interpolations led here, from the one that was asked for."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._work = 0

    def value(self, key: str, chain: tuple[str, ...] = ()) -> object:
        """Of a key or a whole section."""
        is_circular = key in chain
        chain = (*chain, key)
        if is_circular:
            raise InputError(f"settings refer to each other in a circle: {' -> '.join(chain)}.")
        if key in self._values:
            return self._fill(self._values[key], chain)
        section = under(self._values, key)
        if not section:
            return unknown(f"${{{key}}}")
        return nest({name: self.value(f"{key}.{name}", chain) for name in section})

    def _fill(self, value: object, chain: tuple[str, ...]) -> object:
        self._work += WORK_PER_VALUE
        if isinstance(value, str):
            self._work += len(value)
        if self._work > MOST_VALUES:
            raise InputError(f"{chain[0]}: the settings grow too large.")
        if isinstance(value, list):
            return [self._fill(item, chain) for item in value]
        if isinstance(value, dict):
            return {name: self._fill(item, chain) for name, item in value.items()}
        if isinstance(value, str):
            return self._fill_text(value, chain)
        return value

    def _fill_text(self, text: str, chain: tuple[str, ...]) -> object:
        levels: list[list[object]] = [[]]  # the pieces of the text, and of each interpolation that is open
        for token in OPENING_OR_CLOSING.split(text):
            if token.endswith("${"):
                # Each pair of backslashes stands for one. An odd one out makes the ${ plain text.
                backslashes = token.count("\\")
                literal = "\\" * (backslashes // 2)
                if backslashes % 2 == 1:
                    levels[-1].append(literal + "${")
                    continue
                if literal:
                    levels[-1].append(literal)
                levels.append([])
            elif token == "}" and len(levels) > 1:
                expression = _joined(levels.pop()).strip()
                levels[-1].append(self._evaluate(expression, chain))
            elif token:
                levels[-1].append(token)
        if len(levels) > 1:
            return unknown(text)
        pieces = levels[0]
        # An interpolation with nothing around it keeps its value's type.
        return pieces[0] if len(pieces) == 1 else _joined(pieces)

    def _evaluate(self, expression: str, chain: tuple[str, ...]) -> object:
        if mark := mark_in(expression):
            return mark
        if ":" in expression:
            return _call_resolver(expression)
        return self.value(_absolute_key(expression, within=chain[-1]), chain)


def _absolute_key(reference: str, within: str) -> str:
    """Within `a.b.c`, `.x` is `a.b.x`, `..x` is `a.x`, and `x` is itself."""
    name = reference.lstrip(".")
    levels_up = len(reference) - len(name)
    if levels_up == 0:
        return name
    sections = within.split(".")[:-levels_up]
    return ".".join([*sections, name])


def _call_resolver(expression: str) -> float | str:
    """A number, or a mark."""
    name, _, arguments = expression.partition(":")
    numbers = [as_number(argument.strip()) for argument in arguments.split(",")]
    if name in RESOLVERS and len(numbers) == 2 and all(map(is_number, numbers)):
        divides_by_zero = name == "div" and numbers[1] == 0
        if not divides_by_zero:
            return RESOLVERS[name](*numbers)
    return unknown(f"${{{expression}}}")


def _joined(pieces: list[object]) -> str:
    return "".join(str(piece) for piece in pieces)
