"""The rows of JSONL, JSON and CSV files, as people really save them, each with its line number."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from nemo_rl_mg.data.csv_rows import Header, has_plain_quotes, read_csv, read_header
from nemo_rl_mg.data.json_rows import read_json, read_json_lines
from nemo_rl_mg.data.rows import LARGEST_ROW, HeaderTest, NumberedRows, check_text
from nemo_rl_mg.errors import InputError

BinaryFile = io.BufferedReader | gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile  # each has `peek`


def _open_zstd(path: Path) -> BinaryFile:
    return io.BufferedReader(pa.input_stream(str(path), "zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], BinaryFile]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": _open_zstd,
}
USUAL_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}  # Excel saves its tab-separated text as .txt
KINDS = (".jsonl", ".ndjson", ".json", *USUAL_DELIMITERS)


def kind_of(path: Path) -> str:
    """.jsonl for both a.jsonl and a.JSONL.gz"""
    suffix = path.suffix.lower()
    if suffix in DECOMPRESSORS:
        return Path(path.stem).suffix.lower()
    return suffix


def header_of(path: Path, is_header: HeaderTest) -> Header | None:
    """None for JSON, and for a blank file."""
    if kind_of(path) not in USUAL_DELIMITERS:
        return None
    with _reading(path) as text:
        return read_header(path, _checked_lines(path, text), is_header, USUAL_DELIMITERS[kind_of(path)])


def read_rows(path: Path, header: Header | None, is_header: HeaderTest) -> NumberedRows:
    quotes_are_text = False
    if header and header.delimiter == "\t":
        with _reading(path) as text:
            quotes_are_text = has_plain_quotes(path, _checked_lines(path, text), header)
    with _reading(path) as text:
        if header:
            yield from read_csv(path, _checked_lines(path, text), header, quotes_are_text)
        elif kind_of(path) == ".json":
            yield from read_json(path, text.read(), is_header)
        else:
            yield from read_json_lines(path, _checked_lines(path, text))


@contextmanager
def _reading(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with _open(path) as file:
            yield _as_text(file)
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} can't be read: {error}") from error


def _open(path: Path) -> BinaryFile:
    suffix = path.suffix.lower()
    if suffix in DECOMPRESSORS:
        return DECOMPRESSORS[suffix](path)
    return path.open("rb")


def _as_text(file: BinaryFile) -> io.TextIOWrapper:
    is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    # A bad byte is let through, so that `check_text` can name its line. Line ends stay as they are, as `csv` needs.
    return io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")


def _checked_lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    for line_number in itertools.count(1):
        line = text.readline(LARGEST_ROW + 1)  # enough to see that it is too long, without holding all of it
        if not line:
            return
        check_text(path, line_number, line)
        yield line.removeprefix("\ufeff")  # a byte-order mark, left by joining files
