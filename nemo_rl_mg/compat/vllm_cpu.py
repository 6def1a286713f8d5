"""Lets vLLM's CUDA wheel run on a CPU."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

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


def unpad_experts(model: torch.nn.Module) -> None:
    """Before a load: experts that were padded for the kernel get their stored shape back."""
    for layer, _ in _expert_layers(model):
        experts, hidden, padded = layer.w2_weight.shape
        if (size := layer.moe_config.intermediate_size_per_partition) != padded:
            layer.w13_weight.data = layer.w13_weight.new_empty(experts, 2 * size, hidden)
            layer.w2_weight.data = layer.w2_weight.new_empty(experts, hidden, size)


def repack_experts(model: torch.nn.Module) -> None:
    """vLLM packs experts for its CPU kernel only after the first load. After another, it computes garbage."""
    for layer, kernel in _expert_layers(model):
        kernel._pad_moe_intermediate(layer)
        for stack in (layer.w13_weight, layer.w2_weight):
            scratch = torch.empty_like(stack[: torch.get_num_threads()])  # one for each core, in its cache
            for experts in stack.split(len(scratch)):
                torch.ops._C.prepack_moe_weight(scratch[: len(experts)].copy_(experts), experts, kernel.isa)


def _expert_layers(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            yield layer, kernel.fused_experts
