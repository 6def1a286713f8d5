"""A few logits of each token, and the products that touch only their rows of the weight."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.kernels.passes import Cut

# Of the hidden states and of the weight, at a time.
CPU_GATHERED_ELEMENTS = 1 << 20
GPU_GATHERED_ELEMENTS = 1 << 26


class Entries(NamedTuple):
    """N places in a [tokens, this rank's vocabulary] matrix, and a float32 value at each: a sparse matrix, as COO."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def join(*parts: "Entries") -> "Entries":
        return Entries(
            torch.cat([part.rows for part in parts]),
            torch.cat([part.columns for part in parts]),
            torch.cat([part.values for part in parts]),
        )

    def empty(self) -> "Entries":
        """No entries, on the same device."""
        return Entries(self.rows[:0], self.columns[:0], self.values[:0])

    def where(self, mask: Tensor) -> "Entries":
        chosen = mask.nonzero()[:, 0]
        return Entries(self.rows[chosen], self.columns[chosen], self.values[chosen])

    def kept_by(self, cut: Cut) -> "Entries":
        return self.where(cut.keeps(self.rows, self.columns, self.values))

    def summed_by_place(self, width: int) -> tuple["Entries", Tensor]:
        """Each entry with the sum of all that are at its place, and whether it is the first of them.

        None is dropped, since a size that depends on the data would stall a GPU.

            sorted places   4 7 7 9
            values          1 2 3 4
            is_first        T T F T
            place_numbers   0 1 1 2
            sums            1 5 5 4
        """
        places, order = (self.rows * width + self.columns).sort(stable=True)
        is_first = places.diff(prepend=places.new_full((1,), -1)) != 0
        place_numbers = is_first.cumsum(0) - 1
        values = self.values[order].double()
        sum_of_place = torch.zeros_like(values).index_add_(0, place_numbers, values)
        sums = sum_of_place[place_numbers]
        return Entries(self.rows[order], self.columns[order], sums.float()), is_first

    def row_sums(self, values: Tensor, tokens: int) -> Tensor:
        """[N] -> [tokens]"""
        return values.new_zeros(tokens).index_add_(0, self.rows, values)

    def row_maxima(self, tokens: int) -> Tensor:
        """[tokens], with −inf for a row that has no entry."""
        return self.values.new_full((tokens,), -torch.inf).scatter_reduce_(0, self.rows, self.values, "amax")


def products(hidden: Tensor, weight: Tensor, rows: Tensor, columns: Tensor) -> Entries:
    """These entries of hidden @ weight.T, rounded as the whole product would be."""
    elements = CPU_GATHERED_ELEMENTS if hidden.is_cpu else GPU_GATHERED_ELEMENTS
    entries_at_once = max(1, elements // hidden.shape[1])
    dots = [
        torch.linalg.vecdot(hidden.index_select(0, some_rows).float(), weight.index_select(0, some_columns).float())
        for some_rows, some_columns in zip(rows.split(entries_at_once), columns.split(entries_at_once), strict=True)
    ]
    rounded = torch.cat(dots).to(hidden.dtype)
    return Entries(rows, columns, rounded.float())


def add_products(total: Tensor, destinations: Tensor, table: Tensor, sources: Tensor, factors: Tensor) -> None:
    """total[destinations] += factors × table[sources], with no [N, H] tensor, and in an order that repeats.

    `embedding_bag` sums the weighted rows of each destination, so that each is then added to once:

        sorted destinations   2 2 2 5 8 8
        bag_of_entry          0 0 0 1 2 2
        bag_starts            0     3 4     6 6 6
        touched               2     5 8     3 4 5

    Counting the destinations would stall a GPU. So there are spare bags, which are empty, and add 0 to any row.
    """
    entry_count = len(destinations)
    if not entry_count:
        return
    destinations, order = destinations.sort(stable=True)
    bag_of_entry = (destinations.diff(prepend=destinations[:1]) != 0).cumsum(0)
    bags = torch.arange(min(entry_count, len(total)), device=total.device)
    bag_starts = torch.searchsorted(bag_of_entry, bags)
    touched = destinations[bag_starts.clamp(max=entry_count - 1)].where(bag_starts < entry_count, bags)
    factors = factors[order].to(table.dtype)
    sums = F.embedding_bag(sources[order], table, bag_starts, mode="sum", per_sample_weights=factors)
    total.index_add_(0, touched, sums)
