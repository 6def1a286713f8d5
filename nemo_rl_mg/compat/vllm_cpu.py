"""Lets vLLM's CUDA wheel run on a CPU."""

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
    """Load the kernels. Call it in each process before vLLM picks its operators."""
    # The build is AVX2. On a newer processor, vLLM would call operators that it lacks.
    for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    torch.ops.load_library(str(vllm_kernels.build()))
