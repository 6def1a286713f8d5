"""Expands a script's words, with variables of its own. Nothing here reads the environment or a file."""

import fnmatch
import glob
import re
from collections.abc import Callable

from nemo_rl_mg.commands.convert.shell_conditions import calculate
from nemo_rl_mg.commands.convert.shell_syntax import Node, Word
from nemo_rl_mg.commands.convert.unknowns import UNKNOWN, mark_in, unknown, unset, without_unset
from nemo_rl_mg.errors import InputError

MOST_WORK = 500_000  # commands, words and characters; a long real script takes a tenth


class Expander:
    def __init__(self, output_of: Callable[[Node, str], str]) -> None:
        self.variables: dict[str, list[str]] = {"HOME": ["~"], "@": []}  # a plain variable is an array of one
        self._output_of, self._work = output_of, 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise InputError("it loops or grows for longer than a launch script should.")

    def fields(self, words: list[Word]) -> list[str]:
        return [field for word in words for field in self._fields(word)]

    def text(self, word: Word) -> str:
        return "".join(" ".join(self._values(part.node)) for part in word)

    def pattern(self, word: Word) -> str:
        return without_unset("".join((glob.escape if part.is_quoted else str)(self.text([part])) for part in word))

    def calculate(self, expression: str) -> str:
        return calculate(expression, lambda name: (self.variables.get(name) or [unset(name)])[0])

    def _fields(self, word: Word) -> list[str]:
        fields: list[str | None] = [None]  # None is dropped, unlike a quoted empty word
        for node, is_quoted in word:
            values = self._values(node)
            if node[0] == "parameter" and node[3] in ("-", ":-", "+", ":+") and not is_quoted:
                is_quoted = bool(node[4]) and all(part.is_quoted for part in node[4])
            if node[0] != "text" and not is_quoted:
                values = re.sub(r"(\0[^\0]*\0)|\s+", lambda found: found[1] or "\n", " ".join(values)).split("\n")
            for at, value in enumerate(values):
                fields += [None] * bool(at)
                if value or is_quoted:
                    fields[-1] = (fields[-1] or "") + value
        return [field for field in fields if field is not None]

    def _values(self, node: Node) -> list[str]:
        match node:
            case ("arithmetic", word):
                values = [self.calculate(self.text(word))]
            case ("output", block, text):
                values = [self._output_of(block, text)]
            case ("parameter", name, index, sign, operand):
                values = self._parameter(name, index, sign, operand)
            case _:
                values = [node[1]]
        self.spend(sum(len(value) + 1 for value in values))
        return values

    def _parameter(self, name: str, index: str, sign: str, operand: Word) -> list[str]:
        found = self._look_up(name, index)
        values = found if found is not None else [] if index in ("@", "*") else [unset(name)]
        text = without_unset(" ".join(values))
        is_missing = not text if sign.startswith(":") else not found
        match sign.lstrip(":"):
            case "" if not operand:
                return [" ".join(values)] if "*" in (name, index) else values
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
                is_array = len(operand) == 1 and operand[0].is_quoted
                return [] if is_missing else self._values(operand[0].node) if is_array else [self.text(operand)]
        return [mark_in(value) or self._edit(value, name, sign, operand) for value in values]

    def _look_up(self, name: str, index: str) -> list[str] | None:
        if name.startswith("#"):
            values = self._look_up(name[1:] or "@", index) or []
            return [mark_in(values) or str(len(values if name == "#" or index in ("@", "*") else "".join(values)))]
        if name in ("0", "?", "$", "PWD", "RANDOM", "BASH_SOURCE") or name.startswith("!"):
            return [unknown(f"${name}")]
        if name in ("@", "*") or index in ("@", "*"):
            return self.variables.get(name.replace("*", "@"))
        place = self.calculate(f"{name} - 1" if name.isdigit() else index)
        if mark_in(place):
            return [place]
        return self.variables.get("@" if name.isdigit() else name, [])[int(place) :][:1] or None

    def _edit(self, value: str, name: str, sign: str, operand: Word) -> str:
        pattern, cuts = self.pattern(operand), range(len(value) + 1)
        if sign in ("^^", ",,"):
            return value.upper() if sign == "^^" else value.lower()
        if sign in ("#", "##", "%", "%%") and not mark_in(pattern):
            self.spend(len(value) ** 2 // 100)
            for cut in cuts if sign in ("#", "%%") else reversed(cuts):
                removed, kept = (value[:cut], value[cut:])[:: 1 if "#" in sign else -1]
                if fnmatch.fnmatchcase(removed, pattern):
                    return kept
            return value
        if sign in ("/", "//") and (found := re.fullmatch(r"(/?[^/*?\[#%\0]*)(?:/([^\0]*))?", pattern)) and found[1]:
            self.spend(value.count(found[1]) * len(pattern))
            return value.replace(found[1], found[2] or "", -1 if sign == "//" else 1)
        return unknown(f"${{{name}{sign}{pattern}}}")
