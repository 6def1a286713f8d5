"""The extra memory of a save and of a load, and the bytes that a load reads, over the size of the checkpoint.

Four ranks of a bfloat16 MoE. Memory is how far each process's resident set peaks above its start, summed over the
ranks. Each layout loads what the one above it saved, and the first its own.

Run: python -m benchmarks.checkpoint_memory
"""

import ctypes
import gc
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import oracle
from tests.support.models import save_model
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, recipe_for

SIZES = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "num_hidden_layers": 8, "head_dim": 128}
LAYOUTS = {
    "DP 4": "data=4",
    "DP 4, fully sharded": "data=4 fully_sharded=true",
    "DP 2, TP 2, EP 2": "data=2 tensor=2 expert=2",
}


class Cost(NamedTuple):
    memory: int
    bytes_read: int


def counter(file, name):
    """One of the kernel's numbers for this process."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name + ":"))


def cost_of(function):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident_kib = counter("status", "VmRSS")
    bytes_read = counter("io", "rchar")
    function()
    return Cost(1024 * (counter("status", "VmHWM") - resident_kib), counter("io", "rchar") - bytes_read)


def save_and_load(recipe, new, old):
    rank = Rank(recipe)
    rank.update(oracle.random_batch())
    rank.worker.optimizer.finish_parameter_sync()

    def save():
        rank.worker.start_save(new)
        rank.worker.finish_save()

    return cost_of(save), cost_of(partial(rank.worker.load, old))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        model = save_model(Path(root, "model"), "qwen3_moe", dtype=torch.bfloat16, **SIZES)
        print("| Layout | Checkpoint, MiB | Save: memory | Load: memory | Load: bytes read |\n|---|---|---|---|---|")
        previous = None
        for name, layout in LAYOUTS.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            recipe = recipe_for(model, layout, "model.dtype=bfloat16")
            saves, loads = zip(*run_ranks(4, save_and_load, recipe, folder, previous or folder), strict=True)
            size = sum(file.stat().st_size for file in folder.iterdir())
            totals = [
                sum(save.memory for save in saves),
                sum(load.memory for load in loads),
                sum(load.bytes_read for load in loads),
            ]
            ratios = " | ".join(f"{total / size:.2f}" for total in totals)
            print(f"| {name} | {size / 2**20:.0f} | {ratios} |", flush=True)
            previous = folder
