"""Follows a parsed script, and collects the commands that it would run.

Where a condition can't be decided, each branch is followed, and what it assigns is marked as unknown.
"""

import fnmatch
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from nemo_rl_mg.commands.convert.shell import nodes
from nemo_rl_mg.commands.convert.shell.conditions import Status, both, decide, either, negate
from nemo_rl_mg.commands.convert.shell.expansion import Expander
from nemo_rl_mg.commands.convert.shell.parser import DECLARATIONS, parse
from nemo_rl_mg.commands.convert.unknowns import UNKNOWN, mark_in, unknown, without_unset

log = logging.getLogger(__name__)

OTHER_DEVICES = re.compile(r"\b(torch_npu|npu-smi|rocm-smi|amd-smi)\b")
ALWAYS_SUCCEED = {"true", ":", "cd", "mkdir", "ulimit", "sleep", *DECLARATIONS}
ARITHMETIC_ASSIGNMENT = re.compile(r"\s*(?P<name>\w+)\s*(?P<operator>[-+*/]?)=(?!=)(?P<operand>.+)")  # n += 2
INCREMENT = re.compile(r"\s*(?P<name>\w+)\s*(?P<operator>[-+])(?P=operator)\s*")  # n++
WORK_PER_STATEMENT = 5


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, keyword: str, succeeds: bool) -> None:
        self.keyword = keyword
        self.succeeds = succeeds


def commands_of(script: str, arguments: Sequence[str] = ()) -> list[list[str]]:
    """The words of each program that the script would start."""
    shell = _Shell(list(arguments))
    with suppress(_Jump):
        shell.run(parse(script))
    return shell.commands


class _Shell:
    def __init__(self, arguments: list[str]) -> None:
        self.commands: list[list[str]] = []
        self._expander = Expander(self._output_of)
        self._expander.variables["@"] = arguments
        self._functions: dict[str, nodes.Statement] = {}
        self._undecided = ""  # the mark of the condition that decides whether this line is reached
        self._stdout = ""

    def run(self, statement: nodes.Statement) -> Status:
        self._expander.spend(WORK_PER_STATEMENT)
        status: Status = True
        match statement:
            case nodes.Block(statements):
                for inner in statements:
                    status = self.run(inner)
            case nodes.AndOr():
                status = self._and_or(statement)
            case nodes.Pipeline(commands):
                for command in commands:
                    with self._subshell():
                        status = self.run(command)
            case nodes.Not(inner):
                status = negate(self.run(inner))
            case nodes.If():
                status = self._if(statement)
            case nodes.Case(subject, clauses):
                status = self._case(without_unset(self._expander.text(subject)), clauses)
            case nodes.For():
                self._for(statement)
            case nodes.While():
                status = self._while(statement)
            case nodes.Function(name, body):
                self._functions[name] = body
            case nodes.Test(words):
                status = self._test(words)
            case nodes.ArithmeticCommand(expression):
                status = self._arithmetic(self._expander.text(expression))
            case nodes.SimpleCommand():
                status = self._simple_command(statement)
        return status

    def _and_or(self, statement: nodes.AndOr) -> Status:
        first = self.run(statement.first)
        is_or = statement.operator == "||"
        if is_or and first is True:
            return True
        if not is_or and first is False:
            return False
        with self._depending_on(first):
            second = self.run(statement.second)
        return either(first, second) if is_or else both(first, second)

    def _if(self, statement: nodes.If) -> Status:
        condition = self.run(statement.condition)
        if isinstance(condition, bool):
            return self.run(statement.body if condition else statement.otherwise)
        with self._depending_on(condition):
            self.run(statement.body)
            self.run(statement.otherwise)
        return condition

    def _case(self, subject: str, clauses: list[nodes.CaseClause]) -> Status:
        if not clauses:
            return True
        clause, *later_clauses = clauses
        patterns = [self._expander.pattern(word) for word in clause.patterns]
        if mark := mark_in([subject, *patterns]):
            with self._depending_on(mark):
                self.run(clause.body)
                return self._case(subject, later_clauses)
        if any(fnmatch.fnmatchcase(subject, pattern) for pattern in patterns):
            return self.run(clause.body)
        return self._case(subject, later_clauses)

    def _for(self, loop: nodes.For) -> None:
        with self._catching("break"):
            for value in self._expander.fields(loop.words):
                self._expander.variables[loop.name] = [value]
                with self._catching("continue"), self._depending_on(mark_in(value)):
                    self.run(loop.body)

    def _while(self, loop: nodes.While) -> Status:
        """Under a condition that can't be decided, the body is followed once."""
        condition: Status = True
        with self._catching("break"):
            while condition is True:
                condition = self.run(loop.condition)
                if condition is False:
                    break
                with self._catching("continue"), self._depending_on(condition):
                    self.run(loop.body)
        return condition

    def _test(self, words: list[nodes.Word]) -> Status:
        texts = [self._expander.text(word) for word in words]
        for index in range(1, len(words)):
            if texts[index - 1] in ("=", "==", "!="):
                texts[index] = self._expander.pattern(words[index])
        return decide(texts, has_patterns=True)

    def _arithmetic(self, expression: str) -> Status:
        name = None
        if assignment := ARITHMETIC_ASSIGNMENT.fullmatch(expression):
            name, operator, operand = assignment.groups()
            expression = f"{name} {operator} ({operand})" if operator else operand
        elif increment := INCREMENT.fullmatch(expression):
            name, operator = increment.groups()
            expression = f"{name} {operator} (1)"
        result = self._expander.calculate(expression)
        if name:
            self._expander.variables[name] = [result + self._undecided]
        if mark := mark_in(result):
            return mark
        return result != "0"

    def _simple_command(self, command: nodes.SimpleCommand) -> Status:
        words = self._expander.fields(command.words)
        if words and words[0] in ("cd", "pushd"):
            self._expander.variables["PWD"] = [unknown("$PWD")]
        # Before any other command, an assignment is for that command alone.
        if not words or words[0] in ALWAYS_SUCCEED:
            for assignment in command.assignments:
                self._assign(assignment)
            return True
        name, *arguments = words
        variables = self._expander.variables
        match name:
            case "[":
                return decide(arguments[:-1])
            case "test":
                return decide(arguments)
            case "false":
                return False
            case "echo":
                printed = [word for word in arguments if word not in ("-n", "-e")]
                self._stdout += " ".join(printed) + self._undecided + "\n"
            case "exit" | "return" | "break" | "continue":
                if not self._undecided:
                    raise _Jump(name, succeeds=not arguments or arguments[0] == "0")
            case "unset":
                for variable in arguments:
                    variables[variable] = [self._undecided] if self._undecided else []
            case "shift":
                argument = "".join(arguments)
                count = int(argument) if re.fullmatch("[0-9]", argument) else 1
                variables["@"] = variables["@"][count:]
            case "set":
                if arguments[:1] == ["--"]:
                    variables["@"] = arguments[1:]
            case "read" | "mapfile" | "readarray":
                for variable in arguments:
                    variables[variable] = [unknown(name)]
                return unknown(name)
            case "source" | ".":
                log.warning("A file that the script sources is not read, so its variables count as not set.")
            case "eval" if not mark_in(arguments):
                return self.run(parse(" ".join(arguments)))
            case _ if name in self._functions:
                return self._call(name, arguments)
            case _:
                return self._program(words)
        return True

    def _assign(self, assignment: nodes.Assignment | nodes.ArrayAssignment) -> None:
        old = self._expander.variables.get(assignment.name, []) if assignment.appends else []
        if isinstance(assignment, nodes.ArrayAssignment):
            new = old + [field + self._undecided for field in self._expander.fields(assignment.elements)]
        else:
            # On an array, `+=` with no parentheses extends the first element.
            first = old[0] if old else ""
            new = [first + self._expander.text(assignment.value) + self._undecided, *old[1:]]
        self._expander.spend(len(old))
        self._expander.variables[assignment.name] = new

    def _call(self, function: str, arguments: list[str]) -> Status:
        outer_arguments = self._expander.variables["@"]
        self._expander.variables["@"] = arguments
        try:
            return self.run(self._functions[function])
        except _Jump as jump:
            if jump.keyword != "return":
                raise
            return jump.succeeds
        finally:
            self._expander.variables["@"] = outer_arguments

    def _program(self, words: list[str]) -> Status:
        match words:
            case [*_, shell, "-c" | "-lc", script] if shell.endswith("sh") and not mark_in(script):
                with self._subshell():
                    return self.run(parse(script))
        self.commands.append(words)
        command_line = " ".join(words)
        if probe := OTHER_DEVICES.search(command_line):
            log.warning("The script looks for %s. That is taken to fail, as on NVIDIA GPUs.", probe[0])
            return False
        mark = unknown(command_line)
        self._stdout += mark
        return True if "nvidia-smi" in words else mark

    def _output_of(self, substitution: nodes.CommandSubstitution) -> str:
        outer_stdout = self._stdout
        self._stdout = ""
        with self._subshell():
            self.run(substitution.body)
        output = self._stdout
        self._stdout = outer_stdout
        if UNKNOWN in output:
            return unknown(substitution.source)
        return output.rstrip("\n")

    @contextmanager
    def _depending_on(self, condition: Status) -> Iterator[None]:
        """If the condition is undecided, what is assigned or printed within carries its mark."""
        outer = self._undecided
        if not outer:
            self._undecided = mark_in(condition)
        try:
            yield
        finally:
            self._undecided = outer

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        outer_variables = dict(self._expander.variables)
        with suppress(_Jump):
            yield
        self._expander.variables = outer_variables

    @contextmanager
    def _catching(self, keyword: str) -> Iterator[None]:
        try:
            yield
        except _Jump as jump:
            if jump.keyword != keyword:
                raise
