"""Rows by number, from a data set on the Hugging Face hub."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl_mg.data.rows import BLOCK_ROWS, Row
from nemo_rl_mg.errors import InputError, RunError, nearest
from nemo_rl_mg.files import is_full_disk

if TYPE_CHECKING:
    import datasets

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+))?(?:@(.+))?")  # owner/name[:config][@split]
SPLIT_TERM = re.compile(r"(\w+(?:\.\w+)*)([\[(].*)?")  # a split's name, and any slice of it


class HubTable:
    """Its splits may be a sum, such as train[:100]+test. Each term of that is one part."""

    pads_with_nulls = True
    delimiter: str | None = None

    def __init__(self, name: str, key: str) -> None:
        self.name = name
        match = HUB_NAME.fullmatch(name)
        assert match is not None
        repository, config, splits = match.groups()
        if splits is None:
            if not key.endswith(".train"):
                raise InputError(f"{key}: name the split too, as in {name}@test.")
            splits = "train"
        terms = [term.strip() for term in splits.split("+")]
        try:
            self._parts = [_load_split(repository, config, term) for term in terms]
        except InputError as error:
            raise InputError(f"{key}: {name}: {error}") from None
        except Exception as error:
            if is_full_disk(error) or "Not enough disk space" in str(error):  # the second is its own forecast
                raise RunError(f"{key}: the disk of {_caches()} has no room for {name}.") from error
            reason = " ".join(str(error).split())  # on one line
            raise InputError(f"{key}: {name} is not a file, and the hub did not give it: {reason}") from error

    def __len__(self) -> int:
        return sum(len(part) for part in self._parts)

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        """Each part numbers its rows from 0. With parts of 3 and 4 rows, 2 to 5 are 2 to 3 of one and 0 to 2 of two."""
        part_start = 0
        for part in self._parts:
            start_in_part = max(start - part_start, 0)
            stop_in_part = min(stop - part_start, len(part))
            for block_start in range(start_in_part, stop_in_part, BLOCK_ROWS):
                block_rows = min(BLOCK_ROWS, stop_in_part - block_start)
                yield from part.slice(block_start, block_rows).to_pylist()
            part_start += len(part)

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


def _caches() -> str:
    """Files are downloaded to the first, and prepared in the second."""
    import datasets
    from huggingface_hub.constants import HF_HUB_CACHE

    return f"{HF_HUB_CACHE} or {datasets.config.HF_DATASETS_CACHE}"


def _load_split(repository: str, config: str | None, term: str) -> "datasets.table.Table":
    """The Arrow table of one split or slice, such as train[:100]. No other split is downloaded or prepared."""
    import datasets

    if term == "all":  # its word for the sum of every split
        return datasets.load_dataset(repository, config, split=term).data
    match = SPLIT_TERM.fullmatch(term)
    if not match:
        raise InputError(f"{term!r} is neither a split nor a slice, such as train or train[:100].")
    split = match[1]
    builder = _prepare_split(repository, config, split)
    _check_split(split, builder.info.splits)
    table = builder.as_dataset(split).data

    # Sliced here, since `as_dataset` refuses an empty slice, which a sum may have.
    instruction = datasets.ReadInstruction.from_spec(term)
    (bounds,) = instruction.to_absolute({split: len(table)})
    length = max(bounds.to - bounds.from_, 0)
    return table.slice(bounds.from_, length)


def _prepare_split(repository: str, config: str | None, split: str) -> "datasets.DatasetBuilder":
    """Downloads the split, unless a cache has it.

    `datasets` takes a cache of a data set to be whole, so each split gets a cache folder of its own. It finds that
    again offline, which it would not if we chose the split's files with `data_files`.
    """
    import datasets

    cache = Path(datasets.config.HF_DATASETS_CACHE, "nemo-rl-mg-splits", split)
    try:
        builder = datasets.load_dataset_builder(repository, config, cache_dir=str(cache))
    except Exception:
        # Offline, the usual cache may still have the whole data set.
        builder = datasets.load_dataset_builder(repository, config)
        is_cached = Path(builder.cache_dir, datasets.config.DATASET_INFO_FILENAME).exists()
        if not is_cached:
            raise
        return builder
    if builder.config.data_files:  # a builder that reads an offline cache has none
        _forget_other_splits(builder, split)
    builder.download_and_prepare()
    return builder


def _forget_other_splits(builder: "datasets.DatasetBuilder", split: str) -> None:
    _check_split(split, builder.config.data_files)
    for other in set(builder.config.data_files) - {split}:
        del builder.config.data_files[other]
    # What is prepared is checked against the splits on the data set's card, and the free disk against their total size.
    for other in set(builder.info.splits or ()) - {split}:
        del builder.info.splits[other]
    if not builder.info.splits:
        builder.info.splits = None
    builder.info.size_in_bytes = None


def _check_split(split: str, splits: Iterable[object]) -> None:
    names = [str(name) for name in splits]
    if split not in names:
        raise InputError(f"there is no split {split}. Its splits are {', '.join(names)}.{nearest(split, names)}")
