"""The extra memory of an import and of an export on the fullest rank, in buckets, beside its share of the weights.

Four ranks of a bfloat16 MoE of 0.9 GB, whose embedding alone is four buckets. Memory is how far the resident set peaks
above its start, with the pages of mapped files. For an import, the weights that it fills are taken off that.

Run: python -m benchmarks.import_export
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.checkpoint_memory import cost_of
from tests.support.models import save_model
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, recipe_for

SIZES = {
    "hidden_size": 1024,
    "moe_intermediate_size": 768,
    "num_experts": 16,
    "num_hidden_layers": 8,
    "vocab_size": 65536,
}
BUCKET_MIB = 32
SHARD_BYTES = 128 << 20  # as a large model has many files
LAYOUTS = {
    "TP 2, PP 2, EP 2": "tensor=2 pipeline=2 expert=2",
    "TP 4, expert TP 4": "tensor=4 expert_tensor=4",
    "DP 4, fully sharded": "data=4 fully_sharded=true",
}


def import_and_export(recipe, folder):
    """The rank's share of the weights, and the extra memory of each."""
    from nemo_rl_mg.models import exporting

    worker = Rank(recipe).worker
    share = sum(weight.nbytes for weight in worker.optimizer.weights())
    # A second import, into weights that are already resident.
    importing = cost_of(lambda: worker.model.import_weights(worker.optimizer.shard_of))
    with patch.object(exporting, "SHARD_BYTES", SHARD_BYTES):
        return share, importing.memory, cost_of(lambda: worker.export(folder)).memory


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        model = save_model(Path(root, "model"), "qwen3_moe", dtype=torch.bfloat16, num_key_value_heads=4, **SIZES)
        print("| Layout | A rank's share | Import | Export |\n|---|---|---|---|")
        for name, layout in LAYOUTS.items():
            recipe = recipe_for(model, layout, "model.dtype=bfloat16", f"generation.bucket_mib={BUCKET_MIB}")
            with tempfile.TemporaryDirectory(dir=root) as folder:
                by_rank = run_ranks(4, import_and_export, recipe, Path(folder))
            fullest = [max(sizes) / (BUCKET_MIB << 20) for sizes in zip(*by_rank, strict=True)]
            print(f"| {name} | {' | '.join(f'{size:.2f}' for size in fullest)} |", flush=True)
