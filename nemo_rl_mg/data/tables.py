"""Rows by number, from a file or the hub. They stay on disk, so a large data set takes little memory."""

import bisect
import glob
import json
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg import files
from nemo_rl_mg.data.hub_tables import HUB_NAME, HubTable
from nemo_rl_mg.data.rows import BLOCK_ROWS, LARGEST_ROW, HeaderTest, NumberedRows, Row
from nemo_rl_mg.data.text_files import DECOMPRESSORS, KINDS, header_of, kind_of, read_rows
from nemo_rl_mg.errors import InputError

ARROW_KINDS = (".parquet", ".arrow", ".feather")
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


class Table(Protocol):
    name: str
    pads_with_nulls: bool  # Arrow gives each nested mapping every key that any row has in its place
    delimiter: str | None  # of a CSV file, whose cells are all text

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
                for file in _saved_files(path, key) if path.is_dir() else [path]:
                    yield _open_file(file, key, is_header)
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
    looks_like_a_file = kind_of(Path(name)) in (*KINDS, *ARROW_KINDS, *SPREADSHEETS) or name.startswith(".")
    return HUB_NAME.fullmatch(name) is not None and not looks_like_a_file


def _saved_files(folder: Path, key: str) -> list[Path]:
    """Of a data set that `save_to_disk` wrote."""
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            advice = f"Name one of its splits, as in {folder / splits[0]}."
        else:
            state = json.loads((folder / "state.json").read_bytes())
            return [folder / file["filename"] for file in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):
        advice = f"Name its files, as in {folder / '*.parquet'}."
    raise InputError(f"{key}: {folder} is a folder. {advice}")


def _open_file(path: Path, key: str, is_header: HeaderTest) -> Table:
    if path.suffix.lower() in ARROW_KINDS:
        return ArrowTable(path)
    if kind_of(path) in KINDS:
        return TextTable(path, is_header)
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f"{key}: {path} is a workbook. Save its sheet as CSV in UTF-8.")
    kinds = f"{', '.join(ARROW_KINDS)}, or in {', '.join(KINDS)}, which may be followed by {', '.join(DECOMPRESSORS)}"
    raise InputError(f"{key}: the name of {path} must end in {kinds}.")


class _RecordFile:
    """Records in a temporary file, which has no name, and so goes with the process."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Record i lies between offsets i and i + 1: records of 5 and 3 bytes give [0, 5, 8].
        self._offsets = array("q", [0])

    def write(self, records: Iterable[bytes | pa.Buffer]) -> None:
        with files.writing(self._folder):
            for record in records:
                size = self._file.write(record)
                self._offsets.append(self._offsets[-1] + size)
            self._file.flush()  # `pread` goes past Python's buffer

    def __getitem__(self, index: int) -> bytes:
        start = self._offsets[index]
        size = self._offsets[index + 1] - start
        return os.pread(self._file.fileno(), size, start)


class TextTable:
    """Parsed once, since a compressed file can't be read from the middle."""

    pads_with_nulls = False

    def __init__(self, path: Path, is_header: HeaderTest) -> None:
        self.name = str(path)
        header = header_of(path, is_header)
        self.delimiter = header.delimiter if header else None
        self._line_numbers = array("q")
        self._pickled_rows = _RecordFile()
        self._pickled_rows.write(self._pickled(read_rows(path, header, is_header)))

    def __len__(self) -> int:
        return len(self._line_numbers)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        for index in range(start, stop):
            yield pickle.loads(self._pickled_rows[index])

    def place(self, index: int) -> str:
        is_on_one_line = len(self) > 1 and self._line_numbers[0] == self._line_numbers[-1]  # as JSON may be
        if is_on_one_line:
            return f"{self.name}, row {index + 1}"
        return f"{self.name}, line {self._line_numbers[index]}"

    def _pickled(self, rows: NumberedRows) -> Iterator[bytes]:
        for line_number, row in rows:
            self._line_numbers.append(line_number)
            yield pickle.dumps(row)


class ArrowTable:
    """Copied in small blocks, since parquet gives a row only with its whole group, which may be the whole file."""

    pads_with_nulls = True
    delimiter: str | None = None

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._blocks = _RecordFile()
        self._block_starts = [0]  # the first row of each block, and last the number of rows
        self._blocks.write(self._serialized(path))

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

    def _serialized(self, path: Path) -> Iterator[pa.Buffer]:
        kind = "parquet" if path.suffix.lower() == ".parquet" else "Arrow"
        try:
            for block in _parquet_blocks(path) if kind == "parquet" else _arrow_blocks(path):
                self._schema = _without_dictionaries(block.schema)
                first_row = self._block_starts[-1]
                self._check_row_sizes(block, first_row)
                self._block_starts.append(first_row + len(block))
                yield block.cast(self._schema).serialize()
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"{path} can't be read as {kind}: {error}") from error

    def _check_row_sizes(self, block: pa.RecordBatch, first_row: int) -> None:
        if block.nbytes <= LARGEST_ROW:
            return
        for index in range(len(block)):
            if block.slice(index, 1).nbytes > LARGEST_ROW:
                raise InputError(f"{self.place(first_row + index)}: a row may have at most {LARGEST_ROW:,} bytes.")


def _parquet_blocks(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        for block in file.iter_batches(BLOCK_ROWS, use_threads=False):
            block.validate(full=True)  # parquet's reader takes it on trust that text is UTF-8
            yield block


def _arrow_blocks(path: Path) -> Iterator[pa.RecordBatch]:
    """pandas writes Arrow's file format, which starts with its name, and `datasets` its stream format."""
    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow's reader takes offsets on trust
            for start in range(0, len(batch), BLOCK_ROWS):
                yield batch.slice(start, BLOCK_ROWS)


def _without_dictionaries(schema: pa.Schema) -> pa.Schema:
    """So that each block stands alone: a dictionary's values are stored apart from the blocks that refer to them."""
    columns = []
    for field in schema:
        plain_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        columns.append((field.name, plain_type))
    return pa.schema(columns)
