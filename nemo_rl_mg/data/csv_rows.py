"""The rows of CSV text, whatever its delimiter, and under any title that a spreadsheet put above them."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_mg.data.json_rows import parse_row
from nemo_rl_mg.data.messages import is_message
from nemo_rl_mg.data.python_literals import as_json
from nemo_rl_mg.data.rows import LARGEST_ROW, HeaderTest, NumberedRows, Row
from nemo_rl_mg.data.sharegpt import is_sharegpt
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

TITLE_LINES = 20  # the header is looked for in so many
DELIMITERS = (",", ";", "\t", "|")
NESTED_COLUMNS = ("reward_model", "extra_info", "metadata")
TOOL_COLUMNS = ("tools", "functions")
FIRST_KEY_IN_LIST = re.compile(r"""\[\s*+\{\s*+["'](\w++)["']""")


class Header(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]  # "" for a column without one, which is left out
    has_space_after_delimiter: bool


def read_header(path: Path, lines: Iterator[str], is_header: HeaderTest, usual_delimiter: str) -> Header | None:
    """None if the file is blank."""
    csv.field_size_limit(LARGEST_ROW)
    delimiters = list(dict.fromkeys([usual_delimiter, *DELIMITERS]))  # the first wins if there is one column
    header = _find_header(list(itertools.islice(lines, TITLE_LINES)), is_header, delimiters)
    if header is None:
        return None
    for name, count in Counter(header.names).items():
        if name and count > 1:
            raise InputError(f"{path}, line {header.line_number}: two columns are called {name}.")
    return header


def has_plain_quotes(path: Path, lines: Iterator[str], header: Header) -> bool:
    """Whether a TSV file's quotes are just text. pandas and Excel quote cells as in CSV. Google Sheets never does."""
    reader = _reader(lines, header, csv.QUOTE_MINIMAL)
    try:
        for _ in reader:
            pass
    except csv.Error:
        line_number = header.line_number + reader.line_num
        log.warning("%s: its quotes are read as text, since by line %d they enclose no cell.", path, line_number)
        return True
    return False


def read_csv(path: Path, lines: Iterator[str], header: Header, quotes_are_text: bool) -> NumberedRows:
    """Every cell stays text, so that 007 and 1.50 do."""
    reader = _reader(lines, header, csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL)
    line_number = header.line_number + 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            is_blank = not any(stripped)
            is_header_again = stripped == header.names  # left by joining files
            if not is_blank and not is_header_again:
                yield line_number, _to_row(path, line_number, header.names, cells)
            # A quoted cell may take several lines, so the next row starts after all that the reader has taken.
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}. Is a cell's quote missing?") from error


def _reader(lines: Iterator[str], header: Header, quoting: Any) -> Any:
    """Of the lines below the header."""
    body = itertools.islice(lines, header.line_number, None)
    skips_spaces = header.has_space_after_delimiter
    return csv.reader(body, delimiter=header.delimiter, skipinitialspace=skips_spaces, quoting=quoting, strict=True)


def _find_header(lines: list[str], is_header: HeaderTest, delimiters: list[str]) -> Header | None:
    """Tries each line with each delimiter. None if all the lines are blank."""
    candidates = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(Header(line_number, delimiter, [cell.strip() for cell in cells], f"{delimiter} " in line))
    if not candidates:
        return None

    headers = [candidate for candidate in candidates if is_header(candidate.names)]
    if not headers:  # no line names a prompt column, and the columns of the first go into the refusal
        headers = candidates[: len(delimiters)]
    return max(headers, key=_header_rank)


def _header_rank(header: Header) -> tuple[bool, int, int]:
    """Several names beat one, which may be a title such as "Prompt". Then the earlier line wins, then the fuller."""
    named_columns = [name for name in header.names if name]
    return len(named_columns) > 1, -header.line_number, len(header.names)


def _to_row(path: Path, line_number: int, names: list[str], cells: list[str]) -> Row:
    # Spreadsheets pad lines with empty cells, so it is a mistake only if what is left over holds something.
    extra_cells = cells[len(names) :]
    unfilled_names = names[len(cells) :]
    if any(extra_cells) or any(unfilled_names):
        raise csv.Error(f"it has {len(cells)} cells under {len(names)} column names")
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if name:
            row[name] = _parse_cell(path, line_number, name, cell)
    return row


def _parse_cell(path: Path, line_number: int, name: str, text: str) -> object:
    """Messages and nested columns may be written as JSON, or as Python prints them."""
    first_key = FIRST_KEY_IN_LIST.match(text)
    is_nested = name.lower() in NESTED_COLUMNS and text.startswith("{")
    is_printed_tools = name in TOOL_COLUMNS and text.startswith("[{'")  # JSON text of tools is read where it is used
    if is_nested or is_printed_tools or (first_key and first_key[1] in ("role", "content")):
        return _parse_nested(path, line_number, name, text)
    if first_key:  # messages may start with another key, but so may any text
        with suppress(InputError):
            value = _parse_nested(path, line_number, name, text)
            if is_sharegpt(value) or all(is_message(item) for item in value):
                return value
    return text.replace("\r\n", "\n")


def _parse_nested(path: Path, line_number: int, name: str, text: str) -> Any:
    is_printed = text.lstrip("[{ \r\n").startswith("'")
    try:
        text = as_json(text) if is_printed else text
    except ValueError as error:
        raise InputError(f"{path}, line {line_number}: {name} is not JSON or a Python literal: {error}.") from None
    # As a row of one column, so that it is held to a row's limits.
    return parse_row(path, line_number, '{"cell": ' + text + "}")["cell"]
