"""Which sequences each data-parallel rank takes, in which micro-batch."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

Bin = list[int]  # indices of sequences

# A group is split between ranks only if keeping it whole would put one this far above the mean.
IMBALANCE = 1.02


def plan_microbatches(
    lengths: list[int], groups: list[int], *, ranks: int, budget: int, hidden_size: int, packed: bool, multiple: int = 1
) -> list[list[Bin]]:
    """For each rank, the same number of micro-batches, which `multiple` divides. Some may be empty.

    Each holds at most `budget` tokens, or one longer sequence. `lengths` must include each sequence's own padding.
    """
    # Per token, the matrices cost about 12 H² and attention length × H.
    costs = [length * (1 + length / (12 * hidden_size)) for length in lengths]
    shares = _spread(_by_group(range(len(lengths)), groups), costs, ranks, IMBALANCE * sum(costs) / ranks)
    if not packed:
        plans = [_buckets(share, lengths, budget) for share in shares]
        count = _round_up(max(1, *map(len, plans)), multiple)
        return [plan + [[] for _ in range(count - len(plan))] for plan in plans]

    def fits(bin_: Bin) -> bool:
        return len(bin_) == 1 or sum(lengths[index] for index in bin_) <= budget

    count = max(1, *(math.ceil(sum(min(lengths[index], budget) for index in share) / budget) for share in shares))
    grouped = [_by_group(share, groups) for share in shares]
    while True:
        count = _round_up(count, multiple)
        plans = [_spread(share, lengths, count, budget) for share in grouped]
        if all(fits(bin_) for plan in plans for bin_ in plan):
            return plans
        count = math.ceil(count * 1.02)


def _spread(groups: list[Bin], sizes: Sequence[float], count: int, capacity: float) -> list[Bin]:
    """Put the largest group in the emptiest bin, again and again. What does not fit there goes back in the queue."""
    queue: list[tuple[float, Bin]] = []

    def enqueue(group: Bin) -> None:
        heapq.heappush(queue, (-sum(sizes[index] for index in group), group))

    for group in groups:
        enqueue(sorted(group, key=lambda index: -sizes[index]))
    bins: list[Bin] = [[] for _ in range(count)]
    loads = [(0.0, place) for place in range(count)]
    while queue:
        load, place = loads[0]
        rest = []
        for position, index in enumerate(heapq.heappop(queue)[1]):
            if position == 0 or load + sizes[index] <= capacity:
                bins[place].append(index)
                load += sizes[index]
            else:
                rest.append(index)
        heapq.heapreplace(loads, (load, place))
        if rest:
            enqueue(rest)
    return [sorted(bin_) for bin_ in bins]


def _buckets(share: Bin, lengths: list[int], budget: int) -> list[Bin]:
    """Sequences of like length, which fit the budget when padded to their longest."""
    ordered = iter(sorted(share, key=lambda index: -lengths[index]))
    return [[first, *itertools.islice(ordered, max(0, budget // lengths[first] - 1))] for first in ordered]


def _by_group(indices: Sequence[int], groups: list[int]) -> list[Bin]:
    members = defaultdict(list)
    for index in indices:
        members[groups[index]].append(index)
    return list(members.values())


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
