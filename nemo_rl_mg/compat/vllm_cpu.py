"""Lets vLLM's CUDA wheel run on a CPU."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat import vllm_kernels

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the trainer shares these cores
    "TORCH_COMPILE_DISABLE": "1",
}


@cache
def load_kernels() -> None:
    """Before vLLM is imported."""
    os.environ.update(ENVIRONMENT)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # vLLM can't read an empty one
    # The build is AVX2. On a newer processor, vLLM would call operators that it lacks.
    for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    torch.ops.load_library(str(vllm_kernels.build()))


def install() -> None:
    """This imports vLLM, and nothing may have done so before."""
    load_kernels()
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    # Data parallelism needs these two, which only the GPUs' communicator has.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_uneven, _scatter_uneven_sum


def engine_options(is_hybrid: bool) -> dict[str, Any]:
    # A seeded request whose prefill is split kills the engine.
    unsplit = {"enable_chunked_prefill": False, "enable_prefix_caching": not is_hybrid}
    return unsplit | {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}


def _gather_uneven(self: Any, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    wholes = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for whole, tensor in zip(wholes, tensors, strict=True):
        whole.split(sizes)[self.rank_in_group].copy_(tensor)
    return [self.all_reduce(whole) for whole in wholes]


def _scatter_uneven_sum(self: Any, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return self.all_reduce(tensor).split(sizes)[self.rank_in_group]


def mend_experts(model: Any) -> None:
    """vLLM packs experts for its CPU kernel only after the first load, and gives that kernel other ranks' experts."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            load = partial(_pack, kernel.fused_experts.isa, layer.moe_config.moe_parallel_config.tp_size)
            vars(layer)["_load_model_weight_or_group_weight_scale"] = load
            kernel.fused_experts.apply = partial(_apply_own, kernel.fused_experts.apply)


def _apply_own(apply: Callable[..., None], *, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> None:
    if options["expert_map"] is not None:
        places = options["expert_map"][topk_ids.long()]
        topk_ids, topk_weights = places.clamp(min=0).to(topk_ids.dtype), topk_weights * (places >= 0)
    apply(topk_ids=topk_ids, topk_weights=topk_weights, **options)


def _pack(
    isa: str, ranks: int, *, shard_id: str, shard_dim: int, loaded_weight: Tensor, expert_data: Tensor, tp_rank: int
) -> None:
    """The packed blocks are of whole rows, so the gate's and the up projection's are apart."""
    place = expert_data if shard_id == "w2" else expert_data.chunk(2)[shard_id == "w3"]
    share = loaded_weight.chunk(ranks, shard_dim)[tp_rank]
    if share.shape != place.shape:
        share = torch.nn.functional.pad(share, (0, place.shape[1] - share.shape[1], 0, len(place) - len(share)))
    torch.ops._C.prepack_moe_weight(share.to(place.dtype).contiguous()[None], place[None], isa)
