"""A simulated GPU, on which `cluster.device: cuda` runs its real lines. docs/gpus.md says what it can and can't show.

Tensors stay in the host's memory, and `memory` marks those that count as a GPU's. `calls` answers what Python asks
about devices, and `operators` refuses what CUDA would. The other modules stand in for CUDA's libraries.

Nothing here imports torch before it has to: a worker sets torch's variables first.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from nemo_rl_mg.compat.simulated_gpu.imports import around_import

COUNT = "NEMO_RL_MG_SIMULATED_GPUS"
# Triton's kernels run in its interpreter, and what `torch.compile` would fuse runs as it is written.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


@contextmanager
def machine(gpus: int) -> Iterator[None]:
    """Meanwhile this process has so many GPUs, and so has a Ray that it starts."""
    import ray

    real_init = ray.init

    def init(*arguments: Any, **options: Any) -> Any:
        hook = {"worker_process_setup_hook": f"{__name__}.start_worker"}
        return real_init(*arguments, **options | {"num_gpus": gpus, "runtime_env": hook})

    with patch.dict(os.environ, {COUNT: str(gpus)} | ENVIRONMENT), patch.object(ray, "init", init):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would count the real ones
        with _in_this_process():
            yield


def start_worker() -> None:
    """Ray calls this first in each of its workers."""

    @contextmanager
    def then_install() -> Iterator[None]:
        yield
        install(int(os.environ[COUNT]))

    sys.meta_path.insert(0, around_import("torch", then_install))


def install(gpus: int) -> None:
    """For the rest of this process's life."""
    os.environ.update({COUNT: str(gpus)} | ENVIRONMENT)
    exits = ExitStack()
    exits.enter_context(_in_this_process())
    atexit.register(exits.close)


@contextmanager
def _in_this_process() -> Iterator[None]:
    from nemo_rl_mg.compat.simulated_gpu import device, fla, transformer_engine, triton, vllm

    hooks = [*fla.hooks(), *transformer_engine.hooks(), *triton.hooks(), *vllm.hooks()]
    with (
        patch.object(sys, "meta_path", [*hooks, *sys.meta_path]),
        transformer_engine.installed(),
        triton.checking_launches(),
        device.present(int(os.environ[COUNT])),
    ):
        yield
