"""The endless order in which rows are drawn. A row follows from its position alone, so a resume needs only that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Share:
    """Rows that go through their epochs together: one data source's, or all."""

    rows: Sequence[int]
    weight: float


class Stream:
    def __init__(self, shares: list[Share], seed: int | None) -> None:
        """Without a seed, each share keeps its given order."""
        self._shares = [share for share in shares if share.weight > 0]
        self._seed = seed
        weights = [Fraction(share.weight) for share in self._shares]  # exact, so that no tie depends on rounding
        total = sum(weights)
        self._fractions = [weight / total for weight in weights]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # of each share: an epoch, and its order in that

    @property
    def longest_epoch(self) -> int:
        """The positions that it takes to draw every row."""
        sizes = [len(share.rows) for share in self._shares]
        return max(math.ceil(size / fraction) for size, fraction in zip(sizes, self._fractions, strict=True))

    def row_at(self, position: int) -> int:
        share_index, draw = self._share_at(position)
        rows = self._shares[share_index].rows
        epoch, offset = divmod(draw, len(rows))
        if self._seed is None:
            return rows[offset]
        return rows[self._order(share_index, epoch, self._seed)[offset]]

    def _share_at(self, position: int) -> tuple[int, int]:
        """Which share it goes to, and how many that has had before.

        A share's draw k is due at (k + ½) / its fraction, and draws are made in the order in which they are due. So
        every step has nearly the recipe's mix. With the fractions ¾ and ¼:

            due        ⅔  2  2  3⅓  4⅔  6  6
            share      a  a  b  a   a   a  b
        """
        # Start from a time by which at most `position` draws were due: each share is within ½ of its fraction of it.
        time = max(0, position - len(self._shares))
        counts = [math.ceil(time * fraction - HALF) for fraction in self._fractions]
        due = [(count + HALF) / fraction for count, fraction in zip(counts, self._fractions, strict=True)]
        for _ in range(position - sum(counts)):
            earliest = due.index(min(due))
            counts[earliest] += 1
            due[earliest] += 1 / self._fractions[earliest]
        earliest = due.index(min(due))
        return earliest, counts[earliest]

    def _order(self, share_index: int, epoch: int, seed: int) -> np.ndarray:
        if share_index not in self._orders or self._orders[share_index][0] != epoch:
            key = [*divmod(seed, 2**32), epoch]  # it takes numbers of 32 bits
            if len(self._shares) > 1:
                key.append(share_index)
            generator = np.random.RandomState(key)  # the generator that NumPy keeps stable
            self._orders[share_index] = epoch, generator.permutation(len(self._shares[share_index].rows))
        return self._orders[share_index][1]
