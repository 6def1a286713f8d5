"""Answers that a file leaves in doubt: 1,250 is a thousand times as much in one country as in another."""

import logging
import re
from collections.abc import Iterable

from nemo_rl_mg.data.tables import Table
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

# With any sign, exponent, currency or percent sign around its digits.
NUMBER = re.compile(
    r"(?P<before>[-+−$€£\s]{0,4})(?P<digits>\d(?:[\d.,\s]{0,40}\d)?)(?P<after>(?:[eE][-+]?\d{1,3})?[%$€£\s]{0,3})"
)
WITH_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}([.\s]\d{3})+)(,\d+)?")
WITH_DECIMAL_POINT = re.compile(r"(\d+|[1-9]\d{0,2}([,\s]\d{3})+)(\.\d+)?")
PRINTED_LIST = re.compile(r"\['.*'\]", re.DOTALL)


def with_decimal_point(answer: object) -> object:
    """1234.5 for 1.234,5. What is no such number stays as it is."""
    if isinstance(answer, list):
        return [with_decimal_point(one) for one in answer]
    number = _as_number(answer)
    if number is None or not WITH_DECIMAL_COMMA.fullmatch(number["digits"]):
        return answer
    digits = re.sub(r"[.\s]", "", number["digits"]).replace(",", ".")
    return number["before"] + digits + number["after"]


def check_answers(table: Table, answers: Iterable[tuple[int, object]], knows_decimal_mark: bool) -> None:
    """Each answer comes with its row's index."""
    # The first of each kind. 3,5 has a decimal comma or is a list, 3.5 has a decimal point, and 3,500 may have either.
    first: dict[str, tuple[int, object]] = {}
    for index, answer in answers:
        first.setdefault(_kind_of(answer), (index, answer))

    if "list" in first and table.delimiter:
        index, answer = first["list"]
        log.warning(
            "%s: the answer %.80r is read as one text. For a list of answers, save JSONL or parquet.",
            table.place(index),
            answer,
        )
    doubtful = first.get("comma")
    if table.delimiter == ";" and "point" not in first:  # spreadsheets write semicolons where commas are decimal
        doubtful = doubtful or first.get("either")
    if doubtful is None or knows_decimal_mark:
        return
    index, answer = doubtful
    message = (
        f"{table.place(index)}: the answer {answer!r} depends on whether this file's numbers have a decimal comma. "
        "Set data.decimal_comma=true if 3,5 means 3.5, or false to take answers as they are written."
    )
    if table.delimiter and "point" not in first:
        raise InputError(message)
    log.warning("%s", message)


def _as_number(answer: object) -> re.Match[str] | None:
    return NUMBER.fullmatch(answer.strip()) if isinstance(answer, str) else None


def _kind_of(answer: object) -> str:
    if isinstance(answer, str) and PRINTED_LIST.fullmatch(answer):
        return "list"
    number = _as_number(answer)
    if number is None or not re.search("[.,]", number["digits"]):
        return "plain"
    may_have_point = WITH_DECIMAL_POINT.fullmatch(number["digits"])
    if WITH_DECIMAL_COMMA.fullmatch(number["digits"]):
        return "either" if may_have_point else "comma"
    return "point" if may_have_point else "plain"
