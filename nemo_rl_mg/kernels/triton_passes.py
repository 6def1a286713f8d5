"""`passes`, as Triton kernels. Each reads a logit once, works in float32, and makes no [T, V] tensor.

A kernel's tensors are pointers. Triton compiles a version of its own, without the branch, for one that is None.
"""

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_mg.kernels.passes import LOWEST_SHIFTED, Cut

BLOCK = 4096
WARPS = 8
_LOWEST_SHIFTED = tl.constexpr(LOWEST_SHIFTED)


@triton.jit
def _read(row_logits, columns, width, row, max_logit, scale, cut_value, cut_column):
    """A block's shifted logits, and which of its tokens are kept."""
    is_kept = columns < width
    logits = tl.load(row_logits + columns, mask=is_kept, other=-float("inf")).to(tl.float32)
    if cut_value is not None:
        value = tl.load(cut_value + row)
        is_kept &= (logits > value) | ((logits == value) & (columns >= tl.load(cut_column + row)))
    shifted = (logits - tl.load(max_logit + row)) * scale
    return tl.maximum(shifted, _LOWEST_SHIFTED), is_kept


@triton.jit
def moments_kernel(
    logits, stride, width, max_logit, scale, cut_value, cut_column, sum_exp, weighted, BLOCK: tl.constexpr
):
    """A program for each token."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * stride
    exp_sums = tl.zeros([BLOCK], tl.float32)
    weighted_sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        shifted, is_kept = _read(row_logits, columns, width, row, max_logit, scale, cut_value, cut_column)
        exps = tl.where(is_kept, tl.exp(shifted), 0.0)
        exp_sums += exps
        if weighted is not None:
            weighted_sums += exps * shifted
    tl.store(sum_exp + row, tl.sum(exp_sums))
    if weighted is not None:
        tl.store(weighted + row, tl.sum(weighted_sums))


@triton.jit
def gradient_kernel(
    logits, stride, width, max_logit, scale, cut_value, cut_column, everywhere, base, slope, BLOCK: tl.constexpr
):
    """A program for each block of each token."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row_logits = logits + row * stride
    shifted, is_kept = _read(row_logits, columns, width, row, max_logit, scale, cut_value, cut_column)
    factor = tl.where(is_kept, tl.load(base + row), 0.0)
    if slope is not None:
        factor += tl.where(is_kept, tl.load(slope + row) * shifted, 0.0)
    result = tl.exp(shifted) * (tl.load(everywhere + row) + factor)
    tl.store(row_logits + columns, result.to(logits.dtype.element_ty), mask=columns < width)


def moments(logits: Tensor, max_logit: Tensor, scale: float, cut: Cut | None, with_weighted: bool) -> Tensor:
    sums = max_logit.new_zeros(2, len(logits))
    if not logits.numel():
        return sums
    grid = (len(logits),)
    inputs = _common_inputs(logits, max_logit, scale, cut)
    weighted = sums[1] if with_weighted else None
    moments_kernel[grid](*inputs, sums[0], weighted, BLOCK=BLOCK, num_warps=WARPS)
    return sums


def gradient(
    logits: Tensor,
    max_logit: Tensor,
    scale: float,
    cut: Cut | None,
    everywhere: Tensor,
    base: Tensor,
    slope: Tensor | None,
) -> None:
    if not logits.numel():
        return
    grid = (len(logits), triton.cdiv(logits.shape[1], BLOCK))
    inputs = _common_inputs(logits, max_logit, scale, cut)
    if slope is not None:
        slope = slope.contiguous()
    gradient_kernel[grid](*inputs, everywhere.contiguous(), base.contiguous(), slope, BLOCK=BLOCK, num_warps=WARPS)


def _common_inputs(logits: Tensor, max_logit: Tensor, scale: float, cut: Cut | None) -> tuple[object, ...]:
    """Both kernels' arguments, from `logits` to `cut_column`."""
    cut_value = None if cut is None else cut.value.contiguous()
    cut_column = None if cut is None else cut.column.contiguous()
    return logits, logits.stride(0), logits.shape[1], max_logit.contiguous(), float(scale), cut_value, cut_column
