"""The rows of JSONL, JSON and CSV files, as people really save them, each with its line number."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from nemo_rl_mg.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]

LARGEST_ROW = 16 << 20  # characters
DEEPEST_ROW = 32
TITLE_LINES = 20
OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(str(path), "zstd")),
}
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
NESTED_COLUMNS = ("reward_model", "extra_info", "metadata")


def kind_of(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in OPENERS else suffix


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    try:
        with OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))(path) as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "surrogateescape", newline="")
            if kind_of(path) in (".csv", ".tsv"):
                yield from _csv_rows(path, _lines(path, text), is_header)
            elif kind_of(path) == ".json":
                yield from _json_rows(path, text.read())
            else:
                for number, line in enumerate(_lines(path, text), 1):
                    if line.strip():
                        yield number, _decode(path, line, number, whole=True)[0]
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} can't be read: {error}") from error


def _lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LARGEST_ROW + 1), ""), 1):
        _check_text(path, number, line)
        yield line.removeprefix("\ufeff")  # left by joining files


def _check_text(path: Path, number: int, text: str) -> None:
    if len(text) > LARGEST_ROW:
        raise InputError(f"{path}, line {number}: a row may have at most {LARGEST_ROW:,} characters.")
    if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
        raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")


def _json_rows(path: Path, text: str) -> Rows:
    """A list of objects, or one object after another."""
    gap = re.compile(r"[\s,]*")
    is_list = text.lstrip().startswith("[")
    if is_list and not text.rstrip().endswith("]"):
        raise InputError(f"{path} is cut short: its list never ends.")
    text = text.replace("[", " ", 1).rstrip()[:-1] if is_list else text
    number, counted, end = 1, 0, 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, start), start
        row, end = _decode(path, text, number, start)
        _check_text(path, number, text[start:end])
        yield number, row


def _decode(path: Path, text: str, number: int, start: int = 0, whole: bool = False) -> tuple[Row, int]:
    try:
        row, end = (json.loads(text), len(text)) if whole else json.JSONDecoder().raw_decode(text, start)
        is_too_deep = text.count("{", start, end) + text.count("[", start, end) > DEEPEST_ROW and _is_too_deep(row)
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        line = number if whole else getattr(error, "lineno", number)
        raise InputError(f"{path}, line {line}: this is not JSON. {getattr(error, 'msg', error)}.") from error
    if is_too_deep:
        raise InputError(f"{path}, line {number}: a row may nest at most {DEEPEST_ROW} deep.")
    if not isinstance(row, dict):
        raise InputError(f"{path}, line {number}: a row must be an object with named columns.")
    return row, end


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return depth > DEEPEST_ROW or any(_is_too_deep(part, depth + 1) for part in parts)


def _csv_rows(path: Path, lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Rows:
    """Every cell stays text, so that 007 and 1.50 do."""
    csv.field_size_limit(LARGEST_ROW)
    top = list(itertools.islice(lines, TITLE_LINES))
    splits = [
        (at, delimiter, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))])
        for at, line in enumerate(top)
        for delimiter in ",;\t|"
        if line.strip()
    ]
    if not splits:
        return
    # The fullest line that names a prompt column. If none does, the columns of the first go into the refusal.
    headers = [split for split in splits if is_header(split[2])] or splits[:4]
    at, delimiter, names = max(headers, key=lambda split: (sum(map(bool, split[2])) > 1, -split[0], len(split[2])))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {at + 1}: two columns are called {repeated[0]}.")
    is_spaced = f"{delimiter} " in top[at]
    reader = csv.reader(
        itertools.chain(top[at + 1 :], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    number = at + 2
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != names:
                if any(cells[len(names) :]) or any(names[len(cells) :]):
                    raise csv.Error(f"it has {len(cells)} cells under {len(names)} column names")
                yield number, {n: _cell(path, number, n, cell) for n, cell in zip(names, cells, strict=False) if n}
            number = at + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}. Is a cell's quote missing?") from error


def _cell(path: Path, number: int, name: str, text: str) -> Any:
    """Messages and nested columns may be written as JSON."""
    is_nested = name.lower() in NESTED_COLUMNS and text.startswith("{")
    if is_nested or re.match(r"""\[\s*\{\s*["'](role|content)["']""", text):
        return _decode(path, f'{{"cell": {text}}}', number, whole=True)[0]["cell"]
    return text.replace("\r\n", "\n")
