"""Which sequences each data-parallel rank takes, in which micro-batch."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Bin = list[int]  # indices of sequences

# A group is split between ranks only if keeping it whole would put one this far above the mean.
IMBALANCE = 1.02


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

    def cost(length: int) -> float:
        return length * (1 + length / (12 * hidden_size))  # per token, the matrices cost 12 H² and attention length × H

    tokens, costs = _Sizes(lengths, savings), _Sizes([*map(cost, lengths)], [*map(cost, savings)])
    everything = _by_group(range(len(lengths)), groups)
    shares = _spread(everything, costs, ranks, IMBALANCE * sum(map(costs.of, everything)) / ranks)
    if not packed:
        plans = [_buckets(share, lengths, budget) for share in shares]
        count = _round_up(max(1, *map(len, plans)), multiple)
        return [plan + [[] for _ in range(count - len(plan))] for plan in plans]

    def fits(bin_: Bin) -> bool:
        return len(bin_) == 1 or sum(map(tokens.of, _by_group(bin_, groups))) <= budget

    grouped, capped = [_by_group(share, groups) for share in shares], _Sizes([min(n, budget) for n in lengths], savings)
    count = max(1, *(math.ceil(sum(map(capped.of, share)) / budget) for share in grouped))
    while True:
        count = _round_up(count, multiple)
        plans = [_spread(share, tokens, count, budget) for share in grouped]
        if all(fits(bin_) for plan in plans for bin_ in plan):
            return plans
        count = math.ceil(count * 1.02)


class _Sizes(NamedTuple):
    alone: Sequence[float]
    savings: Sequence[float]

    def of(self, group: Bin) -> float:
        return sum(self.alone[index] for index in group) - (len(group) - 1) * self.savings[group[0]]


def _spread(groups: list[Bin], sizes: _Sizes, count: int, capacity: float) -> list[Bin]:
    """Put the largest group in the emptiest bin, again and again. What does not fit there goes back in the queue."""
    queue = [(-sizes.of(group), sorted(group, key=lambda index: -sizes.alone[index])) for group in groups]
    heapq.heapify(queue)
    bins: list[Bin] = [[] for _ in range(count)]
    loads = [(0.0, place) for place in range(count)]
    while queue:
        (load, place), (first, *others), rest = loads[0], heapq.heappop(queue)[1], []
        bins[place].append(first)
        load += sizes.alone[first]
        for index in others:
            if load + (size := sizes.alone[index] - sizes.savings[index]) <= capacity:
                bins[place].append(index)
                load += size
            else:
                rest.append(index)
        heapq.heapreplace(loads, (load, place))
        if rest:
            heapq.heappush(queue, (-sizes.of(rest), rest))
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
