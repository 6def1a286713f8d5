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
    CpuCommunicator.all_gatherv = _gather_uneven
    CpuCommunicator.reduce_scatterv = _scatter_uneven_sum
    _mend_drafting()


def _mend_drafting() -> None:
    """The CPU's runner puts its twins of these Triton kernels under names that are no longer called."""
    from vllm.utils import cpu_triton_utils as twins
    from vllm.v1.sample import rejection_sampler
    from vllm.v1.spec_decode import utils

    rejection_sampler._rejection_greedy_sample.kernel = twins.rejection_greedy_sample_kernel
    rejection_sampler._rejection_random_sample.kernel = twins.rejection_random_sample_kernel
    rejection_sampler._sample_recovered_tokens.kernel = twins.sample_recovered_tokens_kernel
    # The twin of this one handles only integers, and so would lose the temperature.
    rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
    # The twin of this one, which moves a draft layer on to its next token, has other names for its arguments.
    utils._eagle_step_slot_mapping_metadata.kernel = twins._FuncWrapper(_next_draft_slots)


def _next_draft_slots(
    positions: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out_clamped_positions: Tensor,
    out_slot_mapping: Tensor,
    block_size: int,
    max_model_len: int,
    PAD_ID: int,
) -> None:
    torch.ops._C.eagle_step_slot_mapping_metadata_kernel_impl(
        positions, block_table, seq_lens, out_clamped_positions, out_slot_mapping, block_size, max_model_len, PAD_ID
    )


def _expand_batch_to_tokens(
    values: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Each request's value, for each of its drafted tokens."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts, output_size=tokens)


def engine_options(is_hybrid: bool) -> dict[str, Any]:
    return {
        # A seeded request whose prefill is split kills the engine. Either of these two would split it.
        "enable_chunked_prefill": False,
        "enable_prefix_caching": not is_hybrid,
        "enforce_eager": True,
        "kv_cache_memory_bytes": 1 << 30,
    }


def _gather_uneven(self: Any, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    """As a sum of tensors in which each rank fills only its own rows."""
    wholes = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for whole, tensor in zip(wholes, tensors, strict=True):
        whole.split(sizes)[self.rank_in_group].copy_(tensor)
    return [self.all_reduce(whole) for whole in wholes]


def _scatter_uneven_sum(self: Any, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return self.all_reduce(tensor).split(sizes)[self.rank_in_group]


def mend_rope(model: Any) -> None:
    """The CPU kernel takes a token's heads to be end to end. Latent attention rotates only the end of each."""
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

    for layer in model.modules():
        if isinstance(layer, MultiHeadLatentAttentionWrapper) and layer.rotary_emb is not None:
            layer.rotary_emb._forward_method = layer.rotary_emb.forward_native


def mend_experts(model: Any) -> None:
    """vLLM packs experts for its CPU kernel only after the first load, and gives that kernel other ranks' experts."""
    for layer in model.modules():
        quant_method = getattr(layer, "quant_method", None)
        kernel = getattr(quant_method, "moe_kernel", None)
        if not kernel:
            continue
        experts = kernel.fused_experts
        tp_size = layer.moe_config.moe_parallel_config.tp_size
        vars(layer)["_load_model_weight_or_group_weight_scale"] = partial(_load_packed, experts.isa, tp_size)
        if hasattr(layer, "_load_unquantized_expert"):  # gpt-oss
            vars(layer)["_load_unquantized_expert"] = partial(
                _load_alternate_rows, layer._load_unquantized_expert, experts.isa
            )
        experts.apply = partial(_apply_local_experts, experts.apply)


def _apply_local_experts(apply: Callable[..., None], *, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> None:
    """A route to another rank's expert goes to this rank's first, with a weight of 0."""
    expert_map = options["expert_map"]  # each expert's index on this rank, or -1
    if expert_map is not None:
        local_ids = expert_map[topk_ids.long()]
        is_local = local_ids >= 0
        topk_ids = local_ids.clamp(min=0).to(topk_ids.dtype)
        topk_weights = topk_weights * is_local
    apply(topk_ids=topk_ids, topk_weights=topk_weights, **options)


def _load_packed(
    isa: str, tp_size: int, *, shard_id: str, shard_dim: int, loaded_weight: Tensor, expert_data: Tensor, tp_rank: int
) -> None:
    """The packed blocks are of whole rows, so the gate's (w1) and the up projection's (w3) are apart."""
    if shard_id == "w2":
        destination = expert_data
    else:
        gate, up = expert_data.chunk(2)
        destination = up if shard_id == "w3" else gate
    shard = loaded_weight.chunk(tp_size, shard_dim)[tp_rank]
    if shard.shape != destination.shape:  # vLLM has padded it for the kernel
        missing_rows = destination.shape[0] - shard.shape[0]
        missing_columns = destination.shape[1] - shard.shape[1]
        shard = torch.nn.functional.pad(shard, (0, missing_columns, 0, missing_rows))
    shard = shard.to(destination.dtype).contiguous()
    torch.ops._C.prepack_moe_weight(shard[None], destination[None], isa)


def _load_alternate_rows(load: Callable[..., None], isa: str, place: Tensor, loaded: Tensor, shard_id: str) -> None:
    """`place` is an expert's matrix, or every other row of it. Packing only moves values, so a mask shows where to."""
    if place.is_meta:  # as the loader is traced
        load(place, loaded, shard_id)
        return
    rows, columns = place.shape
    step = place.stride(0) // columns
    first_row = int(place.storage_offset()) // columns % step
    matrix = place.as_strided((rows * step, columns), (columns, 1), place.storage_offset() - first_row * columns)

    values_and_mask = matrix.new_zeros(2, *matrix.shape)
    values, mask = values_and_mask[:, first_row::step]
    load(values, loaded, shard_id)
    mask.fill_(1)
    packed = torch.empty_like(values_and_mask)
    torch.ops._C.prepack_moe_weight(values_and_mask, packed, isa)
    packed_values, packed_mask = packed
    matrix.copy_(torch.where(packed_mask != 0, packed_values, matrix))
