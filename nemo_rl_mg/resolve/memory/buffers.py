"""How Megatron lays parameters out in flat buffers, and shares their optimizer state between data-parallel ranks."""

import math
from collections.abc import Iterable

PARAMETER_ALIGNMENT, BUCKET_ALIGNMENT = 64, 128


def bucket_size(ranks: int) -> int:
    return max(40_000_000, 1_000_000 * ranks)


def lay_out(parameters: Iterable[tuple[int, bool]], ranks: int, bucket: float) -> tuple[int, list[int]]:
    """From each parameter's size, and whether it needs a bucket to itself, in the order of the backward pass.

    Gives the buffer's size with its padding, and how many values of parameters each rank's shards have.
    """
    buckets: list[list[range]] = [[]]
    for size, is_alone in parameters:
        if is_alone and buckets[-1]:
            buckets.append([])
        start = round_up(buckets[-1][-1].stop, PARAMETER_ALIGNMENT) if buckets[-1] else 0
        buckets[-1].append(range(start, start + size))
        if is_alone or start + size >= bucket:
            buckets.append([])
    total, held = 0, [0] * ranks
    for spans in filter(None, buckets):
        share = round_up(spans[-1].stop, math.lcm(ranks, BUCKET_ALIGNMENT)) // ranks
        total += share * ranks
        for span in spans:
            for rank in range(span.start // share, (span.stop - 1) // share + 1):
                held[rank] += min(span.stop, (rank + 1) * share) - max(span.start, rank * share)
    return total, held


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
