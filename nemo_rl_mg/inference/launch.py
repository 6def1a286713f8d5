"""What a process does to become a rank of an engine."""

import logging
from collections.abc import Callable

import torch.distributed as dist

from nemo_rl_mg.compat import vllm_kernels
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.inference.protocol import Engine
from nemo_rl_mg.inference.vllm_process import prepare_process
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.processes import importing

log = logging.getLogger(__name__)

# From the recipe, the ids that end a response, and whether to read the model's own weights.
EngineClass = Callable[[ResolvedRecipe, set[int], bool], Engine]


def build_kernels(recipe: ResolvedRecipe) -> None:
    """On the driver, before any engine starts, so that the wait has a message."""
    needs_cpu_kernels = recipe.generation.backend == "vllm" and recipe.cluster.device == "cpu"
    if needs_cpu_kernels and not vllm_kernels.library_path().exists():
        log.info("Compiling vLLM's CPU kernels, which takes about 5 minutes, once.")
        vllm_kernels.build()


def start_worker(
    recipe: ResolvedRecipe, stop_ids: set[int], reads_weights: bool, address: groups.Address, world: str, rank: int
) -> EngineWorker:
    """Unless it `reads_weights` from the model's folder, it can't generate before a weight sync."""
    generation = recipe.generation
    make_engine = engine_class(recipe)  # before CUDA starts, since it sets variables that CUDA reads
    groups.join_world(address, world, rank, generation.replica_devices, recipe.cluster.device)
    peers = dist.new_group(backend="gloo") if generation.replica_devices > 1 else None
    engine = make_engine(recipe, stop_ids, reads_weights)
    dp_rank = rank // generation.devices_per_dp_rank
    worker = EngineWorker(engine, dp_rank, reports=rank in generation.reporting_ranks, peers=peers)
    if reads_weights:
        worker.set_version(0)
    return worker


@importing()
def engine_class(recipe: ResolvedRecipe) -> EngineClass:
    if recipe.generation.backend == "transformers":
        from nemo_rl_mg.inference.transformers_engine import TransformersEngine

        return TransformersEngine
    prepare_process(recipe)
    from nemo_rl_mg.inference.vllm_engine import VllmEngine

    return VllmEngine
