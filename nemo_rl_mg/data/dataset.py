"""The examples of a recipe's `data.train` or `data.validation`."""

import bisect
import itertools
import json
import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import xxhash

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.columns import Columns, Example, names_a_prompt
from nemo_rl_mg.data.rows import Row
from nemo_rl_mg.data.stream import Share, Stream
from nemo_rl_mg.data.tables import Table, open_tables
from nemo_rl_mg.data.written_answers import check_answers
from nemo_rl_mg.errors import InputError, nearest

log = logging.getLogger(__name__)

CHECKED_ROWS = 50_000  # at the start. The rest are checked as they are drawn.
FINGERPRINTED_ROWS = 8


@dataclass(frozen=True)
class _Part:
    """One table, and how it is read."""

    table: Table
    columns: Columns
    source: str | None  # of all its rows, if that source has named its file


class Dataset:
    """The rows of all its tables, numbered one after another."""

    def __init__(self, recipe: ResolvedRecipe, split: str) -> None:
        files = recipe.data.files(split)
        if not files:
            raise InputError(f"data.{split} is required.")
        self.split = split
        self._recipe = recipe
        self._task_of = cache(recipe.task_of)
        self._parts: list[_Part] = []
        for source, names in files:
            key = f"data.{split}" if source is None else f"data.sources.{source}.{split}"
            for table in open_tables(names, key, is_header=partial(names_a_prompt, recipe.data)):
                if len(table) == 0:
                    raise InputError(f"{key}: {table.name} has no rows.")
                self._parts.append(_Part(table, _recognise_columns(table, recipe, source), source))
        self._part_starts = [0, *itertools.accumulate(len(part.table) for part in self._parts)]

        prompt_hashes: list[int] = []
        checked_rows_per_table = max(1, CHECKED_ROWS // len(self._parts))
        for part in self._parts:
            for index, row in enumerate(part.table.rows(0, min(len(part.table), checked_rows_per_table))):
                prompt_hashes.append(hash(str(self._read(part, index, row).prompt)))
            # A CSV file has been parsed in full already, and any of its rows may show how it writes numbers.
            self._check_answers(part, len(part.table) if part.table.delimiter else checked_rows_per_table)
        self.repeats = len(prompt_hashes) - len(set(prompt_hashes))
        log.info("data.%s: %s", split, self._describe(checked_rows=len(prompt_hashes)))

    def __len__(self) -> int:
        return self._part_starts[-1]

    def __getitem__(self, index: int) -> Example:
        part, row_index = self._locate(index)
        with _error_context(part.table, row_index):
            row = next(part.table.rows(row_index, row_index + 1))
        return self._read(part, row_index, row)

    @cached_property
    def stream(self) -> Stream:
        """The order in which training draws its rows."""
        data = self._recipe.data
        seed = self._recipe.train.seed if data.shuffle else None
        everything = [Share(range(len(self)), weight=1)]
        if not data.sources:
            return Stream(everything, seed)

        rows_by_source = self._rows_by_source()
        for name, source in data.sources.items():
            if name not in rows_by_source and source.validation is None:
                suggestion = nearest(name, filter(None, rows_by_source))
                raise InputError(f"data.sources: no row of data.train has the source {name}.{suggestion}")
        if not self.weights:
            return Stream(everything, seed)
        shares = [Share(rows, self.weights.get(source, 1)) for source, rows in rows_by_source.items()]
        if not any(share.weight for share in shares):
            raise InputError("data.sources: every weight is 0.")
        return Stream(shares, seed)

    @property
    def weights(self) -> dict[str | None, float]:
        """Those that the recipe gives."""
        sources = self._recipe.data.sources
        return {name: source.weight for name, source in sources.items() if source.weight is not None}

    def fingerprint(self) -> str:
        """Of a few prompts, so that a bad row can be mended without ending the run."""
        indices = list(range(min(len(self), FINGERPRINTED_ROWS)))
        indices += [start for start, part in zip(self._part_starts, self._parts, strict=False) if part.source]
        written = [self._locate(index)[0].columns.as_written(self[index].row) for index in indices]
        prompts = [prompt for prompt, _ in written]
        completions = [completion for _, completion in written if completion]
        text = json.dumps([*prompts, *completions], default=str)
        return xxhash.xxh3_64_hexdigest(text.encode())

    def place(self, index: int) -> str:
        """Where a person would look for this row."""
        part, row_index = self._locate(index)
        return part.table.place(row_index)

    def _locate(self, index: int) -> tuple[_Part, int]:
        """The table, and the row in it. Tables of 3 and 2 rows start at [0, 3, 5], so row 4 is row 1 of table 1."""
        part_index = bisect.bisect(self._part_starts, index) - 1
        return self._parts[part_index], index - self._part_starts[part_index]

    def _read(self, part: _Part, row_index: int, row: Row) -> Example:
        with _error_context(part.table, row_index):
            example = part.columns.read(row, has_padding=part.table.pads_with_nulls)
            if part.source:
                example = replace(example, source=part.source)
            task = self._task_of(example.source)
            if task.needs_answer and self._recipe.generates:
                part.columns.check_answer(example.answer)
            if self._recipe.needs_rewards and not task.has_rewards:
                raise InputError(f"its data source, {example.source}, has no reward, environment or agent.")
        return example

    def _check_answers(self, part: _Part, most_rows: int) -> None:
        """Those that the math reward will read. A reward of the user's own may know how they are written."""
        if not self._recipe.generates or not any(task.needs_answer for task in self._recipe.tasks):
            return
        rows = enumerate(part.table.rows(0, min(len(part.table), most_rows)))
        answers = (
            (index, part.columns.read_answer(row))
            for index, row in rows
            if self._task_of(part.source or part.columns.read_source(row)).needs_answer
        )
        check_answers(part.table, answers, knows_decimal_mark=self._recipe.data.decimal_comma is not None)

    def _rows_by_source(self) -> dict[str | None, "array[int]"]:
        """This reads every row of a table that has a column of sources."""
        rows: defaultdict[str | None, array[int]] = defaultdict(lambda: array("q"))
        for start, part in zip(self._part_starts, self._parts, strict=False):
            if part.source or not part.columns.source:
                rows[part.source].extend(range(start, start + len(part.table)))
                continue
            for index, row in enumerate(part.table.rows(0, len(part.table)), start):
                rows[part.columns.read_source(row)].append(index)
        return rows

    def _describe(self, checked_rows: int) -> str:
        distinct_layouts = dict.fromkeys(str(part.columns) for part in self._parts)
        description = f"{len(self):,} rows, {' or '.join(distinct_layouts)}"
        if self.repeats:
            among = f" of the first {checked_rows:,}" if checked_rows < len(self) else ""
            description += f"; {self.repeats:,}{among} repeat an earlier prompt"
        return description


def _recognise_columns(table: Table, recipe: ResolvedRecipe, source: str | None) -> Columns:
    possible_tasks = [recipe.task_of(source)] if source else recipe.tasks
    needs_answer = all(task.needs_answer for task in possible_tasks)
    with _error_context(table, 0):
        first_row = next(table.rows(0, 1))
        try:
            return Columns.recognise(first_row, recipe.data, needs_answer, needs_completion=not recipe.generates)
        except InputError as error:
            if "as the answer" in str(error) and any(task.is_interactive for task in possible_tasks):
                raise InputError(f"{error} Or set reward=null, since the `math` reward is what needs it.") from None
            raise


@contextmanager
def _error_context(table: Table, index: int) -> Iterator[None]:
    """Puts the row's file and line before a message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.place(index)}: {error}") from None
