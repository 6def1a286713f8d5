"""Parses the part of Bash that launch scripts use. A node is a tuple that starts with its kind."""

import re
from typing import Any, NamedTuple, NoReturn

from nemo_rl_mg.errors import InputError

Node = tuple[Any, ...]

END = r"(?=[\s;&|()<>]|\Z)"
BLANK = r"(?:[ \t]|\\\n)*(?:#[^\n]*)?"
CLOSER = rf"\Z|\)|;[;&]|(?:then|elif|else|fi|do|done|esac|\}}){END}"
NAME = r"[A-Za-z_]\w*"


class Part(NamedTuple):
    node: Node
    is_quoted: bool


Word = list[Part]


class Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._here_documents: list[str] = []

    def script(self) -> Node:
        return self._block(r"\Z")

    def _block(self, closer: str = "") -> Node:
        nodes = []
        while self._skip_lines() and not self._sees(CLOSER):
            nodes.append(self._chain())
            self._token(r"&|;(?![;&])")
        if closer:
            self._expect(closer)
        return ("block", nodes)

    def _chain(self) -> Node:
        links = [("", self._pipeline())]
        while operator := self._token(r"&&|\|\|"):
            self._skip_lines()
            links.append((operator[0], self._pipeline()))
        return ("chain", links)

    def _pipeline(self) -> Node:
        is_negated, nodes = self._token(f"!{END}"), [self._command()]
        while self._redirection() or self._sees(r"\|(?!\|)"):
            if self._take(r"\|(?!\|)&?") and self._skip_lines():
                nodes.append(self._command())
        node = ("pipe", nodes) if len(nodes) > 1 else nodes[0]
        return ("not", node) if is_negated else node

    def _command(self) -> Node:
        if keyword := self._token(rf"(?:if|case|for|while|until|\{{|\[\[){END}|\(\(?"):
            return self._compound(keyword[0])
        if function := self._take(r"function[ \t]+([\w-]+)(?:[ \t]*\(\))?|([\w-]+)[ \t]*\(\)"):
            self._skip_lines()
            return ("function", function[1] or function[2], self._command())
        start, items = self._at, list[Any]()
        while True:
            if self._redirection():
                continue
            is_declaration = all(isinstance(item, tuple) for item in items[_declares(items) :])
            if is_declaration and (target := self._take(rf"({NAME})(\+?)=")):
                value = ("array", self._array()) if self._take(r"\(") else ("word", self._word())
                items.append((target[1], bool(target[2]), *value))
            elif word := self._word():
                items.append(word)
            elif self._at == start:
                self._fail("a command")
            else:
                return ("command", items)

    def _compound(self, keyword: str) -> Node:
        match keyword:
            case "if" | "elif":
                condition, body = self._block("then"), self._block()
                ending = self._expect("elif|else|fi")[0]
                return ("if", condition, body, ("block", []) if ending == "fi" else self._compound(ending))
            case "else":
                return self._block("fi")
            case "case":
                return self._case()
            case "for":
                name = self._expect(NAME)[0]
                words = self._words() if self._token(f"in{END}") else [[Part(("parameter", "@", "", "", []), True)]]
                self._token(";")
                self._skip_lines()
                self._expect("do")
                return ("for", name, words, self._block("done"))
            case "while" | "until":
                condition = self._block("do")
                return ("while", condition if keyword == "while" else ("not", condition), self._block("done"))
            case "[[":
                return self._double_brackets()
            case "((":
                return ("calculate", self._arithmetic())
            case "(":
                return ("pipe", [self._block(r"\)")])
        return self._block(r"\}")

    def _case(self) -> Node:
        self._take(BLANK)
        subject, branches = self._word(), []
        self._skip_lines()
        self._expect("in")
        while self._skip_lines() and not self._take(f"esac{END}"):
            self._take(r"\(")
            patterns = self._words()
            while self._take(r"\|"):
                patterns += self._words()
            self._expect(r"\)")
            branches.append((patterns, self._block()))
            self._take(";;")
        return ("case", subject, branches)

    def _double_brackets(self) -> Node:
        words = []
        while self._skip_lines() and not self._take(rf"\]\]{END}"):
            operator = self._take(r"&&|\|\||[()<>|]")
            words.append([Part(("text", operator[0]), False)] if operator else self._word() or self._fail("]]"))
        return ("test", words)

    def _array(self) -> list[Word]:
        words = []
        while self._skip_lines() and not self._take(r"\)"):
            words.append(self._word() or self._fail("the ) of an array"))
        return words

    def _words(self) -> list[Word]:
        words = []
        while self._take(BLANK) and (word := self._word()):
            words.append(word)
        return words

    def _redirection(self) -> bool:
        if self._token(r"[<>]\("):
            self._block(r"\)")
        elif operator := self._take(r"\d*(?:<<<|<<-?|>>|[<>]&?)|&>>?"):
            self._take(BLANK)
            target = self._word()
            if re.fullmatch(r"\d*<<-?", operator[0]):
                self._here_documents.append(literal(target))
        else:
            return False
        return True

    def _word(self, stop: str = r"[\s;&|()<>]", is_quoted: bool = False) -> Word:
        parts: Word = []
        while not self._sees(rf"{stop}|\Z"):
            if self._take(r"\\\n"):
                continue
            if found := self._take(r'\\([$`"\\])' if is_quoted else r"\\(.)|\$?'([^']*)'"):
                parts.append(Part(("text", found[found.lastindex or 0]), True))
            elif self._take('"'):
                parts += self._word('"', True) or [Part(("text", ""), True)]
                self._take('"') or self._fail('a closing "')
            elif not is_quoted and self._sees("'"):
                self._fail("a closing '")
            else:
                plain = r"[\w./=-]+|[\s\S]"
                parts.append(Part(self._expansion() or ("text", self._expect(plain, "")[0]), is_quoted))
        return parts

    def _expansion(self) -> Node | None:
        start = self._at
        if self._take(r"\$\(\("):
            return ("arithmetic", self._arithmetic())
        if self._take(r"\$\("):
            return ("output", self._block(r"\)"), self._text[start : self._at])
        if found := self._take(r"`([^`]*)`"):
            return ("output", Parser(found[1]).script(), found[0])
        if found := self._take(rf"\$({NAME}|[\d@*#?$!])"):
            return ("parameter", found[1], "", "", [])
        if found := self._take(r"\$\{([#!]?\w+|[@*#?])?(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|)"):
            operand = self._word(r"\}")
            self._take(r"\}") or self._fail("a closing }")
            return ("parameter", found[1] or "!", found[2] or "", found[3], operand)
        return None

    def _arithmetic(self) -> Word:
        """Up to the two closing parentheses."""
        parts, depth = [], 0
        while True:
            parts += self._word("[()]", True)
            if not depth and self._take(r"\)\)"):
                return parts
            bracket = (self._take("[()]" if depth else r"\(") or self._fail("a closing ))"))[0]
            depth += 1 if bracket == "(" else -1
            parts.append(Part(("text", bracket), True))

    def _skip_lines(self) -> bool:
        while self._token(r"\n"):
            while self._here_documents:
                ending = self._here_documents.pop(0)
                self._take(rf"(?:.*\n)*?\t*{re.escape(ending)}(?:\n|\Z)") or self._fail(f"a closing {ending}")
        return True

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._sees(pattern):
            self._at = found.end()
        return found

    def _token(self, pattern: str) -> re.Match[str] | None:
        self._take(BLANK)
        return self._take(pattern)

    def _expect(self, pattern: str, blank: str = BLANK) -> re.Match[str]:
        self._take(blank)
        names = {r"\Z": "a command", NAME: "a variable's name"}
        return self._take(pattern) or self._fail(names.get(pattern, pattern.replace("\\", "").replace("|", " or ")))

    def _fail(self, expected: str) -> NoReturn:
        rest, line = self._text[self._at :].partition("\n")[0][:40], self._text.count("\n", 0, self._at) + 1
        raise InputError(f"line {line}: expected {expected}, not {repr(rest) if rest else 'the end'}.")


def literal(word: Word) -> str:
    return "".join(part.node[1] for part in word if part.node[0] == "text")


def _declares(items: list[Any]) -> int:
    """How many of a command's first words are `export` or its kin, and their flags."""
    words = [literal(item) if isinstance(item, list) else "" for item in items[:3]]
    if words[:1] not in (["export"], ["local"], ["declare"], ["readonly"], ["typeset"]):
        return 0
    return 1 + sum(word.startswith("-") for word in words)
