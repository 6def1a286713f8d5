"""Rows by number, from a file or the hub. They stay on disk, so a large data set takes little memory."""

import bisect
import glob
import itertools
import os
import pickle
import re
import tempfile
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg.data.text_files import KINDS, LARGEST_ROW, OPENERS, Row, kind_of, read_rows
from nemo_rl_mg.errors import InputError

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+))?(?:@(.+))?")
BLOCK_ROWS = 256


class Table(Protocol):
    name: str

    def __len__(self) -> int: ...

    def rows(self, start: int, stop: int) -> Iterator[Row]: ...

    def place(self, index: int) -> str:
        """Where a person would look for this row."""


def open_tables(names: list[str], key: str, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    for name in names:
        exists = os.path.exists(name)  # noqa: PTH110 (pathlib raises on a name that is too long)
        paths = [Path(match) for match in ([name] if exists else sorted(glob.glob(name, recursive=True)))]  # noqa: PTH207
        for path in paths:
            if path.is_dir():
                raise InputError(f"{key}: {path} is a folder. Name its files, as in {path / '*.parquet'}.")
            if path.suffix.lower() == ".parquet":
                yield ParquetTable(path)
            elif kind_of(path) in KINDS:
                yield TextTable(path, is_header)
            else:
                kinds = f".parquet or {', '.join(KINDS)}, which may be followed by {', '.join(OPENERS)}"
                raise InputError(f"{key}: the name of {path} must end in {kinds}.")
        if not paths:
            if not HUB_NAME.fullmatch(name) or kind_of(Path(name)) in (*KINDS, ".parquet") or name.startswith("."):
                raise InputError(f"{key}: there is no file {name}.")
            yield HubTable(name, key)


class _Spool:
    """Records in a temporary file, which has no name, and so goes with the process."""

    def __init__(self) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115

    def append(self, record: Any) -> None:
        self._ends.append(self._ends[-1] + self._file.write(record))

    def __getitem__(self, index: int) -> bytes:
        self._file.flush()
        return os.pread(self._file.fileno(), self._ends[index + 1] - self._ends[index], self._ends[index])


class TextTable:
    def __init__(self, path: Path, is_header: Callable[[list[str]], bool]) -> None:
        self.name, self._spool, self._lines = str(path), _Spool(), array("q")
        for line, row in read_rows(path, is_header):
            self._spool.append(pickle.dumps(row))
            self._lines.append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        return (pickle.loads(self._spool[index]) for index in range(start, stop))

    def place(self, index: int) -> str:
        return f"{self.name}, line {self._lines[index]}"


class ParquetTable:
    """Copied in small blocks, since parquet gives a row only with its whole group, which may be the whole file."""

    def __init__(self, path: Path) -> None:
        self.name, self._spool, self._starts = str(path), _Spool(), [0]
        try:
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
                # Without dictionaries, so that each block stands alone.
                self._schema = pa.schema(
                    (field.name, field.type.value_type if pa.types.is_dictionary(field.type) else field.type)
                    for field in file.schema_arrow
                )
                for block in file.iter_batches(BLOCK_ROWS, use_threads=False):
                    self._check_size(block)
                    self._spool.append(block.cast(self._schema).serialize())
                    self._starts.append(len(self) + len(block))
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} can't be read as parquet: {error}") from error

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        while start < stop:
            at = bisect.bisect(self._starts, start) - 1
            block = pa.ipc.read_record_batch(pa.py_buffer(self._spool[at]), self._schema)
            yield from block.slice(start - self._starts[at], stop - start).to_pylist()
            start = self._starts[at + 1]

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"

    def _check_size(self, block: pa.RecordBatch) -> None:
        for at in range(len(block) if block.nbytes > LARGEST_ROW else 0):
            if block.slice(at, 1).nbytes > LARGEST_ROW:
                raise InputError(f"{self.place(len(self) + at)}: a row may have at most {LARGEST_ROW:,} bytes.")


class HubTable:
    def __init__(self, name: str, key: str) -> None:
        import datasets

        self.name = name
        repository, config, split = HUB_NAME.fullmatch(name).groups()  # type: ignore[union-attr]
        if split is None and key != "data.train":
            raise InputError(f"{key}: name the split too, as in {name}@test.")
        try:
            self._dataset = datasets.load_dataset(repository, config, split=split or "train")
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{key}: {name} is not a file, and the hub did not give it: {reason}") from error

    def __len__(self) -> int:
        return len(self._dataset)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        blocks = (self._dataset.data.slice(at, min(BLOCK_ROWS, stop - at)) for at in range(start, stop, BLOCK_ROWS))
        return itertools.chain.from_iterable(block.to_pylist() for block in blocks)

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"
