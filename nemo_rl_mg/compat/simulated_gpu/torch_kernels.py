"""Operators that torch has only for CUDA, or that ask more of their inputs there."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention.varlen  # which defines its operators
from torch import Tensor

from nemo_rl_mg.compat.simulated_gpu import attention

HALF = (torch.bfloat16, torch.float16)


def _sequences(
    query_bounds: Tensor, key_bounds: Tensor, is_causal: bool, scale: float, window: list[int] | None
) -> attention.Sequences:
    """`window` is the tokens before a query and after it. -1 is all."""
    before, after = window or (-1, -1)
    if after > 0 or (after < 0 <= before):
        raise NotImplementedError("Only a causal window is simulated.")
    diagonal = "bottom_right" if is_causal or after == 0 else None
    bounds = attention.slices(query_bounds), attention.slices(key_bounds)
    return attention.Sequences(*bounds, scale, diagonal, None if before < 0 else before)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    most_queries: int,
    most_keys: int,
    is_causal: bool = False,
    scale: float | None = None,
    window: list[int] | None = None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    size = query.shape[2]
    needs = {
        "fp16 or bf16": query.dtype in HALF and query.dtype == key.dtype == value.dtype,
        "bounds in int32": query_bounds.dtype == key_bounds.dtype == torch.int32,
        "one head size, of at most 256, that 8 divides": size == value.shape[2] and size <= 256 and size % 8 == 0,
        "a contiguous last dimension": query.stride(2) == key.stride(2) == value.stride(2) == 1,
        "the longest lengths": query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise RuntimeError(f"Flash attention needs {need}.")
    sequences = _sequences(query_bounds, key_bounds, is_causal, scale or size**-0.5, window)
    output, log_sums = attention.forward(query, key, value, sequences)
    return output, log_sums.T.contiguous(), torch.zeros(2, dtype=torch.uint64)


def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    most_queries: int,
    most_keys: int,
    is_causal: bool,
    random_state: Tensor,
    scale: float | None = None,
    window: list[int] | None = None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    sequences = _sequences(query_bounds, key_bounds, is_causal, scale or query.shape[2] ** -0.5, window)
    return attention.backward(gradient, query, key, value, output, log_sums.T, sequences)


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """torch's own checks the strides on a CPU too. These are what only the CUDA kernel asserts."""
    if left.dtype != torch.bfloat16 or left.data_ptr() % 16 or right.data_ptr() % 16:
        raise RuntimeError("The grouped product needs bfloat16 matrices that start on 16 bytes.")
    cuts_rows = right.dim() == 2 and (left.stride(1) == 1 and left.stride(0) > 1 and left.shape[1] > 1)
    if cuts_rows and (ends[:-1] % 8).any():
        raise RuntimeError("The grouped product needs groups of a multiple of 16 bytes, where they cut rows.")
    return torch.ops.aten._grouped_mm.default(left, right, ends)


def _histogram(values: Tensor, *bins: Any) -> Tensor:
    """CUDA's takes integers too."""
    return torch.histc(values.double(), *bins).to(values.dtype)


KERNELS: dict[Any, Callable[..., Any]] = {
    torch.ops.torch_attn._varlen_attn.default: _flash_forward,
    torch.ops.torch_attn._varlen_attn_backward.default: _flash_backward,
    torch.ops.aten.histc.default: _histogram,
    torch.ops.aten._grouped_mm.default: _grouped_product,
}
