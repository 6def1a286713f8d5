"""Makes a process ready for Megatron, and keeps track of Megatron's global parallel state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from nemo_rl_mg.compat import bridge, gpu_packages, megatron_adam, megatron_cpu, megatron_layers
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.processes import importing


def prepare(device: str, layer_spec: str = "portable") -> None:
    """Import Megatron and the bridge, and supply what this device or these layers lack."""
    _prepare_once(device, layer_spec)  # a cache would take a default argument for another call


@cache
@importing()
def _prepare_once(device: str, layer_spec: str) -> None:
    if device == "cpu":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling Megatron's fused operators takes longer than they save
        gpu_packages.hide_all()
    else:
        gpu_packages.use_fla()
        if layer_spec == "transformer_engine":
            gpu_packages.import_extra()
        else:
            gpu_packages.hide(*gpu_packages.EXTRA)
    bridge.load()
    # Only here: Megatron looks for the packages above when it is imported, and these import it.
    from nemo_rl_mg.models.context import context_indices
    from nemo_rl_mg.models.portable.linear import DuplicatedLinear
    from nemo_rl_mg.models.portable.mamba import ConvolutionAndScan, causal_convolution
    from nemo_rl_mg.models.portable.norms import GroupedRMSNorm

    megatron_adam.install(always=False)
    megatron_layers.supply_mamba(ConvolutionAndScan, GroupedRMSNorm, context_indices)
    megatron_layers.supply_gated_delta_net(causal_convolution)
    megatron_layers.supply_latent_projections(DuplicatedLinear)
    megatron_layers.mend_latent_attention()
    if layer_spec == "transformer_engine":
        megatron_layers.allow_fused_accumulation()
    if device == "cpu":
        megatron_cpu.install()


@contextmanager
def parallel_state(parallel: Parallel, seed: int = 0) -> Iterator[None]:
    """Megatron's process groups for one layout. On leaving, its global state is as it was, even if that was another."""
    from megatron.core import parallel_state as state
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    before = {name: value for name, value in vars(state).items() if name.startswith("_") and name.isupper()}
    # Forgotten, and not destroyed: destroying would end the groups that an outer layout still uses.
    for name, value in before.items():
        setattr(state, name, type(value)() if isinstance(value, dict) else None)
    try:
        state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tensor,
            pipeline_model_parallel_size=parallel.pipeline,
            virtual_pipeline_model_parallel_size=parallel.virtual_pipeline if parallel.virtual_pipeline > 1 else None,
            context_parallel_size=parallel.context,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=parallel.expert_tensor,
        )
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed)
        yield
    finally:
        vars(state).update(before)
