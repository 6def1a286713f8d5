"""The examples of a recipe's `data.train` or `data.validation`."""

import bisect
import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import xxhash

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.columns import Columns, Example, names_a_prompt
from nemo_rl_mg.data.tables import Table, open_tables
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

CHECKED_ROWS = 50_000  # at the start. The rest are checked as they are drawn.
FINGERPRINTED_ROWS = 8


class Dataset:
    """The rows of all its tables, numbered one after another."""

    def __init__(self, recipe: ResolvedRecipe, split: str) -> None:
        key = f"data.{split}"
        names = getattr(recipe.data, split)
        if names is None:
            raise InputError(f"{key} is required.")
        if isinstance(names, str):
            names = [names]
        self._seed = recipe.train.seed
        self._tables = list(open_tables(names, key, is_header=partial(names_a_prompt, recipe.data)))
        table_sizes = [len(table) for table in self._tables]
        self._table_starts = [0, *itertools.accumulate(table_sizes)]

        self._columns: list[Columns] = []  # of each table
        prompt_hashes: list[int] = []
        checked_rows_per_table = max(1, CHECKED_ROWS // len(self._tables))
        for table in self._tables:
            if len(table) == 0:
                raise InputError(f"{key}: {table.name} has no rows.")
            columns = _recognise_columns(table, recipe)
            self._columns.append(columns)
            for example in _first_examples(table, columns, checked_rows_per_table):
                prompt_hashes.append(hash(str(example.prompt)))
        self.repeats = len(prompt_hashes) - len(set(prompt_hashes))
        log.info("%s: %s", key, self._describe(checked_rows=len(prompt_hashes)))

    def __len__(self) -> int:
        return self._table_starts[-1]

    def __getitem__(self, index: int) -> Example:
        table_index, row_index = self._locate(index)
        table = self._tables[table_index]
        with _error_context(table, row_index):
            row = next(table.rows(row_index, row_index + 1))
            return self._columns[table_index].read(row)

    def fingerprint(self) -> str:
        """Of a few prompts, so that a bad row can be mended without ending the run."""
        examples = [self[index] for index in range(min(len(self), FINGERPRINTED_ROWS))]
        prompts = [example.prompt for example in examples]
        completions = [example.completion for example in examples if example.completion]
        text = json.dumps([*prompts, *completions], default=str)
        return xxhash.xxh3_64_hexdigest(text.encode())

    def place(self, index: int) -> str:
        """Where a person would look for this row."""
        table_index, row_index = self._locate(index)
        return self._tables[table_index].place(row_index)

    def drawn_at(self, position: int) -> int:
        """The row at this position of an endless stream, in which each epoch is shuffled anew."""
        epoch, offset = divmod(position, len(self))
        return int(_shuffled_rows(self._seed, epoch, len(self))[offset])

    def _locate(self, index: int) -> tuple[int, int]:
        """The table, and the row in it. Tables of 3 and 2 rows start at [0, 3, 5], so row 4 is row 1 of table 1."""
        table_index = bisect.bisect(self._table_starts, index) - 1
        return table_index, index - self._table_starts[table_index]

    def _describe(self, checked_rows: int) -> str:
        distinct_layouts = dict.fromkeys(str(columns) for columns in self._columns)
        description = f"{len(self):,} rows, {' or '.join(distinct_layouts)}"
        if self.repeats:
            among = f" of the first {checked_rows:,}" if checked_rows < len(self) else ""
            description += f"; {self.repeats:,}{among} repeat an earlier prompt"
        return description


def _recognise_columns(table: Table, recipe: ResolvedRecipe) -> Columns:
    # A reward for only some sources leaves the other rows free to have no answer.
    needs_answer = any(reward.function == "math" and not reward.sources for reward in recipe.rewards)
    with _error_context(table, 0):
        first_row = next(table.rows(0, 1))
        return Columns.recognise(first_row, recipe.data, needs_answer, needs_completion=not recipe.generates)


def _first_examples(table: Table, columns: Columns, count: int) -> Iterator[Example]:
    for index, row in enumerate(table.rows(0, min(len(table), count))):
        with _error_context(table, index):
            example = columns.read(row)
        yield example


@lru_cache(maxsize=1)
def _shuffled_rows(seed: int, epoch: int, size: int) -> np.ndarray:
    seed_high, seed_low = divmod(seed, 2**32)  # it takes numbers of 32 bits
    generator = np.random.RandomState([seed_high, seed_low, epoch])  # the generator that NumPy keeps stable
    return generator.permutation(size)


@contextmanager
def _error_context(table: Table, index: int) -> Iterator[None]:
    """Puts the row's file and line before a message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.place(index)}: {error}") from None
