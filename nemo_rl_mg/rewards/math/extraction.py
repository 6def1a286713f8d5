"""Finds the final answer in a text. A pattern that sees all of a response takes linear time.

A response has one reading. Whatever it offers as alternatives is kept in that, so a hedge equals nothing.
"""

import re
from collections import deque

from nemo_rl_mg.rewards.math import prose
from nemo_rl_mg.rewards.math.choices import LETTER, read_choice
from nemo_rl_mg.rewards.math.notation import LONGEST_ANSWER, WORDS, split, tidy
from nemo_rl_mg.rewards.math.prose import AND, HEDGE_WORDS, NUMBER, OR, Span
from nemo_rl_mg.rewards.math.units import is_number, read_quantity

MOST_BOXES = 64
# `\\.` is there to be passed over, since \{ opens nothing.
BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\boxed (?P<unbraced>[^\s${}]{1,40})|\\.|[{}]")
MARKER = re.compile(
    r"(?<!#)####(?!#)(?! *+(?:\d\. )?\**+[A-Za-z]{3})"  # but not a heading of Markdown's
    r"|(?<!#)#### (?=[A-Za-z]++\s*+\Z)"  # which the very last word is not
    r"|(?i:\banswer[* ]{0,4}(?:is[* ]{0,4})?:)|^A:|答案[是为]?[:：]?"
    r"|(?i:^(?:#{1,6} |\*\*)(?:final )?answer\**$|^(?:final )?answer =)"
    rf"|(?i:\banswer is)(?=[\s*]++(?:[-$\\(\d]|{LETTER}))",
    re.MULTILINE,
)
MARKER_OF_WORDS = re.compile(rf"{MARKER.pattern}|(?i:\banswer is\b)", re.MULTILINE)
JSON_ANSWER = re.compile(r'"(?:final_)?answer": ?(?:"((?:[^"\\\n]|\\.){0,1000}+)"|(-?\d[\d.eE+-]{0,1000}+))')
# A second guess that has a sentence, a marker or a tag of its own: `7. Or maybe the answer is 8`.
SECOND_GUESS = re.compile(
    r"(?:</answer>)?[.,;]?\s{1,4}(?i:or(?: else| maybe| perhaps| possibly)?),?\s{1,4}"
    r"(?i:it(?:'s| is| could be) |(?:the )?(?:final )?answer(?: is:?|:) |#### |<answer>)?"
    rf"(?=[-$\\(\d]|{LETTER})"
)
END_OF_CLAUSE = re.compile(
    r"(?<![A-Z])(?<!\.m)\. +(?=[A-Z][a-z]|I )"  # but not the stop of `D. Paris` or of `p.m.`
    r"|,? (?:because|since|which|as|so) |, (?=(?:it|there|this|they|we) )"
)
YES_OR_NO = re.compile(r"(yes|no)[,.](?!.*\b(?:yes|no|or)\b).*", re.IGNORECASE | re.DOTALL)  # and then why
ASIDE = re.compile(
    r" \((?![^()]*\b(?:or|maybe)\b)[^()]*[a-z]{3} [^()]*\)"  # (out of 200), but not (or maybe 7)
    r"| \([^()\\]*\d [a-z]{3,}\)"  # (2 dozen)
)


def reference_answer(text: str) -> str:
    """Of a worked solution, every box counts."""
    boxes = _boxes(text)
    if boxes:
        return ", ".join(dict.fromkeys(box.text for box in boxes))
    line = _tagged(text) or _first_line(_after_marker(text))
    return (line or text).strip()


def final_answer(response: str, reference: str) -> str | None:
    """`reference` only says what kind of answer to look for: a letter, a number, or several."""
    wanted = tidy(reference[:LONGEST_ANSWER])
    response = SECOND_GUESS.sub(" or ", response)
    boxes = _boxes(response)
    if boxes is None:  # it was cut off in one
        return None
    if boxes:
        return _from_boxes(response, boxes, parts=len(split(wanted)))
    if tagged := _tagged(response):
        has_working = "\n" in tagged and prose.has_words(tagged)
        return _from_text(tagged, wanted) if has_working else _from_line(tagged.replace("\n", " "), wanted)
    return _from_text(response, wanted)


def _from_text(response: str, wanted: str) -> str | None:
    """Of one without a box or a tag."""
    if in_json := deque(JSON_ANSWER.finditer(response), maxlen=1):
        quoted, number = in_json[0].groups()
        return _from_line(number or quoted.replace("\\\\", "\\"), wanted)
    is_in_words = WORDS.fullmatch(wanted) and len(wanted) > 1
    marked = _after_marker(response, MARKER_OF_WORDS if is_in_words else MARKER)
    if line := _first_line(marked):
        if is_number(wanted) and not re.search(r"[\d½¼¾]", line):  # `To find the answer: add them.` marks none
            return prose.last_value(marked, wanted) or line
        return _from_line(line, wanted)
    whole = response.strip()
    if wanted.casefold() in ("yes", "no") and (yes_or_no := YES_OR_NO.fullmatch(whole)):
        return yes_or_no[1]
    if len(whole) <= LONGEST_ANSWER and (tidy(whole) == wanted or _is_only_an_answer(whole, wanted)):
        return whole or None
    return prose.last_value(response, wanted)


def _boxes(text: str) -> list[Span] | None:
    """The last ones, but for those that are empty or hold another. None if the last never closes."""
    boxes: deque[Span] = deque(maxlen=MOST_BOXES)
    opening = None  # of the box that we are in
    depth = 0
    for found in BOX_OR_BRACE.finditer(text):
        if found["box"]:
            opening, depth = found, 1
        elif found["unbraced"]:
            boxes.append(Span(*found.span(), found["unbraced"]))
        elif opening and found[0] in "{}":
            depth += 1 if found[0] == "{" else -1
            if depth == 0:
                content = text[opening.end() : found.start()].strip()
                if content:
                    boxes.append(Span(opening.start(), found.end(), content))
                opening = None
    return None if opening else list(boxes)


def _from_boxes(text: str, boxes: list[Span], parts: int) -> str:
    last = boxes[-1]
    answers = prose.last_run(text, boxes, joiners=(OR, AND))
    if len(answers) == 1 and parts > 1 and len(split(tidy(last.text[:LONGEST_ANSWER]))) == 1:
        answers = list(dict.fromkeys(box.text for box in boxes))[-parts:]  # a box for each part, as it was found
    after = text[last.end : last.end + LONGEST_ANSWER]
    alternative = OR.match(after)
    if alternative and (number := NUMBER.match(after, alternative.end())):
        answers.append(number[0])
    return ", ".join(answers)


def _tagged(text: str) -> str | None:
    _, opens, rest = text.rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if opens else None


def _after_marker(text: str, marker: re.Pattern[str] = MARKER) -> str:
    """All that follows the last one. Nothing, if there is none."""
    last = deque(marker.finditer(text), maxlen=1)
    return text[last[0].end() :].lstrip(" \t\r\n*") if last else ""


def _first_line(text: str) -> str:
    for opening, closing in (("$$", "$$"), (r"\[", r"\]")):  # a displayed formula has lines of its own
        if text.startswith(opening):
            return text[len(opening) :].partition(closing)[0].strip()
    return text.partition("\n")[0].strip()


def _from_line(line: str, wanted: str) -> str | None:
    """Of `61 pupils (out of 200), since...` it is 61."""
    if len(line) > LONGEST_ANSWER or tidy(line) == wanted:
        return line
    clause = ASIDE.sub("", END_OF_CLAUSE.split(line)[0]).strip().rstrip(".* ")
    if _is_only_an_answer(clause, wanted) or read_choice(tidy(clause)):
        return clause
    values = prose.values_in(clause, wanted)
    if not values:  # the first sentence may only lead up to it
        return prose.last_value(line, wanted) or clause
    begins_with_a_value = not clause[: values[0].start].strip(" *")
    is_hedged = re.search(rf"\b{HEDGE_WORDS}\b", clause[values[0].end :])
    has_two_units = len(values) > 1 and re.fullmatch(r" [a-z]+ (?:and )?", clause[values[0].end : values[1].start])
    if begins_with_a_value and (is_hedged or has_two_units):  # `2 hours 30 minutes` is not 2
        return clause
    if begins_with_a_value and "=" not in clause and len(split(wanted)) == 1:
        return prose.with_unit(clause, values[0])
    return prose.last_value(clause, wanted)


def _is_only_an_answer(text: str, wanted: str) -> bool:
    """It has no words, but for units and those between its parts."""
    if "\n" in text or "?" in text:
        return False
    values = [read_quantity(part).value for part in split(tidy(text))]
    if any(prose.has_words(value) for value in values):
        return prose.has_words(wanted) and not re.search(r"\d", text)
    return bool(values)
