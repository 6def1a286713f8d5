"""Makes a process ready to be a rank. It is apart from launch.py since benchmarks use it where there is no Ray."""

import os

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.models import runtime

DEVICE_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def prepare_process(recipe: ResolvedRecipe) -> None:
    """In this order: CUDA reads its variables when it starts, and importing GPU kernels opens the current device."""
    _set_device_connections(recipe.parallel)
    groups.select_device(recipe.cluster.device)
    runtime.prepare(recipe.cluster.device, recipe.model.layer_spec)


def _set_device_connections(parallel: Parallel) -> None:
    """With one connection, kernels start in the order of their launch.

    Tensor parallelism relies on that, to start a collective before the product that hides it. Everything else is
    faster with several, and FSDP's gathers would not overlap at all.
    """
    if parallel.tensor > 1:
        os.environ.setdefault(DEVICE_CONNECTIONS, "1")
    if parallel.fully_sharded and os.environ.get(DEVICE_CONNECTIONS) == "1":
        del os.environ[DEVICE_CONNECTIONS]
