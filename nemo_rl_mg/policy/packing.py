"""Which sequences each data-parallel rank takes, in which micro-batch."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Bin = list[int]  # indices of sequences

# A group is split between ranks only if keeping it whole would put one this far above the mean.
IMBALANCE = 1.02
# When the sequences don't fit, the next try has this many times the micro-batches, rounded up.
GROWTH = 1.02


class _Sizes(NamedTuple):
    """Each sequence's size, in tokens or in compute."""

    alone: Sequence[float]
    savings: Sequence[float]  # how much smaller it is after another of its group

    def of_group(self, group: Bin) -> float:
        """Three sequences of 10 that save 4 take 10 + 6 + 6."""
        followers = len(group) - 1
        return sum(self.alone[index] for index in group) - followers * self.savings[group[0]]

    def of_groups(self, groups: list[Bin]) -> float:
        return sum(self.of_group(group) for group in groups)


def plan_microbatches(
    lengths: list[int],
    groups: list[int],
    savings: list[int],
    *,
    ranks: int,
    budget: int,
    hidden_size: int,
    packed: bool,
    multiple: int = 1,
) -> list[list[Bin]]:
    """For each rank, the same number of micro-batches, which `multiple` divides. Some may be empty.

    Each holds at most `budget` tokens, or one longer sequence. `lengths` must include each sequence's own padding.
    A sequence is shorter by its `savings`, which are the same in a group, where it follows another of that group.
    """
    shards = _balance_ranks(lengths, groups, savings, ranks, hidden_size)
    if packed:
        return _pack(shards, lengths, groups, savings, budget, multiple)
    return _pad(shards, lengths, budget, multiple)


def _balance_ranks(
    lengths: list[int], groups: list[int], savings: list[int], ranks: int, hidden_size: int
) -> list[Bin]:
    """Each rank's sequences, with about the same compute on each."""

    def cost(length: int) -> float:
        return length * (1 + length / (12 * hidden_size))  # per token, the matrices cost 12 H² and attention length × H

    costs = _Sizes([cost(length) for length in lengths], [cost(saving) for saving in savings])
    whole_groups = _by_group(range(len(lengths)), groups)
    capacity = IMBALANCE * costs.of_groups(whole_groups) / ranks
    return _fill_bins(whole_groups, costs, ranks, capacity)


def _pack(
    shards: list[Bin], lengths: list[int], groups: list[int], savings: list[int], budget: int, multiple: int
) -> list[list[Bin]]:
    """Start from the fewest micro-batches that could hold the fullest rank's tokens, and add more until all fit."""
    tokens = _Sizes(lengths, savings)
    groups_by_rank = [_by_group(shard, groups) for shard in shards]

    def fits(microbatch: Bin) -> bool:
        return len(microbatch) == 1 or tokens.of_groups(_by_group(microbatch, groups)) <= budget

    # A sequence over the budget takes one micro-batch, however long it is.
    capped_tokens = _Sizes([min(length, budget) for length in lengths], savings)
    most_tokens = max(capped_tokens.of_groups(rank_groups) for rank_groups in groups_by_rank)
    count = max(1, math.ceil(most_tokens / budget))
    while True:
        count = _round_up(count, multiple)
        plans = [_fill_bins(rank_groups, tokens, count, budget) for rank_groups in groups_by_rank]
        if all(fits(microbatch) for plan in plans for microbatch in plan):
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


def _fill_bins(groups: list[Bin], sizes: _Sizes, count: int, capacity: float) -> list[Bin]:
    """Put the largest group in the emptiest bin, again and again. What does not fit there goes back in the queue.

    A group's longest sequence always goes in, so a bin can end above `capacity`. With two bins of 10 and no savings:

        queue               bins
        [6 4 3] [5] [2]     [] []
        [5] [3] [2]         [6 4] []         3 did not fit
        [3] [2]             [6 4] [5]
        [2]                 [6 4] [5 3]
                            [6 4] [5 3 2]
    """
    # heapq pops the smallest, so the queue has its sizes negated.
    queue = []
    for group in groups:
        longest_first = sorted(group, key=lambda index: -sizes.alone[index])
        queue.append((-sizes.of_group(group), longest_first))
    heapq.heapify(queue)

    bins: list[Bin] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]  # a heap too
    while queue:
        _, group = heapq.heappop(queue)
        load, emptiest = loads[0]
        first, *followers = group
        bins[emptiest].append(first)
        load += sizes.alone[first]

        left_over = []
        for index in followers:
            size = sizes.alone[index] - sizes.savings[index]
            if load + size <= capacity:
                bins[emptiest].append(index)
                load += size
            else:
                left_over.append(index)

        heapq.heapreplace(loads, (load, emptiest))
        if left_over:
            heapq.heappush(queue, (-sizes.of_group(left_over), left_over))
    return [sorted(bin_) for bin_ in bins]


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


def _by_group(indices: Sequence[int], groups: list[int]) -> list[Bin]:
    members = defaultdict(list)
    for index in indices:
        members[groups[index]].append(index)
    return list(members.values())


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
