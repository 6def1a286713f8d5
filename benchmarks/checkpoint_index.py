"""The index of a checkpoint of 1T parameters on 1,024 ranks: writing it, reading it, and planning one rank's reads.

The model has Kimi K2's experts, and one matrix a layer for the rest. The layout is PP 4, EP 32 and DP 256. No tensor
is made: the chunks are those that the ranks would write, with DDP's buckets divided as Megatron divides them.

Run: python -m benchmarks.checkpoint_index
"""

import gc
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.checkpoint_memory import cost_of
from nemo_rl_mg.models import runtime

LAYERS, EXPERTS, HIDDEN, EXPERT_HIDDEN, DENSE_ROWS = 60, 384, 7168, 2048, 26624
PIPELINE, EXPERT, DATA = 4, 32, 256
BUCKET = 1_000_000 * DATA  # elements, which is Megatron's default
KINDS = ["", "optimizer.state.param.", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq."]


def dense_matrices(layers):
    """Each is its key, the whole tensor's shape, its corner in that, and its own shape."""
    for layer in layers:
        yield "dense", (LAYERS, DENSE_ROWS, HIDDEN), (layer, 0, 0), (1, DENSE_ROWS, HIDDEN)


def expert_matrices(layers, experts):
    for layer in layers:
        for expert in experts:
            for row in (0, EXPERT_HIDDEN):  # the gate, and the up projection
                whole = (LAYERS, EXPERTS, 2 * EXPERT_HIDDEN, HIDDEN)
                yield "fc1", whole, (layer, expert, row, 0), (1, 1, EXPERT_HIDDEN, HIDDEN)
            yield "fc2", (LAYERS, EXPERTS, HIDDEN, EXPERT_HIDDEN), (layer, expert, 0, 0), (1, 1, HIDDEN, EXPERT_HIDDEN)


def buckets(matrices):
    """Each with its number of elements."""
    bucket, size = [], 0
    for matrix in matrices:
        bucket.append((size, *matrix))
        size += math.prod(matrix[-1])
        if size >= BUCKET:
            yield bucket, size
            bucket, size = [], 0
    if bucket:
        yield bucket, size


def deal(matrices, ranks, chunks_by_rank):
    """Each of the ranks owns an equal stretch of each bucket."""
    for bucket, size in buckets(matrices):
        stretch = math.ceil((size + 128) / len(ranks))  # a norm's worth more, so that stretches end inside rows
        for number, rank in enumerate(ranks):
            for offset, key, whole, corner, shape in bucket:
                start = max(number * stretch - offset, 0)
                stop = min((number + 1) * stretch - offset, math.prod(shape))
                for box_corner, box_shape in boxes(shape, start, stop):
                    place = tuple(a + b for a, b in zip(corner, box_corner, strict=True))
                    for kind in KINDS:
                        chunks_by_rank[rank].append(Chunk(kind + key, torch.float32, whole, place, box_shape))


def chunks_of_all_ranks():
    chunks_by_rank = defaultdict(list)
    for stage in range(PIPELINE):
        layers = range(stage * LAYERS // PIPELINE, (stage + 1) * LAYERS // PIPELINE)
        ranks = range(stage * DATA, (stage + 1) * DATA)
        deal(dense_matrices(layers), ranks, chunks_by_rank)
        for number in range(EXPERT):
            experts = range(number * EXPERTS // EXPERT, (number + 1) * EXPERTS // EXPERT)
            deal(expert_matrices(layers, experts), ranks[number::EXPERT], chunks_by_rank)
    return chunks_by_rank


def show(name, function):
    start = time.process_time()
    memory = cost_of(function).memory
    print(f"| {name} | {time.process_time() - start:.1f} | {memory / 2**20:.0f} |", flush=True)


def read_and_plan(folder, chunks):
    wanted = []
    for key, dtype, whole, corner, shape in chunks:
        wanted.append(ShardedTensor(key, torch.empty(shape, device="meta"), dtype, shape, whole, corner, None))
    with running_no_code():
        plan_reads(FileSystemReader(folder).read_metadata(), wanted)


if __name__ == "__main__":
    runtime.prepare("cpu")
    from megatron.core.dist_checkpointing import ShardedTensor
    from torch.distributed.checkpoint import FileSystemReader

    from nemo_rl_mg.compat.torch_checkpoints import running_no_code
    from nemo_rl_mg.policy.chunk_reader import plan_reads
    from nemo_rl_mg.policy.chunk_writer import Chunk, Written, write_index
    from nemo_rl_mg.policy.shares import boxes

    by_rank = chunks_of_all_ranks()
    written = [Written(f"__{rank}_0.distcp", 0, [(one, 2**33, 2**25) for one in own]) for rank, own in by_rank.items()]
    gc.freeze()  # all this stands for other processes
    with tempfile.TemporaryDirectory() as name:
        print("| Step | CPU seconds | Extra memory, MiB |\n|---|---|---|")
        show("The first rank checks and writes the index", lambda: write_index(Path(name), written))
        show("A rank reads the index and plans its reads", lambda: read_and_plan(name, by_rank[1]))
        size = Path(name, ".metadata").stat().st_size
        print(f"\n{sum(map(len, by_rank.values())):,} chunks, in an index of {size / 2**20:.0f} MiB")
