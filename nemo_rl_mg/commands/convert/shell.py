"""Follows a launch script to the commands that it would run, without running any.

Where a condition can't be decided, each branch is followed, and what it assigns is marked as unknown.
"""

import fnmatch
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nemo_rl_mg.commands.convert.shell_conditions import Status, combine, decide, negate
from nemo_rl_mg.commands.convert.shell_syntax import Node, Parser, Word
from nemo_rl_mg.commands.convert.shell_words import Expander
from nemo_rl_mg.commands.convert.unknowns import UNKNOWN, mark_in, unknown, without_unset

log = logging.getLogger(__name__)

OTHER_DEVICES = re.compile(r"\b(torch_npu|npu-smi|rocm-smi|amd-smi)\b")
SUCCEED = {"true", ":", "cd", "mkdir", "export", "local", "declare", "readonly", "typeset", "ulimit", "sleep"}


class _Leave(Exception):
    """`exit`, `return`, `break` or `continue`."""


def commands_of(script: str) -> list[list[str]]:
    shell = _Shell()
    with suppress(_Leave):
        shell.run(Parser(script).script())
    return shell.commands


class _Shell:
    def __init__(self) -> None:
        self.commands: list[list[str]] = []
        self._words, self._functions = Expander(self._output_of), dict[str, Node]()
        self._doubt = ""  # the mark of the condition that decides whether this line is reached
        self._printed = ""

    def run(self, node: Node) -> Status:
        self._words.spend(5)
        status: Status = True
        match node:
            case ("block", nodes):
                for inner in nodes:
                    status = self.run(inner)
            case ("chain", links):
                for sign, inner in links:
                    if status is not (decisive := sign == "||"):
                        with self._doubting(status):
                            status = combine(status, self.run(inner), decisive)
            case ("pipe", nodes):
                for inner in nodes:
                    with self._subshell():
                        status = self.run(inner)
            case ("not", inner):
                return negate(self.run(inner))
            case ("if", condition, body, otherwise):
                return self._branch(self.run(condition), body, otherwise)
            case ("case", word, branches):
                return self._case(without_unset(self._words.text(word)), branches)
            case ("for", name, words, body):
                with self._until("break"):
                    for value in self._words.fields(words):
                        self._words.variables[name] = [value]
                        with self._until("continue"), self._doubting(mark_in(value)):
                            self.run(body)
            case ("while", condition, body):
                with self._until("break"):
                    while status is True and (status := self.run(condition)):
                        with self._until("continue"), self._doubting(status):
                            self.run(body)
            case ("function", name, body):
                self._functions[name] = body
            case ("test", words):
                return self._test(words)
            case ("calculate", word):
                return self._calculate(self._words.text(word))
            case ("command", items):
                return self._command(items)
        return status

    def _branch(self, status: Status, body: Node, otherwise: Node) -> Status:
        with self._doubting(status):
            results = [self.run(node) for node, skip in ((body, False), (otherwise, True)) if status is not skip]
        return mark_in(status) or results[0]

    def _case(self, subject: str, branches: list[tuple[list[Word], Node]]) -> Status:
        if not branches:
            return True
        patterns = [self._words.pattern(word) for word in branches[0][0]]
        status = mark_in([subject, *patterns]) or any(fnmatch.fnmatchcase(subject, each) for each in patterns)
        with self._doubting(status):
            result = self.run(branches[0][1]) if status else True
            return result if status is True else self._case(subject, branches[1:])

    def _test(self, words: list[Word]) -> Status:
        texts = [self._words.text(word) for word in words]
        for at in range(1, len(words)):
            if texts[at - 1] in ("=", "==", "!="):
                texts[at] = self._words.pattern(words[at])
        return decide(texts, has_patterns=True)

    def _calculate(self, expression: str) -> Status:
        if found := re.fullmatch(r"\s*(\w+)\s*(?:([-+*/]?)=(?!=)(.+)|([-+])\4\s*)", expression):
            sign, operand = found[2] or found[4], found[3] or "1"
            result = self._words.calculate(f"{found[1]} {sign} ({operand})" if sign else operand)
            self._words.variables[found[1]] = [result + self._doubt]
        else:
            result = self._words.calculate(expression)
        return mark_in(result) or result != "0"

    def _command(self, items: list[Any]) -> Status:
        words = self._words.fields([item for item in items if isinstance(item, list)])
        if not words or words[0] in SUCCEED:  # before any other command, an assignment is for that command alone
            for item in items:
                if isinstance(item, tuple):
                    self._assign(*item)
            return True
        name, *arguments = words
        variables = self._words.variables
        match name:
            case "[" | "test":
                return decide(arguments[:-1] if name == "[" else arguments)
            case "false":
                return False
            case "echo":
                self._printed += " ".join(word for word in arguments if word not in ("-n", "-e")) + self._doubt + "\n"
            case "exit" | "return" | "break" | "continue":
                if not self._doubt:
                    raise _Leave(name, arguments[:1] in ([], ["0"]))
            case "unset":
                variables |= {each: [self._doubt] if self._doubt else [] for each in arguments}
            case "shift":
                count = "".join(arguments)
                variables["@"] = variables["@"][int(count) if re.fullmatch("[0-9]", count) else 1 :]
            case "set":
                variables["@"] = arguments[1:] if arguments[:1] == ["--"] else variables["@"]
            case "read" | "mapfile" | "readarray":
                variables |= {each: [unknown(name)] for each in arguments}
                return unknown(name)
            case "source" | ".":
                log.warning("A file that the script sources is not read, so its variables count as not set.")
            case "eval" if not mark_in(arguments):
                return self.run(Parser(" ".join(arguments)).script())
            case _:
                return self._call(name, arguments) if name in self._functions else self._program(words)
        return True

    def _assign(self, name: str, appends: bool, kind: str, value: Any) -> None:
        old = self._words.variables.get(name, []) if appends else []
        if kind == "array":
            new = old + [field + self._doubt for field in self._words.fields(value)]
        else:
            new = ["".join(old[:1]) + self._words.text(value) + self._doubt, *old[1:]]
        self._words.spend(len(old))
        self._words.variables[name] = new

    def _call(self, name: str, arguments: list[str]) -> Status:
        outer, self._words.variables["@"] = self._words.variables["@"], arguments
        try:
            return self.run(self._functions[name])
        except _Leave as leave:
            if leave.args[0] != "return":
                raise
            return bool(leave.args[1])
        finally:
            self._words.variables["@"] = outer

    def _program(self, words: list[str]) -> Status:
        if len(words) > 2 and words[-3].endswith("sh") and words[-2] in ("-c", "-lc") and not mark_in(words[-1]):
            with self._subshell():
                return self.run(Parser(words[-1]).script())
        self.commands.append(words)
        if probe := OTHER_DEVICES.search(" ".join(words)):
            log.warning("The script looks for %s. That is taken to fail, as on NVIDIA GPUs.", probe[0])
            return False
        self._printed += (mark := unknown(" ".join(words)))
        return "nvidia-smi" in words or mark

    def _output_of(self, block: Node, text: str) -> str:
        outer, self._printed = self._printed, ""
        with self._subshell():
            self.run(block)
        printed, self._printed = self._printed, outer
        return unknown(text) if UNKNOWN in printed else printed.rstrip("\n")

    @contextmanager
    def _doubting(self, status: Status) -> Iterator[None]:
        outer, self._doubt = self._doubt, self._doubt or mark_in(status)
        try:
            yield
        finally:
            self._doubt = outer

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        outer = dict(self._words.variables)
        with suppress(_Leave):
            yield
        self._words.variables = outer

    @contextmanager
    def _until(self, keyword: str) -> Iterator[None]:
        try:
            yield
        except _Leave as leave:
            if leave.args[0] != keyword:
                raise
