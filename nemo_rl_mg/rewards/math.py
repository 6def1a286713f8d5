"""Whether a response's final answer equals the reference."""

import re
import threading
from decimal import Decimal
from fractions import Fraction
from typing import Any

UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?{UNSIGNED}(?:[eE][-+]?\d{{1,3}}(?!\d))?(?:/{UNSIGNED})?")
MARKER = re.compile(r"(?:####(?!#)|\banswer\**\s*:|^A:)[\s*]*(.+)", re.IGNORECASE | re.MULTILINE)
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
FORMULA = re.compile(r"\$([^$]+)\$|\\\((.+?)\\\)")
LONGEST_ANSWER = 1000
SECONDS = 5


def math_reward(response: str, answer: Any) -> float:
    r"""1.0 or 0.0. The final answer is the last `\boxed{}`, `Answer:` or `####`, or else the last number.

    A think block does not count, even one that never ends. `answer` may be a worked solution, or a list of answers.
    """
    if isinstance(answer, list | tuple):
        return max((math_reward(response, one) for one in answer), default=0.0)
    if answer is None:
        raise ValueError("The math reward needs an answer, and this row has none.")
    visible = response.rpartition("</think>")[2].partition("<think>")[0].replace("−", "-")
    wanted = str(answer).replace("−", "-")
    wanted = _marked(wanted) or wanted.strip()
    given = _marked(visible)
    if given is None:
        formulas = [] if _number(wanted) is not None else FORMULA.findall(visible)
        given = "".join(formulas[-1]) if formulas else (NUMBER.findall(visible) or [""])[-1]
        return float(_equal(given, wanted) or _equal(visible.strip(), wanted, only_plainly=True))
    return float(_equal(given, wanted))


def _marked(text: str) -> str | None:
    boxes, markers = list(BOX.finditer(text)), list(MARKER.finditer(text))
    if boxes:
        depth, start = 1, boxes[-1].end()
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[start : start + brace.start()].strip()
    # `####` also starts a Markdown heading.
    lines = [marker[1] for marker in markers if marker[0][0] != "#" or not re.match(r"(\d\. )?[A-Za-z]{3}", marker[1])]
    if not lines:
        return None
    line = lines[-1].strip().rstrip(".* ")
    numbers = NUMBER.findall(line)
    is_prose = re.search(r"[A-Za-z]{3}", line) and not re.search(r"[\\^]|sqrt", line)
    return numbers[0] if is_prose and len(numbers) == 1 else line


def _number(text: str) -> Fraction | None:
    text = re.sub(r"\\?[$%]|\\[!,]", "", text).replace("{,}", ",").strip()
    if len(text) > LONGEST_ANSWER or not NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = text.replace(",", "").partition("/")
    divisor = Fraction(Decimal(denominator or 1))
    return Fraction(Decimal(numerator)) / divisor if divisor else None


def _equal(given: str, wanted: str, only_plainly: bool = False) -> bool:
    if not given or len(given) > LONGEST_ANSWER:
        return False
    ours, theirs = _number(given), _number(wanted)
    if ours is not None and theirs is not None:
        return abs(ours - theirs) <= min(abs(theirs), Fraction(1)) / 10**6
    if given == wanted or only_plainly:
        return given == wanted
    import math_verify

    # Its time limit is an alarm signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    # LaTeX only, which has a grammar. Its reader of plain expressions evaluates them as Python.
    latex = [math_verify.LatexExtractionConfig()]
    formulas = [rf"\boxed{{{FORMULA.sub(lambda match: match[1] or match[2], text)}}}" for text in (wanted, given)]
    parsed = [math_verify.parse(formula, latex, parsing_timeout=seconds) for formula in formulas]
    return bool(math_verify.verify(*parsed, timeout_seconds=seconds))
