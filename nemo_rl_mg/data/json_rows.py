"""The rows of JSONL and JSON text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from nemo_rl_mg.data.rows import DEEPEST_ROW, NumberedRows, Row, check_text
from nemo_rl_mg.errors import InputError

ROW_START = re.compile(r"[^\s,]")  # whitespace and commas lie between rows


def read_json_lines(path: Path, lines: Iterator[str]) -> NumberedRows:
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            yield line_number, parse_row(path, line_number, line)


def read_json(path: Path, text: str) -> NumberedRows:
    """A list of objects, or one object after another."""
    if text.lstrip().startswith("["):
        if not text.rstrip().endswith("]"):
            raise InputError(f"{path} is cut short: its list never ends.")
        # Without its brackets, a list is one object after another too, and each is still on the same line.
        text = text.replace("[", " ", 1).rstrip().removesuffix("]")

    line_number = 1
    previous_start = 0
    match = ROW_START.search(text)
    while match:
        start = match.start()
        line_number += text.count("\n", previous_start, start)
        row, end = _parse_row_at(path, line_number, text, start)
        check_text(path, line_number, text[start:end])
        yield line_number, row
        previous_start = start
        match = ROW_START.search(text, end)


def parse_row(path: Path, line_number: int, text: str) -> Row:
    """From a text that is one row and no more."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(path, line_number) from None
    except ValueError as error:
        raise _not_json(path, line_number, error) from error
    return _checked_row(path, line_number, value, text)


def _parse_row_at(path: Path, line_number: int, text: str, start: int) -> tuple[Row, int]:
    """The row that begins at `start` of a whole file's text, and where it ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except RecursionError:
        raise _too_deep(path, line_number) from None
    except ValueError as error:
        # The mistake may be many lines into the row. Only a JSONDecodeError says where.
        raise _not_json(path, getattr(error, "lineno", line_number), error) from error
    return _checked_row(path, line_number, value, text[start:end]), end


def _checked_row(path: Path, line_number: int, value: object, text: str) -> Row:
    # Counting is far quicker than a walk through the row, which can't nest deeper than it has brackets.
    brackets = text.count("{") + text.count("[")
    if brackets > DEEPEST_ROW and _is_too_deep(value):
        raise _too_deep(path, line_number)
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {line_number}: a row must be an object with named columns.")
    return value


def _is_too_deep(value: object, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    if depth > DEEPEST_ROW:
        return True
    children = value.values() if isinstance(value, dict) else value
    return any(_is_too_deep(child, depth + 1) for child in children)


def _too_deep(path: Path, line_number: int) -> InputError:
    return InputError(f"{path}, line {line_number}: a row may nest at most {DEEPEST_ROW} deep.")


def _not_json(path: Path, line_number: int, error: ValueError) -> InputError:
    reason = getattr(error, "msg", error)  # without the position, which is not the file's
    return InputError(f"{path}, line {line_number}: this is not JSON. {reason}.")
