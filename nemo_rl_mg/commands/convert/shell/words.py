"""Reads words: their quotes, escapes and expansions."""

from collections.abc import Callable

from nemo_rl_mg.commands.convert.shell.nodes import (
    Arithmetic,
    Block,
    CommandSubstitution,
    Parameter,
    Part,
    Piece,
    Text,
    Word,
)
from nemo_rl_mg.commands.convert.shell.scanner import METACHARACTER, NAME, Scanner

CONTINUED_LINE = r"\\\n"
PLAIN_TEXT = r"[\w./=-]+|[\s\S]"
PARAMETER_START = (
    r"\$\{(?P<name>[#!]?\w+|[@*#?])?"
    r"(?:\[(?P<index>[^\]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|\^\^|,,|)"
)


class WordReader:
    """A word can hold commands, which are the parser's to read.

    `parse_subshell` reads those of `$(...)` from the scanner, with the closing parenthesis. `parse_script` reads the
    text between backquotes.
    """

    def __init__(
        self, scanner: Scanner, parse_subshell: Callable[[], Block], parse_script: Callable[[str], Block]
    ) -> None:
        self._scanner = scanner
        self._parse_subshell = parse_subshell
        self._parse_script = parse_script

    def words(self) -> list[Word]:
        """Up to an operator, or the end of the line."""
        words: list[Word] = []
        while True:
            self._scanner.skip_blanks()
            word = self.word()
            if not word:
                return words
            words.append(word)

    def word(self, until: str = METACHARACTER) -> Word:
        """Empty if there is none here."""
        scanner = self._scanner
        parts: Word = []
        while not scanner.peek(rf"{until}|\Z"):
            if scanner.take(CONTINUED_LINE):
                continue
            if escape := scanner.take(r"\\(.)"):
                parts.append(Part(Text(escape[1]), is_quoted=True))
            elif string := scanner.take(r"\$?'([^']*)'"):
                parts.append(Part(Text(string[1]), is_quoted=True))
            elif scanner.peek("'"):
                scanner.refuse("a closing '")
            elif scanner.take('"'):
                parts += self._double_quoted()
            else:
                parts.append(Part(self._piece(), is_quoted=False))
        return parts

    def required_word(self, expected: str) -> Word:
        word = self.word()
        if not word:
            self._scanner.refuse(expected)
        return word

    def arithmetic(self) -> Word:
        """What follows `((`, with the two closing parentheses."""
        scanner = self._scanner
        parts: Word = []
        depth = 0
        while True:
            parts += self._quoted(until="[()]")
            if depth == 0 and scanner.take(r"\)\)"):
                return parts
            if scanner.take(r"\("):
                depth += 1
                parts.append(Part(Text("("), is_quoted=True))
            elif depth > 0 and scanner.take(r"\)"):
                depth -= 1
                parts.append(Part(Text(")"), is_quoted=True))
            else:
                scanner.refuse("a closing ))")

    def _double_quoted(self) -> Word:
        parts = self._quoted(until='"')
        self._scanner.expect('"', 'a closing "')
        if not parts:  # "" is a word, unlike nothing
            return [Part(Text(""), is_quoted=True)]
        return parts

    def _quoted(self, until: str) -> Word:
        """By the rules of double quotes."""
        scanner = self._scanner
        parts: Word = []
        while not scanner.peek(rf"{until}|\Z"):
            if scanner.take(CONTINUED_LINE):
                continue
            if escape := scanner.take(r'\\([$`"\\])'):
                parts.append(Part(Text(escape[1]), is_quoted=True))
            elif scanner.take('"'):  # within arithmetic
                parts += self._double_quoted()
            else:
                parts.append(Part(self._piece(), is_quoted=True))
        return parts

    def _piece(self) -> Piece:
        """An expansion, or else some plain text."""
        scanner = self._scanner
        start = scanner.position
        if scanner.take(r"\$\(\("):
            return Arithmetic(self.arithmetic())
        if scanner.take(r"\$\("):
            body = self._parse_subshell()
            return CommandSubstitution(body, scanner.text[start : scanner.position])
        if backquoted := scanner.take("`([^`]*)`"):
            return CommandSubstitution(self._parse_script(backquoted[1]), backquoted[0])
        if variable := scanner.take(rf"\$({NAME}|[\d@*#?$!])"):
            return Parameter(variable[1])
        if parameter := scanner.take(PARAMETER_START):
            operand = self.word(until=r"\}")
            scanner.expect(r"\}", "a closing }")
            name = parameter["name"] or "!"  # a form that is not followed counts as unknown, as ${!A} does
            return Parameter(name, parameter["index"] or "", parameter["operator"], operand)
        return Text(scanner.expect(PLAIN_TEXT, "a word")[0])


def plain_text(word: Word) -> str:
    """Without its expansions."""
    return "".join(part.piece.text for part in word if isinstance(part.piece, Text))
