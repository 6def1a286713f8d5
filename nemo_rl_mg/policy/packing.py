"""Which sequences each data-parallel rank takes, in which micro-batch."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from nemo_rl_mg.policy.prefixes import Prefixes

Bin = list[int]  # indices of sequences

# A tree is split between ranks only if keeping it whole would put one this far above the mean.
IMBALANCE = 1.02
# When the sequences don't fit, the next try has this many times the micro-batches, rounded up.
GROWTH = 1.02
# Of a shared token's memory. Some layers still copy its keys and values, and each branch has states of its own.
SAVED_MEMORY = 15 / 16
# Sequences of different groups are kept together if they have this much of their length in common.
WORTH_KEEPING = 1 / 4


class _Forest:
    """Which sequences have a prefix in common, and how long it is."""

    def __init__(self, lengths: list[int], groups: list[int], prefixes: Prefixes | None) -> None:
        self.lengths = lengths
        self.groups = groups
        self.order = prefixes.order if prefixes else sorted(range(len(groups)), key=lambda index: groups[index])
        self.place_of = {sequence: place for place, sequence in enumerate(self.order)}
        # Row k has the least of each 2 ** k neighbouring values of `shared`.
        self._minima: list[list[int]] = []
        row = np.array(prefixes.shared if prefixes else [])
        while len(row):
            step = 2 ** len(self._minima)
            self._minima.append(row.tolist())
            row = np.minimum(row[:-step], row[step:])

    def common(self, first: int, second: int) -> int:
        """In a dictionary's order, two have in common the least that any neighbours between them have."""
        if not self._minima:
            return 0
        low, high = sorted((self.place_of[first], self.place_of[second]))
        level = (high - low).bit_length() - 1
        return min(self._minima[level][low + 1], self._minima[level][high + 1 - 2**level])

    def in_order(self, sequences: Iterable[int]) -> Bin:
        return sorted(sequences, key=self.place_of.__getitem__)

    def trees(self, sequences: Iterable[int]) -> list[Bin]:
        """Those that are best kept together."""
        trees: list[Bin] = []
        for sequence in self.in_order(sequences):
            if trees and self._belong_together(trees[-1][-1], sequence):
                trees[-1].append(sequence)
            else:
                trees.append([sequence])
        return trees

    def _belong_together(self, first: int, second: int) -> bool:
        if self.groups[first] == self.groups[second]:
            return True
        return self.common(first, second) >= WORTH_KEEPING * min(self.lengths[first], self.lengths[second])


@dataclass(frozen=True)
class _Sizes:
    """In tokens or in compute."""

    forest: _Forest
    alone: Callable[[int], float]  # of a sequence of this length
    saved: Callable[[int], float]  # by sharing this many of its tokens

    def of_tree(self, sequences: Bin) -> float:
        """They are in the forest's order. Three sequences of 10 that share 4 take 10 + 6 + 6."""
        alone = sum(self.alone(self.forest.lengths[sequence]) for sequence in sequences)
        return alone - sum(self.saved(self.forest.common(*pair)) for pair in itertools.pairwise(sequences))


@dataclass
class _Filling:
    sizes: _Sizes
    sequences: Bin = field(default_factory=list)  # in the forest's order
    load: float = 0

    def add(self, sequence: int, capacity: float) -> bool:
        """Unless it would not fit. It has most in common with one of its two neighbours."""
        forest = self.sizes.forest
        index = bisect.bisect(self.sequences, forest.place_of[sequence], key=forest.place_of.__getitem__)
        neighbours = self.sequences[max(0, index - 1) : index + 1]
        shared = max((forest.common(sequence, neighbour) for neighbour in neighbours), default=0)
        load = self.load + self.sizes.alone(forest.lengths[sequence]) - self.sizes.saved(shared)
        if load > capacity:
            return False
        self.sequences.insert(index, sequence)
        self.load = load
        return True


def plan_microbatches(
    lengths: list[int],
    groups: list[int],
    prefixes: Prefixes | None,
    *,
    ranks: int,
    budget: int,
    hidden_size: int,
    packed: bool,
    multiple: int = 1,
) -> list[list[Bin]]:
    """For each rank, the same number of micro-batches, which `multiple` divides. Some may be empty.

    Each holds at most `budget` tokens, or one longer sequence. `lengths` must include each sequence's own padding.
    """
    forest = _Forest(lengths, groups, prefixes)
    shards = _balance_ranks(forest, ranks, hidden_size)
    if packed:
        return _pack(shards, forest, budget, multiple)
    return _pad(shards, lengths, budget, multiple)


def _balance_ranks(forest: _Forest, ranks: int, hidden_size: int) -> list[Bin]:
    """Each rank's sequences, with about the same compute on each."""

    def cost(length: int) -> float:
        return length * (1 + length / (12 * hidden_size))  # per token, the matrices cost 12 H² and attention length × H

    costs = _Sizes(forest, alone=cost, saved=cost)
    common_to_all = forest.common(forest.order[0], forest.order[-1]) if len(forest.order) > 1 else 0
    total = costs.of_tree(forest.order) + (ranks - 1) * cost(common_to_all)  # which every rank computes
    return _fill_bins(forest.trees(forest.order), costs, ranks, IMBALANCE * total / ranks)


def _pack(shards: list[Bin], forest: _Forest, budget: int, multiple: int) -> list[list[Bin]]:
    """Start from the fewest micro-batches that could hold the fullest rank's tokens, and add more until all fit."""
    tokens = _Sizes(forest, alone=float, saved=lambda shared: SAVED_MEMORY * shared)
    trees_by_rank = [forest.trees(shard) for shard in shards]

    def fits(microbatch: Bin) -> bool:
        return len(microbatch) == 1 or tokens.of_tree(forest.in_order(microbatch)) <= budget

    # A sequence over the budget takes one micro-batch, however long it is.
    capped = _Sizes(forest, lambda length: min(length, budget), lambda shared: tokens.saved(min(shared, budget)))
    most_tokens = max(capped.of_tree(forest.in_order(shard)) for shard in shards)
    count = max(1, math.ceil(most_tokens / budget))
    while True:
        count = _round_up(count, multiple)
        plans = []
        for trees in trees_by_rank:
            plans.append(_fill_bins(trees, tokens, count, budget))
            if not all(fits(microbatch) for microbatch in plans[-1]):
                break
        else:
            return plans
        count = math.ceil(count * GROWTH)


def _pad(shards: list[Bin], lengths: list[int], budget: int, multiple: int) -> list[list[Bin]]:
    """Micro-batches of padded rows. A rank that has fewer than the others gets empty ones."""
    plans = [_bucket_by_length(shard, lengths, budget) for shard in shards]
    most = max(len(plan) for plan in plans)
    count = _round_up(max(1, most), multiple)
    for plan in plans:
        while len(plan) < count:
            plan.append([])
    return plans


def _fill_bins(trees: list[Bin], sizes: _Sizes, count: int, capacity: float) -> list[Bin]:
    """A tree that is too large is cut where a bin is full, or near its root, whichever computes less again."""
    bins = _fill_greedily(trees, sizes, count, capacity)
    subtrees = [subtree for tree in trees for subtree in _cut_near_root(tree, sizes, capacity)]
    if len(subtrees) == len(trees):
        return bins

    def excess_and_total(bins: list[Bin]) -> tuple[float, float]:
        loads = [sizes.of_tree(sizes.forest.in_order(bin_)) for bin_ in bins]
        return max(0, max(loads) - capacity), sum(loads)

    return min(bins, _fill_greedily(subtrees, sizes, count, capacity), key=excess_and_total)


def _cut_near_root(tree: Bin, sizes: _Sizes, capacity: float) -> list[Bin]:
    """Into subtrees that fit. A plain group stays whole, since all its cuts cost the same."""
    if len(tree) == 1 or sizes.of_tree(tree) <= capacity:
        return [tree]
    shared = np.array([sizes.forest.common(*pair) for pair in itertools.pairwise(tree)])
    is_cheap = shared < np.median(shared) / 2
    if not is_cheap.any():
        return [tree]
    # Of the cuts that are about as cheap as any, the one nearest the middle.
    cuts = np.flatnonzero(is_cheap & (shared <= 1.1 * shared.min())) + 1
    cut = int(cuts[np.abs(cuts - len(tree) / 2).argmin()])
    return _cut_near_root(tree[:cut], sizes, capacity) + _cut_near_root(tree[cut:], sizes, capacity)


def _fill_greedily(trees: list[Bin], sizes: _Sizes, count: int, capacity: float) -> list[Bin]:
    """Put the largest tree in the emptiest bin, again and again. What does not fit there goes back in the queue.

    A tree's longest sequence always goes in, so a bin can end above `capacity`. With two bins of 10 and no sharing:

        queue               bins
        [6 4 3] [5] [2]     [] []
        [5] [3] [2]         [6 4] []         3 did not fit
        [3] [2]             [6 4] [5]
        [2]                 [6 4] [5 3]
                            [6 4] [5 3 2]
    """
    queue = [(-sizes.of_tree(tree), tree) for tree in trees]  # negated, since heapq pops the smallest
    heapq.heapify(queue)
    bins = [_Filling(sizes) for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]  # a heap too
    while queue:
        _, tree = heapq.heappop(queue)
        _, emptiest = loads[0]
        left_over = sizes.forest.in_order(_add_what_fits(tree, bins[emptiest], capacity))
        heapq.heapreplace(loads, (bins[emptiest].load, emptiest))
        if left_over:
            heapq.heappush(queue, (-sizes.of_tree(left_over), left_over))
    return [sorted(bin_.sequences) for bin_ in bins]


def _add_what_fits(tree: Bin, bin_: _Filling, capacity: float) -> Bin:
    """Its longest sequence, and then those that are nearest to that in the tree. Gives the rest."""
    forest = bin_.sizes.forest
    longest = max(tree, key=lambda sequence: forest.lengths[sequence])
    bin_.add(longest, math.inf)
    others = [sequence for sequence in tree if sequence != longest]
    if others and forest.common(tree[0], tree[-1]) > 0:
        others.sort(key=lambda sequence: -forest.common(longest, sequence))  # stable, so subtrees stay together
    else:
        others.sort(key=lambda sequence: -forest.lengths[sequence])

    left_over: Bin = []
    for sequence in others:
        # Once it is full, a short one from another group might still fit, but would bring its whole prompt along.
        is_stray = bool(left_over) and forest.groups[sequence] != forest.groups[left_over[0]]
        if is_stray or not bin_.add(sequence, capacity):
            left_over.append(sequence)
    return left_over


def _bucket_by_length(shard: Bin, lengths: list[int], budget: int) -> list[Bin]:
    """Sequences of like length, which fit the budget when padded to their longest.

    With a budget of 12, the lengths 6 5 4 3 3 2 give [6 5] [4 3 3] [2].
    """
    longest_first = sorted(shard, key=lambda index: -lengths[index])
    buckets = []
    start = 0
    while start < len(longest_first):
        longest = lengths[longest_first[start]]
        rows = max(1, budget // longest)
        buckets.append(longest_first[start : start + rows])
        start += rows
    return buckets


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
