"""Sorting tokens by expert, and back. These are Triton kernels, but the interpreter takes them a token at a time."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat.simulated_gpu.memory import kernel
from nemo_rl_mg.compat.simulated_gpu.transformer_engine.extension import missing


@kernel
def make_row_id_map(is_routed: Tensor, tokens: int, experts: int) -> Tensor:
    """Only the two functions below read it, so it can be the routes themselves."""
    return is_routed.int().clone()


@kernel
def permute_with_mask_map(
    x: Tensor, is_routed: Tensor, probabilities: Tensor | None, scale: None, offsets: None, *sizes: int
) -> tuple[Tensor, None, Tensor | None]:
    experts, tokens = is_routed.T.nonzero().unbind(1)
    assert scale is None and offsets is None and len(tokens) == sizes[2]
    return x[tokens], None, None if probabilities is None else probabilities[tokens, experts]


@kernel
def unpermute_with_mask_map(
    x: Tensor, is_routed: Tensor, weights: None, probabilities: Tensor | None, offsets: None, *sizes: int
) -> tuple[Tensor, Tensor | None]:
    assert weights is None and offsets is None
    experts, tokens = is_routed.T.nonzero().unbind(1)
    sums = torch.zeros(len(is_routed), x.shape[1]).index_add_(0, tokens, x.float())
    if probabilities is not None:
        probabilities = probabilities.new_zeros(is_routed.shape).index_put_((tokens, experts), probabilities)
    return sums.to(x.dtype), probabilities


@kernel
def make_chunk_sort_map(sizes: Tensor, order: Tensor, tokens: int, count: int) -> Tensor:
    """Where each row comes from."""
    chunks = torch.arange(tokens, dtype=torch.int32).split(sizes.tolist())
    return torch.cat([chunks[index] for index in order.tolist()])


@kernel
def sort_chunks_by_map(
    x: Tensor, sources: Tensor, probabilities: Tensor | None, tokens: int, size: int, is_forward: bool
) -> tuple[Tensor, Tensor | None]:
    sources = sources if is_forward else sources.argsort()
    return x[sources], None if probabilities is None else probabilities[sources]


def contents() -> dict[str, Any]:
    kernels = make_row_id_map, permute_with_mask_map, unpermute_with_mask_map, make_chunk_sort_map, sort_chunks_by_map
    return {one.__name__: one for one in kernels} | {"__getattr__": missing}
