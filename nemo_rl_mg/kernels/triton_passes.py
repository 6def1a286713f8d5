"""`passes`, as Triton kernels. Each reads a logit once, works in float32, and makes no [T, V] tensor."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_mg.kernels.passes import LOWEST_LEVEL, Cut

BLOCK, WARPS = 4096, 8
_LOWEST_LEVEL = tl.constexpr(LOWEST_LEVEL)


@triton.jit
def _read(line, columns, width, row, shift, scale, cut_value, cut_column):
    """A block's levels, and which of its tokens are kept."""
    is_kept = columns < width
    logits = tl.load(line + columns, mask=is_kept, other=-float("inf")).to(tl.float32)
    if cut_value is not None:
        value = tl.load(cut_value + row)
        is_kept &= (logits > value) | ((logits == value) & (columns >= tl.load(cut_column + row)))
    return tl.maximum((logits - tl.load(shift + row)) * scale, _LOWEST_LEVEL), is_kept


@triton.jit
def moments_kernel(logits, stride, width, shift, scale, cut_value, cut_column, masses, weighted, BLOCK: tl.constexpr):
    """A program for each token."""
    row = tl.program_id(0).to(tl.int64)
    mass_sums, weighted_sums = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        levels, is_kept = _read(logits + row * stride, columns, width, row, shift, scale, cut_value, cut_column)
        mass = tl.where(is_kept, tl.exp(levels), 0.0)
        mass_sums += mass
        if weighted is not None:
            weighted_sums += mass * levels
    tl.store(masses + row, tl.sum(mass_sums))
    if weighted is not None:
        tl.store(weighted + row, tl.sum(weighted_sums))


@triton.jit
def gradient_kernel(
    logits, stride, width, shift, scale, cut_value, cut_column, everywhere, base, slope, BLOCK: tl.constexpr
):
    """A program for each block of each token."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = logits + row * stride
    levels, is_kept = _read(line, columns, width, row, shift, scale, cut_value, cut_column)
    factor = tl.where(is_kept, tl.load(base + row), 0.0)
    if slope is not None:
        factor += tl.where(is_kept, tl.load(slope + row) * levels, 0.0)
    result = tl.exp(levels) * (tl.load(everywhere + row) + factor)
    tl.store(line + columns, result.to(logits.dtype.element_ty), mask=columns < width)


def moments(logits: Tensor, shift: Tensor, scale: float, cut: Cut | None, with_levels: bool) -> Tensor:
    sums = shift.new_zeros(2, len(logits))
    if logits.numel():
        outputs = sums[0], sums[1] if with_levels else None
        moments_kernel[(len(logits),)](*_inputs(logits, shift, scale, cut), *outputs, BLOCK=BLOCK, num_warps=WARPS)
    return sums


def gradient(
    logits: Tensor, shift: Tensor, scale: float, cut: Cut | None, everywhere: Tensor, base: Tensor, slope: Tensor | None
) -> None:
    if logits.numel():
        grid = len(logits), triton.cdiv(logits.shape[1], BLOCK)
        factors = (None if factor is None else factor.contiguous() for factor in (everywhere, base, slope))
        gradient_kernel[grid](*_inputs(logits, shift, scale, cut), *factors, BLOCK=BLOCK, num_warps=WARPS)


def _inputs(logits: Tensor, shift: Tensor, scale: float, cut: Cut | None) -> tuple[object, ...]:
    bounds = (cut.value.contiguous(), cut.column.contiguous()) if cut else (None, None)
    return logits, logits.stride(0), logits.shape[1], shift.contiguous(), float(scale), *bounds
