"""A whole weight sync of a 1 GB MoE to a dedicated vLLM engine, beside a bare broadcast of as many bytes.

Run: python -m benchmarks.weight_sync [key=value ...]
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import torch

from nemo_rl_mg import Policy, load_recipe
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.groups import connect_to_store, standalone_group
from nemo_rl_mg.distributed.workers import run_in
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.weight_sync.manager import engines_beside
from tests.support.models import save_model

SIZES = {"hidden_size": 1024, "moe_intermediate_size": 256, "num_experts": 64, "num_hidden_layers": 5, "head_dim": 64}
KEPT = "_benchmark_broadcast"


def broadcast(recipe, store, rank, size):
    """In the same buckets, between the same two processes, with memory that is already there."""
    if KEPT not in sys.modules:
        bucket = torch.zeros(recipe.generation.bucket_bytes, dtype=torch.uint8, device=recipe.cluster.device)
        sys.modules[KEPT] = standalone_group(connect_to_store(store, "bare"), rank, 2, recipe.cluster.device), bucket
    group, bucket = sys.modules[KEPT]
    for start in range(0, size, len(bucket)):
        group.broadcast([bucket[: size - start]]).wait()
    return bucket[0].item()


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(recipe, size):
    with Policy(recipe) as policy, engines_beside(policy, stop_ids=set()) as weight_sync:
        pair = [policy.workers.processes[0], weight_sync.engines.workers.processes[0]]
        store = policy.cluster.store
        versions = itertools.count()

        def whole():
            weight_sync.send_weights(next(versions))
            weight_sync.engines.pause()

        def bare():
            wait(run_in(pair, lambda rank: broadcast(recipe, store, rank, size)))

        rounds = [(seconds(whole), seconds(bare)) for _ in range(9)]
    sync, floor = torch.tensor(rounds[2:]).median(0).values.tolist()
    print(
        f"{size / 1e9:.2f} GB: the sync takes {sync:.2f} s, and a bare broadcast {floor:.2f} s: {sync / floor:.2f} times as long"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), "qwen3_moe", **SIZES)
        base = {
            "model": {"name": str(model), "dtype": "float32"},
            "cluster": {"devices_per_node": 2},
            "generation": {"backend": "vllm", "dedicated_devices": 1, "max_new_tokens": 8},
            "output": {"dir": folder},
        }
        measure(resolve(load_recipe(base, sys.argv[1:])), (model / "model.safetensors").stat().st_size)
