"""A few logits of each token, and the products that touch only their rows of the weight."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

GATHERED_ELEMENTS = 1 << 20


class Entries(NamedTuple):
    """N places in a [tokens, this rank's vocabulary] matrix, and a float32 value at each."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def join(cls, *parts: "Entries") -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def where(self, mask: Tensor) -> Self:
        chosen = mask.nonzero()[:, 0]
        return type(self)(*(field[chosen] for field in self))

    def summed_by_place(self, width: int) -> tuple[Self, Tensor]:
        """Each entry with the sum of all that are at its place, and whether it is the first of them.

        None is dropped, since a size that depends on the data would stall a GPU.
        """
        places, order = (self.rows * width + self.columns).sort(stable=True)
        is_first = places.diff(prepend=places.new_full((1,), -1)) != 0
        place_numbers = is_first.cumsum(0) - 1
        values = self.values[order].double()
        sums = torch.zeros_like(values).index_add_(0, place_numbers, values)[place_numbers]
        return type(self)(self.rows[order], self.columns[order], sums.float()), is_first

    def row_sums(self, values: Tensor, tokens: int) -> Tensor:
        """[N] -> [tokens]"""
        return values.new_zeros(tokens).index_add_(0, self.rows, values)

    def row_maxima(self, tokens: int) -> Tensor:
        return self.values.new_full((tokens,), -torch.inf).scatter_reduce_(0, self.rows, self.values, "amax")


def products(hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor) -> Entries:
    """These entries of hidden @ weight.T, rounded as the whole product would be."""
    step = max(1, GATHERED_ELEMENTS * (1 if hidden.is_cpu else 64) // hidden.shape[1])
    dots = [
        torch.linalg.vecdot(hidden.index_select(0, some_rows).float(), weight.index_select(0, some_columns).float())
        for some_rows, some_columns in zip(rows.split(step), columns.split(step), strict=True)
    ]
    return Entries(rows, columns, torch.cat(dots).to(hidden.dtype).float())


def add_products(total: Tensor, destinations: Tensor, table: Tensor, sources: Tensor, factors: Tensor) -> None:
    """total[destinations] += factors × table[sources], with no [N, H] tensor, and in an order that repeats."""
    if len(destinations):
        destinations, order = destinations.sort(stable=True)
        touched, counts = destinations.unique_consecutive(return_counts=True)
        factors = factors[order].to(table.dtype)
        sums = F.embedding_bag(sources[order], table, counts.cumsum(0) - counts, mode="sum", per_sample_weights=factors)
        total.index_add_(0, touched, sums)
