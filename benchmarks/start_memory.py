"""How far a rank's memory peaks as it builds and imports a model, over the size of the model's weights.

Four ranks of a bfloat16 MoE, with LoRA, so that no optimizer state hides the weights.

Run: python -m benchmarks.start_memory
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.checkpoint_memory import SIZES, cost_of
from tests.support.models import save_model
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, recipe_for

LAYOUTS = {
    "DP 4": "data=4",
    "DP 4, fully sharded": "data=4 fully_sharded=true",
    "DP 2, TP 2, fully sharded": "data=2 tensor=2 fully_sharded=true",
}
SETTINGS = ["model.dtype=bfloat16", "model.lora.rank=8", "model.lora.targets=[attention]", "generation.bucket_mib=16"]


def peak_of_start(recipe):
    return cost_of(lambda: Rank(recipe)).memory


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        sizes = SIZES | {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_hidden_layers": 16}
        model = save_model(Path(root), "qwen3_moe", dtype=torch.bfloat16, **sizes)
        size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        print(f"| Layout | The fullest rank, over the model's {size / 2**20:.0f} MiB |\n|---|---|")
        for name, layout in LAYOUTS.items():
            peak = max(run_ranks(4, peak_of_start, recipe_for(model, layout, *SETTINGS)))
            print(f"| {name} | {peak / size:.2f} |", flush=True)
