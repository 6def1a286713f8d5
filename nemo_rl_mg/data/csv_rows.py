"""The rows of CSV text, whatever its delimiter, and under any title that a spreadsheet put above them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nemo_rl_mg.data.json_rows import parse_row
from nemo_rl_mg.data.rows import LARGEST_ROW, HeaderTest, NumberedRows, Row
from nemo_rl_mg.errors import InputError

TITLE_LINES = 20  # the header is looked for in so many
DELIMITERS = (",", ";", "\t", "|")
NESTED_COLUMNS = ("reward_model", "extra_info", "metadata")
START_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")


class Header(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]  # "" for a column without one, which is left out


def read_csv(path: Path, lines: Iterator[str], is_header: HeaderTest) -> NumberedRows:
    """Every cell stays text, so that 007 and 1.50 do."""
    csv.field_size_limit(LARGEST_ROW)
    first_lines = list(itertools.islice(lines, TITLE_LINES))
    header = _find_header(first_lines, is_header)
    if header is None:
        return
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise InputError(f"{path}, line {header.line_number}: two columns are called {name}.")

    header_line = first_lines[header.line_number - 1]
    has_space_after_delimiter = f"{header.delimiter} " in header_line
    body = itertools.chain(first_lines[header.line_number :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=has_space_after_delimiter, strict=True)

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


def _find_header(lines: list[str], is_header: HeaderTest) -> Header | None:
    """Tries each line with each delimiter. None if all the lines are blank."""
    candidates = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(Header(line_number, delimiter, [cell.strip() for cell in cells]))
    if not candidates:
        return None

    headers = [candidate for candidate in candidates if is_header(candidate.names)]
    if not headers:  # no line names a prompt column, and the columns of the first go into the refusal
        headers = candidates[: len(DELIMITERS)]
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
    """Messages and nested columns may be written as JSON."""
    is_nested = name.lower() in NESTED_COLUMNS and text.startswith("{")
    if is_nested or START_OF_MESSAGES.match(text):
        # As a row of one column, so that it is held to a row's limits.
        row = parse_row(path, line_number, '{"cell": ' + text + "}")
        return row["cell"]
    return text.replace("\r\n", "\n")
