"""cuDNN's attention, and the steps around it that packed sequences and context parallelism take.

Under context parallelism a rank has two pieces of each sequence, which are its two halves here.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat.simulated_gpu import attention
from nemo_rl_mg.compat.simulated_gpu.memory import kernel


class Backend(IntEnum):
    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


def get_fused_attn_backend(asked: Any) -> tuple[Backend, str]:
    if asked.qkv_dtype.name in ("kFloat16", "kBFloat16") and asked.head_dim_qk % 8 == asked.head_dim_v % 8 == 0:
        return Backend.NVTE_F16_arbitrary_seqlen, ""
    return Backend.NVTE_No_Backend, "cuDNN needs 16-bit heads of a size that 8 divides."


class _Layout:
    """Packed, as [T, heads, D], or padded, as [T, B, heads, D]."""

    def __init__(self, layout: Any, query: Tensor) -> None:
        self.is_packed, self._rows = layout.name.startswith("NVTE_T"), query.shape[1]
        assert self.is_packed or layout.name.startswith("NVTE_SB"), layout.name

    def packed(self, x: Tensor) -> Tensor:
        return x if self.is_packed else x.transpose(0, 1).flatten(0, 1)

    def as_given(self, x: Tensor) -> Tensor:
        return x if self.is_packed else x.unflatten(0, (self._rows, -1)).transpose(0, 1).contiguous()

    def slices(self, x: Tensor, bounds: Tensor, padded_bounds: Tensor | None) -> list[slice]:
        return attention.slices(bounds, padded_bounds if self.is_packed else torch.arange(self._rows) * len(x))

    def sums_as_given(self, log_sums: Tensor) -> Tensor:
        """[T, heads, 1], or [B, heads, T, 1]"""
        return (log_sums if self.is_packed else log_sums.unflatten(0, (self._rows, -1)).mT)[..., None].contiguous()

    def packed_sums(self, log_sums: Tensor) -> Tensor:
        return log_sums[..., 0] if self.is_packed else log_sums[..., 0].mT.flatten(0, 1)


def _diagonal(mask: Any, window: Any, is_bottom_right: bool) -> str | None:
    assert window[0] == -1, "There is no stand-in for a sliding window."
    if "CAUSAL" not in mask.name:
        return None
    return "bottom_right" if is_bottom_right else "top_left"


@kernel
def fused_attn_fwd(*arguments: Any) -> list[Tensor]:
    _, _, _, scale, dropout, _, kind, _, _, _, mask, _, window, is_bottom_right, *tensors = arguments
    query_bounds, key_bounds, query, key, value, _, query_starts, key_starts, *_ = tensors
    assert not dropout
    layout = _Layout(kind, query)
    queries, keys = layout.slices(query, query_bounds, query_starts), layout.slices(key, key_bounds, key_starts)
    sequences = attention.Sequences(queries, keys, scale, _diagonal(mask, window, is_bottom_right))
    output, log_sums = attention.forward(layout.packed(query), layout.packed(key), layout.packed(value), sequences)
    random_state = torch.zeros(2, dtype=torch.long)
    return [layout.as_given(output), layout.sums_as_given(log_sums), random_state]


@kernel
def fused_attn_bwd(*arguments: Any) -> list[Tensor | None]:
    _, _, scale, _, _, kind, _, _, _, _, _, _, mask, _, window, is_bottom_right, _, *tensors = arguments
    query_bounds, key_bounds, query, key, value, output, gradient, _, saved, query_starts, key_starts, *_ = tensors
    layout = _Layout(kind, query)
    queries, keys = layout.slices(query, query_bounds, query_starts), layout.slices(key, key_bounds, key_starts)
    sequences = attention.Sequences(queries, keys, scale, _diagonal(mask, window, is_bottom_right))
    q, k, v, o, to_o = (layout.packed(x) for x in (query, key, value, output, gradient))
    results = attention.backward(to_o, q, k, v, o, layout.packed_sums(saved[0]), sequences)
    return [*map(layout.as_given, results), None, None]


@kernel
def convert_thd_to_bshd(x: Tensor, bounds: Tensor, rows: int, length: int) -> Tensor:
    padded = x.new_zeros(rows, length, *x.shape[1:])
    padded[torch.arange(length) < bounds.diff()[:, None]] = x[: bounds[-1]]
    return padded


@kernel
def convert_bshd_to_thd(x: Tensor, bounds: Tensor, tokens: int) -> Tensor:
    packed = x.new_zeros(tokens, *x.shape[2:])
    packed[: bounds[-1]] = x[torch.arange(x.shape[1]) < bounds.diff()[:, None]]
    return packed


def own_positions(length: int, ranks: int, rank: int) -> Tensor:
    """Of a sequence's tokens on one context-parallel rank."""
    positions = torch.arange(length)
    return positions if ranks == 1 else positions.view(2 * ranks, -1)[[rank, -1 - rank]].flatten()


@kernel
def thd_get_partitioned_indices(bounds: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    return torch.cat(
        [one.start + own_positions(one.stop - one.start, ranks, rank) for one in attention.slices(bounds)]
    ).int()


def _half(bounds: Tensor, which: int) -> Tensor:
    """The first or the second half of each sequence."""
    return torch.cat([torch.arange(one.start, one.stop).view(2, -1)[which] for one in attention.slices(bounds)])


@kernel
def thd_read_half_tensor(x: Tensor, bounds: Tensor, which: int) -> Tensor:
    return x.index_select(x.dim() - 3, _half(bounds, which))


@kernel
def thd_read_second_half_lse(log_sums: Tensor, bounds: Tensor, is_packed: bool, length: int) -> Tensor:
    return log_sums[:, _half(bounds, 1)]


@kernel
def thd_second_half_lse_correction(log_sums: Tensor, more: Tensor, bounds: Tensor, is_packed: bool) -> None:
    tokens = _half(bounds, 1)
    log_sums[:, tokens] = log_sums[:, tokens].logaddexp(more)


@kernel
def thd_out_correction(
    output: Tensor,
    more: Tensor,
    old_sums: Tensor,
    new_sums: Tensor,
    more_sums: Tensor,
    bounds: Tensor,
    is_second_half: bool,
    is_packed: bool,
) -> None:
    """Mix in the output over more keys. The sums are logs, [heads, T]."""
    tokens = _half(bounds, 1) if is_second_half else torch.arange(len(output))
    old_share = (old_sums - new_sums)[:, tokens].exp().T[..., None]
    more_share = (more_sums - new_sums[:, tokens]).exp().T[..., None]
    output[tokens] = (output[tokens] * old_share + more * more_share).to(output.dtype)


@kernel
def thd_grad_correction(gradient: Tensor, more: Tensor, bounds: Tensor, *actions: str) -> None:
    """`more` is of both halves, or of the one that takes from it."""
    for which, action in enumerate(actions):
        tokens = _half(bounds, which)
        if action in ("copy", "add"):
            part = more[tokens] if len(more) == len(gradient) else more
            gradient[tokens] = gradient[tokens] + part if action == "add" else part
        elif action == "zero":
            gradient[tokens] = 0


KERNELS = (
    get_fused_attn_backend,
    fused_attn_fwd,
    fused_attn_bwd,
    convert_thd_to_bshd,
    convert_bshd_to_thd,
    thd_get_partitioned_indices,
    thd_read_half_tensor,
    thd_read_second_half_lse,
    thd_second_half_lse_correction,
    thd_out_correction,
    thd_grad_correction,
)
