"""The answer to a multiple-choice question: a letter, and perhaps the option's text."""

import re
from typing import NamedTuple

LETTER = r"(?:[B-HJ]\b|[AI]\b(?! (?!or |because |since )[a-z]))"  # in prose, where A and I are words too
LABELLED = re.compile(
    r"(?:(?i:option|choice) )?"
    r"(?:\( ?(?P<bracketed>[A-J]) ?\)[.:]?|(?P<bare>[A-J]) ?(?:[).:]|$))"  # (D), D), D. or D
    r"(?P<text>(?: |\\\$|\d).*)?"
)
LOWER_CASE = re.compile(r"\(?([a-j])\)?")
LABEL = re.compile(r"(?<![\w'])\(?([A-J])(?:\)|\.(?: |$))|(?:\bor|\band|[,/]) ?([A-J])\b")


class Choice(NamedTuple):
    letter: str
    text: str


def read_choice(text: str, any_case: bool = False) -> Choice | None:
    """`text` is tidy. None too if it names a second choice."""
    if any_case and (found := LOWER_CASE.fullmatch(text)):
        return Choice(found[1].upper(), "")
    found = LABELLED.fullmatch(text)
    if not found:
        return None
    choice = Choice(found["bracketed"] or found["bare"], (found["text"] or "").strip())
    later_letters = {label[1] or label[2] for label in LABEL.finditer(choice.text)}
    return choice if later_letters <= {choice.letter} else None
