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

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.columns import Columns, Example, names_a_prompt
from nemo_rl_mg.data.tables import Table, open_tables
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

CHECKED_ROWS = 50_000  # at the start. The rest are checked as they are drawn.


class Dataset:
    def __init__(self, recipe: Recipe, split: str) -> None:
        key, names = f"data.{split}", getattr(recipe.data, split)
        if names is None:
            raise InputError(f"{key} is required.")
        names = [names] if isinstance(names, str) else names
        self._tables = list(open_tables(names, key, partial(names_a_prompt, recipe.data)))
        self._starts = [0, *itertools.accumulate(map(len, self._tables))]
        self._seed, self._columns = recipe.train.seed, []
        needs_answer = any(reward.function == "math" and not reward.sources for reward in recipe.rewards)
        prompts = []
        for table in self._tables:
            if not len(table):
                raise InputError(f"{key}: {table.name} has no rows.")
            with _blaming(table, 0):
                self._columns.append(
                    Columns.recognise(next(table.rows(0, 1)), recipe.data, needs_answer, not recipe.generates)
                )
            for index, row in enumerate(table.rows(0, min(len(table), max(1, CHECKED_ROWS // len(self._tables))))):
                with _blaming(table, index):
                    prompts.append(hash(str(self._columns[-1].read(row).prompt)))
        self.repeats = len(prompts) - len(set(prompts))
        among = f" of the first {len(prompts):,}" if len(prompts) < len(self) else ""
        repeats = f"; {self.repeats:,}{among} repeat an earlier prompt" if self.repeats else ""
        log.info(
            "%s: %s rows, %s%s", key, f"{len(self):,}", " or ".join(dict.fromkeys(map(str, self._columns))), repeats
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        at = bisect.bisect(self._starts, index) - 1
        table, index = self._tables[at], index - self._starts[at]
        with _blaming(table, index):
            return self._columns[at].read(next(table.rows(index, index + 1)))

    def fingerprint(self) -> str:
        """Of a few prompts, so that a bad row can be mended without ending the run."""
        examples = [self[at] for at in range(min(len(self), 8))]
        texts = [one.prompt for one in examples] + [one.completion for one in examples if one.completion]
        return xxhash.xxh3_64_hexdigest(json.dumps(texts, default=str).encode())

    def place(self, index: int) -> str:
        at = bisect.bisect(self._starts, index) - 1
        return self._tables[at].place(index - self._starts[at])

    def drawn_at(self, position: int) -> int:
        """The row at this position of an endless stream, in which each epoch is shuffled anew."""
        epoch, offset = divmod(position, len(self))
        return int(_order(self._seed, epoch, len(self))[offset])


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(
        size
    )  # the generator that NumPy keeps stable


@contextmanager
def _blaming(table: Table, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.place(index)}: {error}") from None
