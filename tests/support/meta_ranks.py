"""One rank of a trainer or an engine, on the meta device. Its collectives do nothing, so it needs no peers."""

import gc
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch

from nemo_rl_mg.compat.meta_device import MetaWeights, absent_world
from nemo_rl_mg.inference.launch import engine_class
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.configs import config_of

_function = None  # which forks inherit


def in_forks(function, ranks, processes):
    """`function(rank)` for each rank. This process imports what they need, and is then of no other use."""
    global _function
    _function = function
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", HF_HUB_OFFLINE="1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Megatron's first ranks print their sizes
    torch.set_num_threads(1)
    first = _call(0)
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        return [first, *pool.map(_call, range(1, ranks), chunksize=1)]


def _call(rank):
    return _function(rank)


def _on_the_cpu(function):
    def call(*arguments, **options):
        with torch.device("cpu"):
            return function(*arguments, **options)

    return call


def holdings(recipe, rank):
    """What the rank holds, and the CPU seconds that it took to find out."""
    runtime.prepare("cpu")
    from nemo_rl_mg.models.bridging import conversion_tasks, open_bridge
    from nemo_rl_mg.models.building import build_chunks
    from nemo_rl_mg.models.held_weights import HeldWeights
    from nemo_rl_mg.models.placements import place_parameters, whole_shard

    config = config_of(recipe.model)
    bridge = open_bridge(config)
    with absent_world(rank, recipe.trainer_ranks), runtime.parallel_state(recipe.parallel):
        with MetaWeights():
            chunks = build_chunks(bridge, recipe, config)
        start = time.process_time()
        placements = place_parameters(bridge, conversion_tasks(bridge, chunks, config.family), config.shape.vocab_size)
        assert not placements.gathered
        return HeldWeights(placements, whole_shard, {}, {}).holdings(), time.process_time() - start


def needs(recipe, tensors, rank):
    """What the rank of a vLLM engine needs, and the CPU seconds that it took to find out."""
    size = recipe.generation.replica_devices
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    engine_class(recipe)
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from nemo_rl_mg.inference.vllm_engine import engine_arguments
    from nemo_rl_mg.inference.vllm_weights import VllmWeights

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(recipe.model).for_vllm()))
        config = EngineArgs(**engine_arguments(recipe, folder)).create_engine_config()
    no_transport = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
    coordinator = parallel_state.GroupCoordinator
    no_kernel = method.UnquantizedMoeBackend.CPU, None
    with (
        absent_world(rank, size),
        set_current_vllm_config(config),
        patch.dict(vars(parallel_state)),  # the next rank must not find this one's groups
        patch.object(parallel_state, "GroupCoordinator", lambda **options: coordinator(**options | no_transport)),
        patch.object(method, "select_unquantized_moe_backend", lambda **_: no_kernel),
        patch.object(ExpertMapManager, "__init__", _on_the_cpu(ExpertMapManager.__init__)),  # the loaders read its map
    ):
        parallel_state._WORLD = parallel_state.init_world_group(list(range(size)), 0, "fake")
        generation = recipe.generation
        parallel_state.initialize_model_parallel(
            generation.tensor_parallel, generation.pipeline_parallel, backend="fake"
        )
        with torch.device("meta"), set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(config)
        start = time.process_time()
        return VllmWeights(model, config, config_of(recipe.model).family).needs(tensors), time.process_time() - start
