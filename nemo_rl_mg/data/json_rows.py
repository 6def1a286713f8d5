"""The rows of JSONL and JSON text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from nemo_rl_mg.data.json_frames import rows_of_frame
from nemo_rl_mg.data.rows import DEEPEST_ROW, HeaderTest, NumberedRows, Row, check_text
from nemo_rl_mg.errors import InputError

# Whitespace and commas lie between rows, and so does ][ where `datasets` has written a list for each batch.
BETWEEN_ROWS = re.compile(r"(?:[\s,]++|\]\s*+\[)*+")
START_OF_LIST = re.compile(r"\s*+\[\s*+(\{|$)")


def read_json_lines(path: Path, lines: Iterator[str]) -> NumberedRows:
    for line_number, line in enumerate(lines, 1):
        if line_number == 1 and START_OF_LIST.match(line):
            raise InputError(f"{path}, line 1: a row must be an object. If the file is one list, name it .json.")
        if line.strip():
            yield line_number, parse_row(path, line_number, line)


def read_json(path: Path, text: str, is_header: HeaderTest) -> NumberedRows:
    """A list of objects, one object after another, or a whole table as one object."""
    is_list = text.lstrip().startswith("[")
    if is_list:
        if not text.rstrip().endswith("]"):
            raise InputError(f"{path} is cut short: its list never ends.")
        # Without its brackets, a list is one object after another too, and each is still on the same line.
        text = text.replace("[", " ", 1).rstrip().removesuffix("]")

    line_number = 1
    previous_start = 0
    start = _next_row(text, 0)
    while start < len(text):
        line_number += text.count("\n", previous_start, start)
        row, end = _parse_row_at(path, line_number, text, start)
        next_start = _next_row(text, end)
        is_whole_file = not is_list and next_start == len(text) and not text[:start].strip()
        rows = rows_of_frame(row, is_header) if is_whole_file else None
        if rows is None:
            check_text(path, line_number, text[start:end])
            yield line_number, row
        else:
            for row in rows:
                check_text(path, line_number, json.dumps(row, ensure_ascii=False))
                yield line_number, row
        previous_start = start
        start = next_start


def _next_row(text: str, position: int) -> int:
    gap = BETWEEN_ROWS.match(text, position)
    assert gap is not None  # it may be empty
    return gap.end()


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
