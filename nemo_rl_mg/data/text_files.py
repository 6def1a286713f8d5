"""The rows of JSONL, JSON and CSV files, as people really save them, each with its line number."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from nemo_rl_mg.data.csv_rows import read_csv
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
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def kind_of(path: Path) -> str:
    """.jsonl for both a.jsonl and a.JSONL.gz"""
    suffix = path.suffix.lower()
    if suffix in DECOMPRESSORS:
        return Path(path.stem).suffix.lower()
    return suffix


def read_rows(path: Path, is_header: HeaderTest) -> NumberedRows:
    kind = kind_of(path)
    try:
        with _open(path) as file:
            text = _as_text(file)
            if kind in (".csv", ".tsv"):
                yield from read_csv(path, _checked_lines(path, text), is_header)
            elif kind == ".json":
                yield from read_json(path, text.read())
            else:
                yield from read_json_lines(path, _checked_lines(path, text))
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
