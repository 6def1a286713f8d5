"""Parses the part of Bash that launch scripts use, by recursive descent.

    block     and-or lists, each ended by `;`, `&` or a new line
    and-or    pipelines, joined by `&&` or `||`
    pipeline  commands, joined by `|`
    command   a compound command such as `if`, a function's definition, or a simple command

tree-sitter-bash is not used, because it misreads ordinary lines of launch scripts and reports no error. It takes
`DIR=$ROOT/$NAME/logs` for a call of the program `NAME/logs`, for one. tests/commands/test_convert_shell.py shows each
such fault, and fails once the grammar has it right.
"""

import re

from nemo_rl_mg.commands.convert.shell import nodes
from nemo_rl_mg.commands.convert.shell.scanner import NAME, WORD_END, Scanner
from nemo_rl_mg.commands.convert.shell.words import WordReader, plain_text

DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")

BLOCK_END = rf"\Z|\)|;[;&]|(?:then|elif|else|fi|do|done|esac|\}}){WORD_END}"
SEPARATOR = r"&|;(?![;&])"
PIPE = r"\|(?!\|)&?"
COMPOUND_START = rf"(?:if|case|for|while|until|\{{|\[\[){WORD_END}|\(\(?"
FUNCTION_START = r"function[ \t]+([\w-]+)(?:[ \t]*\(\))?|([\w-]+)[ \t]*\(\)"  # `function f`, or `f()`
ASSIGNMENT_START = rf"(?P<name>{NAME})(?P<plus>\+?)="
REDIRECTION = r"\d*(?:<<<|(?P<here_document><<-?)|>>|[<>]&?)|&>>?"
TEST_OPERATOR = r"&&|\|\||[()<>|]"


def parse(script: str) -> nodes.Block:
    return _Parser(script).script()


class _Parser:
    """The method for a compound command starts after its opening keyword, and takes its closing one."""

    def __init__(self, script: str) -> None:
        self._scanner = Scanner(script)
        self._reader = WordReader(self._scanner, parse_subshell=self._subshell, parse_script=parse)

    def script(self) -> nodes.Block:
        block = self._block()
        self._scanner.expect_token(r"\Z", "a command")
        return block

    def _block(self) -> nodes.Block:
        statements: list[nodes.Statement] = []
        while True:
            self._scanner.skip_blank_lines()
            if self._scanner.peek(BLOCK_END):
                return nodes.Block(statements)
            statements.append(self._and_or())
            self._scanner.take_token(SEPARATOR)

    def _block_closed_by(self, closer: str) -> nodes.Block:
        block = self._block()
        self._scanner.expect_token(re.escape(closer), closer)
        return block

    def _subshell(self) -> nodes.Block:
        return self._block_closed_by(")")

    def _and_or(self) -> nodes.Statement:
        """`&&` and `||` bind equally, from the left."""
        statement = self._pipeline()
        while operator := self._scanner.take_token(r"&&|\|\|"):
            self._scanner.skip_blank_lines()
            statement = nodes.AndOr(statement, operator[0], self._pipeline())
        return statement

    def _pipeline(self) -> nodes.Statement:
        is_negated = self._scanner.take_token(f"!{WORD_END}")
        commands = []
        while True:
            commands.append(self._command())
            self._skip_redirections()
            if not self._scanner.take(PIPE):
                break
            self._scanner.skip_blank_lines()
        statement = commands[0] if len(commands) == 1 else nodes.Pipeline(commands)
        return nodes.Not(statement) if is_negated else statement

    def _command(self) -> nodes.Statement:
        if keyword := self._scanner.take_token(COMPOUND_START):
            return self._compound_command(keyword[0])
        if function := self._scanner.take(FUNCTION_START):
            self._scanner.skip_blank_lines()
            return nodes.Function(function[1] or function[2], self._command())
        return self._simple_command()

    def _simple_command(self) -> nodes.SimpleCommand:
        start = self._scanner.position
        command = nodes.SimpleCommand(assignments=[], words=[])
        while True:
            self._skip_redirections()
            if _may_assign_after(command.words) and self._scanner.peek(ASSIGNMENT_START):
                command.assignments.append(self._assignment())
                continue
            word = self._reader.word()
            if not word:
                break
            command.words.append(word)
        if self._scanner.position == start:
            self._scanner.refuse("a command")
        return command

    def _assignment(self) -> nodes.Assignment | nodes.ArrayAssignment:
        target = self._scanner.expect(ASSIGNMENT_START, "an assignment")
        appends = target["plus"] == "+"
        if not self._scanner.take(r"\("):
            return nodes.Assignment(target["name"], appends, self._reader.word())
        elements: list[nodes.Word] = []
        while not self._is_closed_by(r"\)"):
            elements.append(self._reader.required_word("the ) of an array"))
        return nodes.ArrayAssignment(target["name"], appends, elements)

    def _compound_command(self, keyword: str) -> nodes.Statement:
        match keyword:
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for":
                return self._for()
            case "while" | "until":
                condition = self._block_closed_by("do")
                body = self._block_closed_by("done")
                return nodes.While(condition if keyword == "while" else nodes.Not(condition), body)
            case "[[":
                return self._test()
            case "((":
                return nodes.ArithmeticCommand(self._reader.arithmetic())
            case "(":
                return nodes.Pipeline([self._subshell()])
            case _:
                return self._block_closed_by("}")

    def _if(self) -> nodes.If:
        condition = self._block_closed_by("then")
        body = self._block()
        keyword = self._scanner.expect_token("elif|else|fi", "elif or else or fi")[0]
        if keyword == "elif":
            return nodes.If(condition, body, otherwise=self._if())
        if keyword == "else":
            return nodes.If(condition, body, otherwise=self._block_closed_by("fi"))
        return nodes.If(condition, body, otherwise=nodes.Block([]))

    def _case(self) -> nodes.Case:
        self._scanner.skip_blanks()
        subject = self._reader.word()
        self._scanner.skip_blank_lines()
        self._scanner.expect_token("in", "in")
        clauses = []
        while not self._is_closed_by(f"esac{WORD_END}"):
            clauses.append(self._case_clause())
        return nodes.Case(subject, clauses)

    def _case_clause(self) -> nodes.CaseClause:
        """`a|b) body ;;`"""
        self._scanner.take(r"\(")
        patterns = self._reader.words()
        while self._scanner.take(r"\|"):
            patterns += self._reader.words()
        self._scanner.expect_token(r"\)", ")")
        body = self._block()
        self._scanner.take(";;")
        return nodes.CaseClause(patterns, body)

    def _for(self) -> nodes.For:
        name = self._scanner.expect_token(NAME, "a variable's name")[0]
        if self._scanner.take_token(f"in{WORD_END}"):
            words = self._reader.words()
        else:  # the same as `in "$@"`
            words = [[nodes.Part(nodes.Parameter("@"), is_quoted=True)]]
        self._scanner.take_token(";")
        self._scanner.skip_blank_lines()
        self._scanner.expect_token("do", "do")
        return nodes.For(name, words, self._block_closed_by("done"))

    def _test(self) -> nodes.Test:
        """Between double brackets, an operator is a word too."""
        words: list[nodes.Word] = []
        while not self._is_closed_by(rf"\]\]{WORD_END}"):
            if operator := self._scanner.take(TEST_OPERATOR):
                words.append([nodes.Part(nodes.Text(operator[0]), is_quoted=False)])
            else:
                words.append(self._reader.required_word("]]"))
        return nodes.Test(words)

    def _is_closed_by(self, pattern: str) -> bool:
        """Moves past blank lines, and then past the closer if it is next."""
        self._scanner.skip_blank_lines()
        return self._scanner.take(pattern) is not None

    def _skip_redirections(self) -> None:
        """With process substitutions, and the blanks around them."""
        while True:
            if self._scanner.take_token(r"[<>]\("):
                self._subshell()
                continue
            redirection = self._scanner.take(REDIRECTION)
            if not redirection:
                return
            self._scanner.skip_blanks()
            target = self._reader.word()
            if redirection["here_document"]:
                self._scanner.await_here_document(plain_text(target))


def _may_assign_after(words: list[nodes.Word]) -> bool:
    """`A=1` assigns before a command's name, and after a declaration such as `export` and its flags."""
    if not words:
        return True
    if plain_text(words[0]) not in DECLARATIONS:
        return False
    return all(plain_text(word).startswith("-") for word in words[1:])
