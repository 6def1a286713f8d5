"""Rows by number, from a file or the hub. They stay on disk, so a large data set takes little memory."""

import bisect
import glob
import os
import pickle
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg.data.text_files import KINDS, LARGEST_ROW, OPENERS, Row, kind_of, read_rows
from nemo_rl_mg.errors import InputError, nearest

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+))?(?:@(.+))?")
SPLIT_TERM = re.compile(r"(\w+(?:\.\w+)*)([\[(].*)?")  # a split's name, and any slice of it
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
        self.name = name
        repository, config, split = HUB_NAME.fullmatch(name).groups()  # type: ignore[union-attr]
        if split is None and key != "data.train":
            raise InputError(f"{key}: name the split too, as in {name}@test.")
        terms = [term.strip() for term in (split or "train").split("+")]
        try:
            self._parts = [_load_split(repository, config, term) for term in terms]
        except InputError as error:
            raise InputError(f"{key}: {name}: {error}") from None
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{key}: {name} is not a file, and the hub did not give it: {reason}") from error

    def __len__(self) -> int:
        return sum(len(part) for part in self._parts)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        for part in self._parts:
            end = min(stop, len(part))
            for at in range(max(start, 0), end, BLOCK_ROWS):
                yield from part.slice(at, min(BLOCK_ROWS, end - at)).to_pylist()
            # The next part numbers its rows from 0 again.
            start, stop = start - len(part), stop - len(part)

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


def _load_split(repository: str, config: str | None, term: str) -> Any:
    """The Arrow table of one split or slice, such as train[:100]. No other split is downloaded or prepared.

    `datasets` takes a cache of a data set to be whole, so each split gets a cache folder of its own. It finds that
    again offline, which it would not if we chose the split's files with `data_files`.
    """
    import datasets

    if term == "all":  # its word for the sum of every split
        return datasets.load_dataset(repository, config, split=term).data
    if not (match := SPLIT_TERM.fullmatch(term)):
        raise InputError(f"{term!r} is neither a split nor a slice, such as train or train[:100].")
    split = match[1]
    cache = Path(datasets.config.HF_DATASETS_CACHE, "nemo-rl-mg-splits", split)
    try:
        builder = datasets.load_dataset_builder(repository, config, cache_dir=str(cache))
    except Exception:
        # Offline, the usual cache may still have the whole data set.
        builder = datasets.load_dataset_builder(repository, config)
        if not Path(builder.cache_dir, datasets.config.DATASET_INFO_FILENAME).exists():
            raise
    else:
        if builder.config.data_files:  # a builder that reads an offline cache has none
            _keep_only(builder, split)
        builder.download_and_prepare()
    _check_split(split, builder.info.splits)
    table = builder.as_dataset(split).data
    # Sliced here, since `as_dataset` refuses an empty slice, which a sum may have.
    (rows,) = datasets.ReadInstruction.from_spec(term).to_absolute({split: len(table)})
    return table.slice(rows.from_, max(rows.to - rows.from_, 0))


def _keep_only(builder: Any, split: str) -> None:
    _check_split(split, builder.config.data_files)
    for other in set(builder.config.data_files) - {split}:
        del builder.config.data_files[other]
    # What is prepared is checked against the splits on the data set's card, and the free disk against their total size.
    for other in set(builder.info.splits or ()) - {split}:
        del builder.info.splits[other]
    builder.info.splits = builder.info.splits or None
    builder.info.size_in_bytes = None


def _check_split(split: str, splits: Iterable[object]) -> None:
    names = [str(name) for name in splits]
    if split not in names:
        raise InputError(f"there is no split {split}. Its splits are {', '.join(names)}.{nearest(split, names)}")
