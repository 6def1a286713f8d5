"""Whether a response's final answer equals the reference."""

import re
import threading
from decimal import Decimal
from fractions import Fraction

UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?{UNSIGNED}(?:[eE][-+]?\d{{1,3}}(?!\d))?(?:/{UNSIGNED})?")
MARKER = re.compile(r"(?:####(?!#)|\banswer\**\s*:|^A:)[\s*]*(.+)", re.IGNORECASE | re.MULTILINE)
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
FORMULA = re.compile(r"\$([^$]+)\$|\\\((.+?)\\\)")
BRACE = re.compile(r"(?<!\\)[{}]")
HEADING_TITLE = re.compile(r"(\d\. )?[A-Za-z]{3}")
UNICODE_MINUS = "−"
LONGEST_ANSWER = 1000
TIMEOUT_SECONDS = 5


def math_reward(response: str, answer: object) -> float:
    r"""1.0 or 0.0. The final answer is the last `\boxed{}`, `Answer:` or `####`, or else the last number.

    A think block does not count, even one that never ends. `answer` may be a worked solution, or a list of answers.
    """
    if isinstance(answer, list | tuple):
        return max((math_reward(response, one) for one in answer), default=0.0)
    if answer is None:
        raise ValueError("The math reward needs an answer, and this row has none.")
    visible = _without_thinking(response).replace(UNICODE_MINUS, "-")
    reference = str(answer).replace(UNICODE_MINUS, "-")
    reference = _marked_answer(reference) or reference.strip()
    return 1.0 if _is_correct(visible, reference) else 0.0


def _without_thinking(response: str) -> str:
    after_last_block = response.rpartition("</think>")[2]
    return after_last_block.partition("<think>")[0]


def _is_correct(response: str, reference: str) -> bool:
    marked = _marked_answer(response)
    if marked is not None:
        return _equal(marked, reference)
    if _equal(_unmarked_answer(response, reference), reference):
        return True
    # The response may be the answer and nothing else, such as `B`.
    return _equal(response.strip(), reference, parse_latex=False)


def _marked_answer(text: str) -> str | None:
    boxed = _last_box(text)
    if boxed is not None:
        return boxed
    return _after_last_marker(text)


def _last_box(text: str) -> str | None:
    """None if there is no box, or the last one never closes."""
    boxes = list(BOX.finditer(text))
    if not boxes:
        return None
    rest = text[boxes[-1].end() :]
    depth = 1
    for brace in BRACE.finditer(rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def _after_last_marker(text: str) -> str | None:
    """The rest of the line. Of prose with one number, such as `18 dollars a day`, only that number."""
    lines = []
    for marker in MARKER.finditer(text):
        is_markdown_heading = marker[0].startswith("#") and HEADING_TITLE.match(marker[1])
        if not is_markdown_heading:
            lines.append(marker[1])
    if not lines:
        return None
    line = lines[-1].strip().rstrip(".* ")
    numbers = NUMBER.findall(line)
    has_words = re.search(r"[A-Za-z]{3}", line)
    has_latex = re.search(r"[\\^]|sqrt", line)
    if has_words and not has_latex and len(numbers) == 1:
        return numbers[0]
    return line


def _unmarked_answer(response: str, reference: str) -> str:
    """The last number. If the reference is no number, the last formula comes first."""
    if _as_number(reference) is None:
        formulas = list(FORMULA.finditer(response))
        if formulas:
            return _without_delimiters(formulas[-1])
    numbers = NUMBER.findall(response)
    return numbers[-1] if numbers else ""


def _without_delimiters(formula: re.Match[str]) -> str:
    return formula[1] or formula[2]


def _as_number(text: str) -> Fraction | None:
    text = re.sub(r"\\?[$%]|\\[!,]", "", text)  # dollar and percent signs, and LaTeX's thin spaces
    text = text.replace("{,}", ",").strip()
    if len(text) > LONGEST_ANSWER or not NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = text.replace(",", "").partition("/")
    divisor = Fraction(Decimal(denominator or 1))
    if divisor == 0:
        return None
    return Fraction(Decimal(numerator)) / divisor


def _equal(given: str, reference: str, parse_latex: bool = True) -> bool:
    if not given or len(given) > LONGEST_ANSWER:
        return False
    given_number = _as_number(given)
    reference_number = _as_number(reference)
    if given_number is not None and reference_number is not None:
        # Relative below 1 and absolute above, so 0.0000001 is not 0, and 1000001 is not 1000000.
        tolerance = min(abs(reference_number), Fraction(1)) / 10**6
        return abs(given_number - reference_number) <= tolerance
    if given == reference:
        return True
    return parse_latex and _equal_as_latex(given, reference)


def _equal_as_latex(given: str, reference: str) -> bool:
    import math_verify

    # Its time limit is an alarm signal, which only the main thread can have.
    seconds = TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    # LaTeX only, which has a grammar. Its reader of plain expressions evaluates them as Python.
    latex_only = [math_verify.LatexExtractionConfig()]
    parsed_reference = math_verify.parse(_boxed(reference), latex_only, parsing_timeout=seconds)
    parsed_given = math_verify.parse(_boxed(given), latex_only, parsing_timeout=seconds)
    return bool(math_verify.verify(parsed_reference, parsed_given, timeout_seconds=seconds))


def _boxed(text: str) -> str:
    return r"\boxed{" + FORMULA.sub(_without_delimiters, text) + "}"
