"""A parsed script. The names are those of Bash's manual."""

from dataclasses import dataclass, field

type Word = list[Part]
type Piece = Text | Parameter | Arithmetic | CommandSubstitution
type Statement = (
    Block | AndOr | Pipeline | Not | If | Case | For | While | Function | Test | ArithmeticCommand | SimpleCommand
)


@dataclass
class Part:
    """`a"$b"` is a word of two parts."""

    piece: Piece
    is_quoted: bool


@dataclass
class Text:
    text: str


@dataclass
class Parameter:
    """`${name[index]:-operand}`, where the operator is `:-`."""

    name: str
    index: str = ""
    operator: str = ""
    operand: Word = field(default_factory=list)


@dataclass
class Arithmetic:
    """`$((expression))`"""

    expression: Word


@dataclass
class CommandSubstitution:
    """`$(body)`, or the same in backquotes."""

    body: "Block"
    source: str  # as written, for messages


@dataclass
class Assignment:
    """`name=value`, or `name+=value`."""

    name: str
    appends: bool
    value: Word


@dataclass
class ArrayAssignment:
    """`name=(elements)`, or `name+=(elements)`."""

    name: str
    appends: bool
    elements: list[Word]


@dataclass
class SimpleCommand:
    assignments: list[Assignment | ArrayAssignment]
    words: list[Word]


@dataclass
class Block:
    statements: list[Statement]


@dataclass
class AndOr:
    """`first && second`, or `first || second`."""

    first: Statement
    operator: str
    second: Statement


@dataclass
class Pipeline:
    """Each command is in a subshell, so `(command)` is a pipeline of one."""

    commands: list[Statement]


@dataclass
class Not:
    statement: Statement


@dataclass
class If:
    condition: Statement
    body: Statement
    otherwise: Statement


@dataclass
class CaseClause:
    patterns: list[Word]
    body: Statement


@dataclass
class Case:
    subject: Word
    clauses: list[CaseClause]


@dataclass
class For:
    name: str
    words: list[Word]
    body: Statement


@dataclass
class While:
    condition: Statement
    body: Statement


@dataclass
class Function:
    name: str
    body: Statement


@dataclass
class Test:
    """`[[ words ]]`. With single brackets it is a simple command."""

    words: list[Word]


@dataclass
class ArithmeticCommand:
    """`((expression))`"""

    expression: Word
