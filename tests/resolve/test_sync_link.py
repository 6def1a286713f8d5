"""A plan's busiest link, against the sync's own plan for what Megatron's ranks hold and vLLM's need."""

from collections import Counter

import pytest
import torch

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.resharding.slices import all_tensors
from nemo_rl_mg.resolve.memory.plan import make_plan
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.weight_sync.planning import plan_sync
from tests.support import meta_ranks
from tests.support.ranks import run_ranks
from tests.support.shapes import write_shape

SHALLOW = {"num_hidden_layers": 12, "n_routed_experts": 16}
# The trainer's layout and the engine's, on 8 devices.
LAYOUTS = [
    ("tensor=2 pipeline=2 expert=2", "tensor_parallel=4"),
    ("expert=4", "tensor_parallel=2 data_parallel=2 expert_parallel=true dedicated_devices=4"),
    ("", "tensor_parallel=2"),  # each device has all that its engine needs
    ("expert=8", ""),
    ("expert=8", "tensor_parallel=2 data_parallel=4 expert_parallel=true"),
    ("tensor=4 expert=2 expert_tensor=2", "tensor_parallel=2 data_parallel=2"),
    ("pipeline=4 expert=2", "tensor_parallel=2 pipeline_parallel=2 expert_parallel=true"),
    ("pipeline=2 virtual_pipeline=2 context=2", "tensor_parallel=8"),
    ("pipeline=2", "tensor_parallel=2 dedicated_devices=6"),
]


def busiest_link(recipe):
    holdings = [meta_ranks.holdings(recipe, rank)[0] for rank in range(recipe.trainer_ranks)]
    tensors = all_tensors(holdings)
    needs = [meta_ranks.needs(recipe, tensors, rank)[0] for rank in range(recipe.generation.replica_devices)]
    links = Counter()
    for _, sender, receiver, size in plan_sync(recipe, holdings, tensors, needs).transfers():
        links[sender, "out"] += size
        links[receiver, "in"] += size
    return max(links.values(), default=0)


@pytest.mark.slow
def test_the_busiest_link_is_within_a_twentieth_of_the_real_plans(tmp_path):
    base = {
        "model": {"name": str(write_shape(tmp_path, "zai-org/GLM-4.5-Air")), "dtype": "bfloat16"},
        "cluster": {"device": "cpu", "devices_per_node": 8},
        "data": {"max_prompt_tokens": 64},
        "generation": {"backend": "vllm", "replay_routes": False},
    }
    base["model"]["config_overrides"] = SHALLOW
    recipes = []
    for trainer, engine in LAYOUTS:
        overrides = [f"parallel.{size}" for size in trainer.split()] + [f"generation.{size}" for size in engine.split()]
        recipes.append(resolve(load_recipe(base, overrides)))

    def on_meta_ranks():
        torch.distributed.destroy_process_group()  # each meta rank makes a world of its own
        found = [busiest_link(recipe) for recipe in recipes]
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        return found

    (real,) = run_ranks(1, on_meta_ranks)
    assert [make_plan(recipe).sync_link_bytes for recipe in recipes] == pytest.approx(real, rel=0.05)
