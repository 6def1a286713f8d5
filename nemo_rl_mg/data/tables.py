"""Rows by number, from a file or the hub. They stay on disk, so a large data set takes little memory."""

import bisect
import glob
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg.data.hub_tables import HUB_NAME, HubTable
from nemo_rl_mg.data.rows import BLOCK_ROWS, LARGEST_ROW, HeaderTest, Row
from nemo_rl_mg.data.text_files import DECOMPRESSORS, KINDS, kind_of, read_rows
from nemo_rl_mg.errors import InputError


class Table(Protocol):
    name: str
    pads_with_nulls: bool  # Arrow gives each nested mapping every key that any row has in its place

    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Iterator[Row]: ...

    def place(self, index: int) -> str:
        """Where a person would look for this row."""


def open_tables(names: list[str], key: str, is_header: HeaderTest) -> Iterator[Table]:
    """Each name is a file, a glob or a hub data set. `key` is the recipe's key, for messages."""
    for name in names:
        paths = _matching_paths(name)
        if paths:
            for path in paths:
                yield _open_file(path, key, is_header)
        elif _may_be_on_the_hub(name):
            yield HubTable(name, key)
        else:
            raise InputError(f"{key}: there is no file {name}.")


def _matching_paths(name: str) -> list[Path]:
    # The name itself comes first, since a file's own may have a glob's characters in it.
    if os.path.exists(name):  # noqa: PTH110 (pathlib raises on a name that is too long)
        return [Path(name)]
    matches = glob.glob(name, recursive=True)  # noqa: PTH207
    return [Path(match) for match in sorted(matches)]


def _may_be_on_the_hub(name: str) -> bool:
    """data/absent.jsonl and ./absent have the form owner/name too, but are meant as files."""
    looks_like_a_file = kind_of(Path(name)) in (*KINDS, ".parquet") or name.startswith(".")
    return HUB_NAME.fullmatch(name) is not None and not looks_like_a_file


def _open_file(path: Path, key: str, is_header: HeaderTest) -> Table:
    if path.is_dir():
        raise InputError(f"{key}: {path} is a folder. Name its files, as in {path / '*.parquet'}.")
    if path.suffix.lower() == ".parquet":
        return ParquetTable(path)
    if kind_of(path) in KINDS:
        return TextTable(path, is_header)
    kinds = f".parquet or {', '.join(KINDS)}, which may be followed by {', '.join(DECOMPRESSORS)}"
    raise InputError(f"{key}: the name of {path} must end in {kinds}.")


class _RecordFile:
    """Records in a temporary file, which has no name, and so goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Record i lies between offsets i and i + 1: records of 5 and 3 bytes give [0, 5, 8].
        self._offsets = array("q", [0])

    def append(self, record: bytes | pa.Buffer) -> None:
        size = self._file.write(record)
        self._offsets.append(self._offsets[-1] + size)

    def __getitem__(self, index: int) -> bytes:
        start = self._offsets[index]
        size = self._offsets[index + 1] - start
        self._file.flush()  # `pread` goes past Python's buffer
        return os.pread(self._file.fileno(), size, start)


class TextTable:
    """Parsed once, since a compressed file can't be read from the middle."""

    pads_with_nulls = False

    def __init__(self, path: Path, is_header: HeaderTest) -> None:
        self.name = str(path)
        self._pickled_rows = _RecordFile()
        self._line_numbers = array("q")
        for line_number, row in read_rows(path, is_header):
            self._pickled_rows.append(pickle.dumps(row))
            self._line_numbers.append(line_number)

    def __len__(self) -> int:
        return len(self._line_numbers)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        for index in range(start, stop):
            yield pickle.loads(self._pickled_rows[index])

    def place(self, index: int) -> str:
        return f"{self.name}, line {self._line_numbers[index]}"


class ParquetTable:
    """Copied in small blocks, since parquet gives a row only with its whole group, which may be the whole file."""

    pads_with_nulls = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._blocks = _RecordFile()
        self._block_starts = [0]  # the first row of each block, and last the number of rows
        try:
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
                self._schema = _without_dictionaries(file.schema_arrow)
                for block in file.iter_batches(BLOCK_ROWS, use_threads=False):
                    first_row = self._block_starts[-1]
                    self._check_row_sizes(block, first_row)
                    self._blocks.append(block.cast(self._schema).serialize())
                    self._block_starts.append(first_row + len(block))
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} can't be read as parquet: {error}") from error

    def __len__(self) -> int:
        return self._block_starts[-1]

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        """With blocks that start at [0, 256, 512], rows 250 to 260 are the last 6 of block 0, and 4 of block 1."""
        while start < stop:
            block_index = bisect.bisect(self._block_starts, start) - 1
            block = pa.ipc.read_record_batch(pa.py_buffer(self._blocks[block_index]), self._schema)
            start_in_block = start - self._block_starts[block_index]
            yield from block.slice(start_in_block, stop - start).to_pylist()  # a slice ends with its block
            start = self._block_starts[block_index + 1]

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"

    def _check_row_sizes(self, block: pa.RecordBatch, first_row: int) -> None:
        if block.nbytes <= LARGEST_ROW:
            return
        for index in range(len(block)):
            if block.slice(index, 1).nbytes > LARGEST_ROW:
                raise InputError(f"{self.place(first_row + index)}: a row may have at most {LARGEST_ROW:,} bytes.")


def _without_dictionaries(schema: pa.Schema) -> pa.Schema:
    """So that each block stands alone: a dictionary's values are stored apart from the blocks that refer to them."""
    columns = []
    for field in schema:
        plain_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        columns.append((field.name, plain_type))
    return pa.schema(columns)
