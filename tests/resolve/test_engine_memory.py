"""A plan's engine weights, against vLLM's own models of the published shapes. They are built on the meta device."""

import os
from unittest.mock import patch

import pytest
import torch

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.inference.launch import engine_class
from nemo_rl_mg.resolve.memory.plan import make_plan
from nemo_rl_mg.resolve.recipe import resolve
from tests.support.ranks import run_ranks
from tests.support.shapes import write_shape

DEEPSEEK = "deepseek-ai/DeepSeek-V3"
QWEN = "Qwen/Qwen3-235B-A22B"
NEMOTRON = "nvidia/NVIDIA-Nemotron-Nano-12B-v2"
LLAMA = "meta-llama/Llama-3.2-1B-Instruct"
CASES = [
    (DEEPSEEK, "tensor_parallel=8 data_parallel=8 expert_parallel=true"),  # whole shared experts and down projections
    (DEEPSEEK, "tensor_parallel=8 pipeline_parallel=7"),  # uneven stages
    (QWEN, "tensor_parallel=8"),  # more ranks than key-value heads
    (QWEN, "tensor_parallel=2 pipeline_parallel=4 data_parallel=2"),  # embeddings on every stage
    (NEMOTRON, "tensor_parallel=2 pipeline_parallel=3"),
    (LLAMA, "tensor_parallel=2 pipeline_parallel=3"),  # tied embeddings
]


def vllm_values(recipe, rank):
    """How many values one rank's parameters have. Its peers don't exist, and building a model asks them nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.model_loader.utils import initialize_model

    from nemo_rl_mg.inference.vllm_engine import engine_arguments

    generation = recipe.generation
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(generation.replica_devices))
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", rank=rank, world_size=generation.replica_devices, store=FakeStore())
    new_group = torch.distributed.new_group
    arguments = engine_arguments(recipe, recipe.model.name)
    arguments["hf_overrides"] |= {"quantization_config": None}
    config = EngineArgs(**arguments).create_engine_config()
    no_kernel = method.UnquantizedMoeBackend.CPU, None  # a CPU has none for some of these experts
    with (
        set_current_vllm_config(config),
        patch.object(torch.distributed, "new_group", lambda ranks, **_: new_group(ranks, backend="fake")),
        patch.object(parallel_state, "init_model_parallel_group", group_without_communicator),
        patch.object(method, "select_unquantized_moe_backend", lambda **_: no_kernel),
        patch.object(ExpertMapManager, "get_compressed_map_string"),  # a line of the log, which reads a tensor
    ):
        parallel_state._WORLD = group_without_communicator([list(range(generation.replica_devices))], 0, "fake")
        parallel_state.initialize_model_parallel(generation.tensor_parallel, generation.pipeline_parallel)
        with torch.device("meta"):
            model = initialize_model(config)
        values = sum(parameter.numel() for parameter in model.parameters())
        parallel_state.destroy_model_parallel()
    return values


def group_without_communicator(ranks, local_rank, backend, **_):
    from vllm.distributed.parallel_state import GroupCoordinator

    return GroupCoordinator(ranks, local_rank, backend, use_device_communicator=False)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), CASES)
def test_each_stage_of_an_engine_holds_the_weights_that_were_planned(tmp_path, name, layout):
    base = {
        "model": {"name": str(write_shape(tmp_path, name)), "dtype": "bfloat16"},
        "cluster": {"device": "cpu"},
        "data": {"max_prompt_tokens": 64},
        "generation": {"backend": "vllm", "replay_routes": False},
    }
    recipe = load_recipe(base, [f"generation.{size}" for size in layout.split()])
    generation = recipe.generation
    recipe = resolve(load_recipe(recipe, [f"cluster.devices_per_node={generation.replica_devices}"]))
    first_ranks = range(0, generation.devices_per_dp_rank, generation.tensor_parallel)

    def build():
        os.environ["VLLM_HOST_IP"] = "127.0.0.1"
        engine_class(recipe)
        return [2 * vllm_values(recipe, rank) for rank in first_ranks]

    (held,) = run_ranks(1, build)
    devices = make_plan(recipe).devices
    # The plan leaves out vLLM's padding of the vocabulary, and the routers' biases.
    assert [devices[rank]["generate"]["engine_weights"] for rank in first_ranks] == pytest.approx(held, rel=1e-4)
