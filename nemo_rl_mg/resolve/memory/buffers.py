"""How Megatron lays parameters out in flat buffers, and shares their optimizer state between data-parallel ranks."""

import math
from collections.abc import Iterable

PARAMETER_ALIGNMENT = 64
BUCKET_ALIGNMENT = 128


def bucket_size(ranks: int) -> int:
    return max(40_000_000, 1_000_000 * ranks)


def lay_out(parameters: Iterable[tuple[int, bool]], ranks: int, bucket: float) -> tuple[int, list[int]]:
    """From each parameter's size, and whether it needs a bucket to itself, in the order of the backward pass.

    Gives the buffer's size with its padding, and how many values of parameters each rank's shards have.

    Parameters of 100 and 50 values lie at 0:100 and 128:178 of a bucket of 256. With 2 ranks, the shards are 0:128 and
    128:256, so this gives (256, [100, 50]).
    """
    buffer_size = 0
    values_on_rank = [0] * ranks
    for spans in _fill_buckets(parameters, bucket):
        padded_size = round_up(spans[-1].stop, math.lcm(ranks, BUCKET_ALIGNMENT))
        buffer_size += padded_size
        shard_size = padded_size // ranks
        for span in spans:
            first_rank = span.start // shard_size
            last_rank = (span.stop - 1) // shard_size
            for rank in range(first_rank, last_rank + 1):
                overlap_start = max(span.start, rank * shard_size)
                overlap_end = min(span.stop, (rank + 1) * shard_size)
                values_on_rank[rank] += overlap_end - overlap_start
    return buffer_size, values_on_rank


def _fill_buckets(parameters: Iterable[tuple[int, bool]], full_size: float) -> list[list[range]]:
    """For each bucket, where its parameters lie in it."""
    buckets = []
    spans: list[range] = []
    for size, needs_own_bucket in parameters:
        if needs_own_bucket and spans:
            buckets.append(spans)
            spans = []
        start = round_up(spans[-1].stop, PARAMETER_ALIGNMENT) if spans else 0
        spans.append(range(start, start + size))
        if needs_own_bucket or start + size >= full_size:
            buckets.append(spans)
            spans = []
    if spans:
        buckets.append(spans)
    return buckets


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
