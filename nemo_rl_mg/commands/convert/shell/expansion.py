"""Expands a script's words, with variables of its own. Nothing here reads the environment or a file."""

import fnmatch
import glob
import re
from collections.abc import Callable

from nemo_rl_mg.commands.convert.shell.conditions import calculate
from nemo_rl_mg.commands.convert.shell.nodes import Arithmetic, CommandSubstitution, Parameter, Part, Piece, Text, Word
from nemo_rl_mg.commands.convert.unknowns import UNKNOWN, UNKNOWN_MARK, mark_in, unknown, unset, without_unset
from nemo_rl_mg.errors import InputError

MOST_WORK = 500_000  # commands, words and characters; a long real script takes a tenth
KNOWN_ONLY_WHEN_RUN = ("0", "?", "$", "RANDOM", "BASH_SOURCE")
ALL_ELEMENTS = ("@", "*")
# The `old/new` of ${name/old/new}, where `old` is plain text and not a pattern.
REPLACEMENT = re.compile(rf"(?P<old>/?[^/*?\[#%{UNKNOWN}]*)(?:/(?P<new>[^{UNKNOWN}]*))?")


class Expander:
    def __init__(self, output_of: Callable[[CommandSubstitution], str]) -> None:
        # A plain variable is an array of one.
        self.variables: dict[str, list[str]] = {"HOME": ["~"], "PWD": ["."], "@": []}
        self._output_of = output_of
        self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise InputError("it loops or grows for longer than a launch script should.")

    def fields(self, words: list[Word]) -> list[str]:
        """As a command's arguments, with word splitting."""
        fields = []
        for word in words:
            fields += self._fields(word)
        return fields

    def text(self, word: Word) -> str:
        """As an assignment's value, without word splitting."""
        return "".join(" ".join(self._values(part.piece)) for part in word)

    def pattern(self, word: Word) -> str:
        """For fnmatch. What is quoted stands for itself."""
        pattern = ""
        for part in word:
            text = self.text([part])
            pattern += glob.escape(text) if part.is_quoted else text
        return without_unset(pattern)

    def calculate(self, expression: str) -> str:
        return calculate(expression, self._first_element)

    def _first_element(self, name: str) -> str:
        values = self.variables.get(name)
        return values[0] if values else unset(name)

    def _fields(self, word: Word) -> list[str]:
        """A part's first value joins the field before it: with A="1 2", `x${A}y` gives `x1` and `2y`."""
        fields: list[str | None] = [None]  # None is dropped, unlike a quoted empty word
        for part in word:
            values = self._values(part.piece)
            is_quoted = part.is_quoted or _has_quoted_operand(part)
            if not is_quoted and not isinstance(part.piece, Text):
                values = _split_at_spaces(" ".join(values))
            for index, value in enumerate(values):
                if index > 0:
                    fields.append(None)
                if value or is_quoted:
                    fields[-1] = (fields[-1] or "") + value
        return [field for field in fields if field is not None]

    def _values(self, piece: Piece) -> list[str]:
        match piece:
            case Text(text):
                values = [text]
            case Arithmetic(expression):
                values = [self.calculate(self.text(expression))]
            case CommandSubstitution():
                values = [self._output_of(piece)]
            case Parameter():
                values = self._parameter(piece)
        self.spend(sum(len(value) + 1 for value in values))
        return values

    def _parameter(self, parameter: Parameter) -> list[str]:
        name = parameter.name
        operand = parameter.operand
        found = self._look_up(name, parameter.index)
        if found is not None:
            values = found
        elif parameter.index in ALL_ELEMENTS:
            values = []
        else:
            values = [unset(name)]
        text = without_unset(" ".join(values))
        # With a colon, as in ${A:-1}, an empty variable counts as missing too.
        is_missing = not text if parameter.operator.startswith(":") else not found

        match parameter.operator.lstrip(":"):
            case "" if not operand:
                is_joined = "*" in (name, parameter.index)
                return [" ".join(values)] if is_joined else values
            case "-" | "=" | "?" if not is_missing:
                return values
            case "-":
                return [self.text(operand)] if operand else []
            case "=":
                self.variables[name] = [self.text(operand)]
                return self.variables[name]
            case "?":
                return [unset(name)]
            case "+" if UNKNOWN not in text:
                if is_missing:
                    return []
                if len(operand) == 1 and operand[0].is_quoted:  # ${A[@]+"${A[@]}"} keeps the elements apart
                    return self._values(operand[0].piece)
                return [self.text(operand)]
        return [self._edited(value, parameter) for value in values]

    def _look_up(self, name: str, index: str) -> list[str] | None:
        """None if it is not set."""
        if name.startswith("#"):
            return [self._length(name.removeprefix("#"), index)]
        if name in KNOWN_ONLY_WHEN_RUN or name.startswith("!"):
            return [unknown(f"${name}")]
        if name in ALL_ELEMENTS:
            return self.variables.get("@")
        if index in ALL_ELEMENTS:
            return self.variables.get(name)
        if name.isdigit():  # $1 is element 0 of the arguments
            index = f"{name} - 1"
            name = "@"
        position = self.calculate(index)
        if mark_in(position):
            return [position]
        from_there = self.variables.get(name, [])[int(position) :]
        return [from_there[0]] if from_there else None

    def _length(self, name: str, index: str) -> str:
        """`$#` and `${#A[@]}` count elements, and `${#A}` counts characters."""
        values = self._look_up(name or "@", index) or []
        if mark := mark_in(values):
            return mark
        if not name or index in ALL_ELEMENTS:
            return str(len(values))
        return str(len("".join(values)))

    def _edited(self, value: str, parameter: Parameter) -> str:
        """By an operator that changes a value's text."""
        if mark := mark_in(value):
            return mark
        operator = parameter.operator
        pattern = self.pattern(parameter.operand)
        if operator == "^^":
            return value.upper()
        if operator == ",,":
            return value.lower()
        if operator in ("#", "##", "%", "%%") and not mark_in(pattern):
            self.spend(len(value) ** 2 // 100)
            return _trimmed(value, operator, pattern)
        replacement = REPLACEMENT.fullmatch(pattern)
        if operator in ("/", "//") and replacement and replacement["old"]:
            self.spend(value.count(replacement["old"]) * len(pattern))
            count = -1 if operator == "//" else 1
            return value.replace(replacement["old"], replacement["new"] or "", count)
        return unknown(f"${{{parameter.name}{operator}{pattern}}}")


def _has_quoted_operand(part: Part) -> bool:
    """`${A:-"b c"}` is not split, though the expansion itself is in no quotes."""
    piece = part.piece
    if not isinstance(piece, Parameter) or piece.operator not in ("-", ":-", "+", ":+"):
        return False
    return bool(piece.operand) and all(inner.is_quoted for inner in piece.operand)


def _split_at_spaces(text: str) -> list[str]:
    """Not at those within a mark. Space at either end gives an empty value there, which ends a field."""
    mark_or_space = rf"({UNKNOWN_MARK})|\s+"
    one_a_line = re.sub(mark_or_space, lambda found: found[1] or "\n", text)
    return one_a_line.split("\n")


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """`#` removes the shortest prefix that matches, and `%` the shortest suffix. Doubled, they remove the longest."""
    lengths = list(range(len(value) + 1))
    if operator in ("##", "%%"):
        lengths.reverse()
    for length in lengths:
        if operator.startswith("#"):
            removed = value[:length]
            kept = value[length:]
        else:
            removed = value[len(value) - length :]
            kept = value[: len(value) - length]
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value
