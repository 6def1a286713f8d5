"""Lets vLLM's CUDA wheel run on a CPU."""

import os
from functools import cache

import torch

from nemo_rl_mg.compat import vllm_kernels

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the trainer shares these cores
    "TORCH_COMPILE_DISABLE": "1",
}


@cache
def install() -> None:
    """Load the kernels. Call it before importing vLLM."""
    os.environ.update(ENVIRONMENT)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # vLLM can't read an empty one
    # The build is AVX2. On a newer processor, vLLM would call operators that it lacks.
    for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    torch.ops.load_library(str(vllm_kernels.build()))


def repack_experts(model: torch.nn.Module) -> None:
    """vLLM packs experts for its CPU kernel only after the first load. After another, it computes garbage."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)
