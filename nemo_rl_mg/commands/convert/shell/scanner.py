"""A position in a script's text, which the parser and the word reader move forward together."""

import re
from typing import NoReturn

from nemo_rl_mg.errors import InputError

NAME = r"[A-Za-z_]\w*"
METACHARACTER = r"[\s;&|()<>]"
WORD_END = rf"(?={METACHARACTER}|\Z)"
BLANKS = r"(?:[ \t]|\\\n)*(?:#[^\n]*)?"  # spaces, continued lines, and a comment


class Scanner:
    """Each `pattern` is a regular expression that must match at the position."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self._here_document_delimiters: list[str] = []

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.position)

    def take(self, pattern: str) -> re.Match[str] | None:
        found = self.peek(pattern)
        if found:
            self.position = found.end()
        return found

    def take_token(self, pattern: str) -> re.Match[str] | None:
        """After any blanks."""
        self.skip_blanks()
        return self.take(pattern)

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        found = self.take(pattern)
        if not found:
            self.refuse(description)
        return found

    def expect_token(self, pattern: str, description: str) -> re.Match[str]:
        """After any blanks."""
        self.skip_blanks()
        return self.expect(pattern, description)

    def skip_blanks(self) -> None:
        self.take(BLANKS)

    def skip_blank_lines(self) -> None:
        while self.take_token(r"\n"):
            self._skip_here_documents()

    def await_here_document(self, delimiter: str) -> None:
        """Its text starts only after this line ends."""
        self._here_document_delimiters.append(delimiter)

    def refuse(self, expected: str) -> NoReturn:
        line = self.text.count("\n", 0, self.position) + 1
        rest_of_line = self.text[self.position :].partition("\n")[0][:40]
        found = repr(rest_of_line) if rest_of_line else "the end"
        raise InputError(f"line {line}: expected {expected}, not {found}.")

    def _skip_here_documents(self) -> None:
        for delimiter in self._here_document_delimiters:
            self.expect(rf"(?:.*\n)*?\t*{re.escape(delimiter)}(?:\n|\Z)", f"a closing {delimiter}")
        self._here_document_delimiters.clear()
