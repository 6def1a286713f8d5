"""Finds the values in prose: its formulas, its numbers, or the letters of a multiple-choice question."""

import re
from typing import NamedTuple

from nemo_rl_mg.rewards.math.choices import LETTER, read_choice
from nemo_rl_mg.rewards.math.notation import LONGEST_ANSWER, split, tidy
from nemo_rl_mg.rewards.math.numbers import DECIMAL, SCALES
from nemo_rl_mg.rewards.math.units import UNITS, is_number, read_quantity

SEARCHED_CHARACTERS = 4000

FORMULA = re.compile(
    r"(?<![\\\d])\$\$?((?:[^$\\]|\\.){1,1000}+)\$\$?(?!\d)"  # $x$ or $$x$$
    r"|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,1000}+)\\[)\]]"  # \(x\) or \[x\]
)
BARE_FORMULA = re.compile(r"(?<!\S)\S*?(?:\\[a-z]|[\^√π½¼¾²³]|sqrt)\S*")
# Without spaces, as in `y=2x+1`. Where a number is wanted, `10-13` and `6*7=42` end in one instead.
TIGHT_FORMULA = re.compile(r"(?<!\S)(?=\S*\d)[\w()./^]+(?:[-+=<>≤≥]+[\w()./^]+)+")
POINT = re.compile(rf"[(\[]-?{DECIMAL}(?:,(?: |(?!\d{{3}}))-?{DECIMAL})+[)\]]")
_OPERATOR = "[-+*/×<>≤≥]"
_TERM = rf"(?<![\w.'])-?{DECIMAL}?(?:[b-z]|a(?! [a-z]{{2}}))(?![\w'])"
TERM = re.compile(rf"{_TERM}(?= (?:{_OPERATOR}|=) )|(?<= (?:{_OPERATOR}|=) ){_TERM}")  # 2x, beside an operator
OPERATOR = re.compile(f" {_OPERATOR} ")
OPERATOR_OR_EQUALS = re.compile(f" (?:{_OPERATOR}|=) ")
_SPACED_THOUSANDS = r"[1-9]\d{0,2}(?:(?:[ \u00a0\u202f]|\{,\}|,\\!|\\,)\d{3})+(?!\d)(?:\.\d+)?"
_DECIMAL_COMMA = r"(?<![\d,])\d+,\d\d?(?!,?\d)"
NUMBER = re.compile(
    rf"""
    \d{{1,2}}:\d{{1,2}}(?!\d)                 # a time or a ratio
    | (?:(?<![\w)])[-−]|negative[ ])?         # the dash in 10-13 is no sign
      (?:\\?\$)?
      (?:\d+[ ](?=\d/\d))?                    # the whole part of 2 1/2
      (?:0,\d+|{_SPACED_THOUSANDS}|{_DECIMAL_COMMA}|{DECIMAL})
      (?:[eE][-+]?\d{{1,3}}(?!\d))? (?:/{DECIMAL})?
      (?:[ ]?[x×*][ ]?10\^[{{(]?[-−]?\d+[}})]?)?
      (?:[ ]?\\?% | [ ]percent | [ ](?:{"|".join(SCALES)})\b | [万亿])?
    """,
    re.VERBOSE,
)
PRICE_OR_POWER_OF_TEN = re.compile(r"\\\$.*|10\^\S+")  # which NUMBER reads, with what stands before it
NAMED_CHOICE = re.compile(rf"(\([A-J]\))|(?:\*\*|(?i:option |choice )|\bis |\bor )({LETTER})")
POWER_OF_A_WORD = re.compile(r"([a-z]+)(?:\^\d|[²³])")
# Before a value that is not the answer. `no more than 8` and `at least 8` allow it.
DENIAL = re.compile(r"(?:\bnot|n't|(?<!no )(?<!not )\b(?:less|fewer|more|greater|other) than) [*$]*$", re.IGNORECASE)

# What may stand between two answers: `, or maybe x = `.
_MARKUP = r"(?:[\s$*(]|\\[()\[\] ]|\\q?quad|\\text\{|\})*+"
_UNKNOWN = rf"(?:\w(?:_\w)? ?= ?{_MARKUP})?"
HEDGE_WORDS = r"(?:or(?: else)?|(?:or )?(?:maybe|perhaps|possibly))"
OR = re.compile(rf"{_MARKUP},?{_MARKUP}{HEDGE_WORDS}{_MARKUP}{_UNKNOWN}", re.IGNORECASE)
AND = re.compile(rf"{_MARKUP}[,;]?{_MARKUP}(?:and)?{_MARKUP}{_UNKNOWN}")


class Span(NamedTuple):
    start: int
    end: int
    text: str  # without its delimiters


def last_value(text: str, wanted: str) -> str | None:
    """With any that it is an alternative to. `wanted` is the tidy reference, and only says what kind to look for."""
    text = _searched_part(text, wanted)
    values = values_in(text, wanted)
    if not values:
        return None
    last = values[-1]
    if DENIAL.search(text, endpos=last.start):
        return f"not {last.text}"
    is_a_range = len(values) > 1 and text.endswith("between ", 0, values[-2].start)
    joiners = (OR, AND) if is_a_range or len(split(wanted)) > 1 else (OR,)
    answers = last_run(text, values, joiners)
    if len(answers) > 1:
        return ", ".join(answers)
    return with_unit(text, _bold_value(text, values) or last)


def values_in(text: str, wanted: str) -> list[Span]:
    """Its formulas, and the numbers outside them. For a multiple-choice question, the letters."""
    if read_choice(wanted):
        letters = [_letter(found) for found in NAMED_CHOICE.finditer(text)]
        if letters:
            return letters
    spans = _formulas(text)
    wants_a_number = is_number(wanted)
    bare_patterns = (POINT, BARE_FORMULA) if wants_a_number else (POINT, BARE_FORMULA, TIGHT_FORMULA)
    for pattern in bare_patterns:
        for found in pattern.finditer(_blanked(text, spans)):
            if not PRICE_OR_POWER_OF_TEN.fullmatch(found[0]):
                spans.append(Span(*found.span(), found[0].rstrip(".,;")))
    for pattern in (TERM, NUMBER):
        spans += [Span(*found.span(), found[0]) for found in pattern.finditer(_blanked(text, spans))]
    spans = sorted(span for span in spans if not _is_power_of_a_unit(span.text))
    if not wants_a_number:
        return _joined(text, spans, OPERATOR_OR_EQUALS)
    # `where $n$ is even` does not change the answer.
    return [span for span in _joined(text, spans, OPERATOR) if re.search(r"[\d½¼¾]", span.text)]


def last_run(text: str, spans: list[Span], joiners: tuple[re.Pattern[str], ...]) -> list[str]:
    """The last span's text, after those that only a joiner parts from it."""
    first = len(spans) - 1
    while first > 0 and any(joiner.fullmatch(text, spans[first - 1].end, spans[first].start) for joiner in joiners):
        first -= 1
    return list(dict.fromkeys(span.text for span in spans[first:]))


def with_unit(text: str, value: Span) -> str:
    """With the word after it, if that is a known unit."""
    word = re.match(r" [A-Za-z]+(?:\^\d|[²³])?(?![\w/])", text[value.end :])
    if word and word[0] != " in" and read_quantity(tidy(value.text + word[0])).unit:
        return value.text + word[0]
    return value.text


def has_words(text: str) -> bool:
    prose = re.sub(r"\\(?:text\w*|begin|end|mathrm) ?\{[^{}]*\}|\\[a-zA-Z]+|sqrt|sin|cos|tan|log", " ", text)
    return re.search(r"[A-Za-z]{3}|\b(?:is|so|of|to|it|we)\b|[一-鿿]", prose, re.IGNORECASE) is not None


def _searched_part(text: str, wanted: str) -> str:
    """Its end. Where that can't hold the answer, the stretch that ends a little after its last digit."""
    end = len(text)
    last_digit = max(map(text.rfind, "0123456789"))
    if last_digit >= 0 and (is_number(wanted) or not values_in(text[-SEARCHED_CHARACTERS:], wanted)):
        end = min(end, last_digit + LONGEST_ANSWER)
    return text[max(0, end - SEARCHED_CHARACTERS) : end]


def _bold_value(text: str, values: list[Span]) -> Span | None:
    """The only one in the last value's sentence: `She earns **$18** in 3 days`. One that starts a line is a label."""
    last = values[-1]
    sentence_start = max(text.rfind("\n", 0, last.start), text.rfind(". ", 0, last.start))
    bold = [value for value in values if value.start > sentence_start and text.endswith(" **", 0, value.start)]
    if len(bold) != 1 or not text[sentence_start + 1 : bold[0].start].strip(" *-#"):
        return None
    goes_on = re.search(rf"=|\b{HEDGE_WORDS}\b", text[bold[0].end : last.end])
    return None if goes_on else bold[0]


def _letter(found: re.Match[str]) -> Span:
    group = 1 if found[1] else 2
    return Span(*found.span(group), found[group].strip("()"))


def _formulas(text: str) -> list[Span]:
    spans = []
    position = 0
    while found := FORMULA.search(text, position):
        content = (found[1] or found[2]).strip()
        if found[1] and has_words(content):  # it lies between two prices
            position = found.start() + 1
            continue
        spans.append(Span(*found.span(), content))
        position = found.end()
    return spans


def _joined(text: str, spans: list[Span], operator: re.Pattern[str]) -> list[Span]:
    """`2x + 1` is one value, and does not end in the answer 1."""
    joined: list[Span] = []
    for span in spans:
        between = operator.fullmatch(text, joined[-1].end, span.start) if joined else None
        if between:
            left = joined.pop()
            joined.append(Span(left.start, span.end, left.text + between[0] + span.text))
        else:
            joined.append(span)
    return joined


def _is_power_of_a_unit(text: str) -> bool:
    found = POWER_OF_A_WORD.fullmatch(text)
    return found is not None and (found[1] in UNITS or len(found[1]) > 2)


def _blanked(text: str, spans: list[Span]) -> str:
    characters = list(text)
    for span in spans:
        characters[span.start : span.end] = " " * (span.end - span.start)
    return "".join(characters)
