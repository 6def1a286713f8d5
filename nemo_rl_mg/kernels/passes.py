"""The two passes over a chunk's logits, in PyTorch. `triton_passes` has the same two for GPUs.

In both, logits are [T, V] and every other tensor is [T]. A shifted logit is u = (logit − max_logit) × scale, where
`scale` is 1 / temperature. It is at most 0, so exp(u) can't overflow.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

CPU_BLOCK_ELEMENTS = 1 << 17  # these fit in a cache
GPU_BLOCK_ELEMENTS = 1 << 25
LOWEST_SHIFTED = -60.0  # lower ones add nothing, and would make denormal numbers, which are slow


class Cut(NamedTuple):
    """A filter's threshold: a token is kept if its logit is above `value`, or equal to it from `column` on."""

    value: Tensor
    column: Tensor

    def keeps(self, rows: Tensor | tuple[slice, None], columns: Tensor, logits: Tensor) -> Tensor:
        value = self.value[rows]
        return (logits > value) | ((logits == value) & (columns >= self.column[rows]))


class Passes(Protocol):
    """This module, or `triton_passes`."""

    def moments(
        self, logits: Tensor, max_logit: Tensor, scale: float, cut: Cut | None, with_weighted: bool
    ) -> Tensor: ...

    def gradient(
        self,
        logits: Tensor,
        max_logit: Tensor,
        scale: float,
        cut: Cut | None,
        everywhere: Tensor,
        base: Tensor,
        slope: Tensor | None,
    ) -> None: ...


def moments(logits: Tensor, max_logit: Tensor, scale: float, cut: Cut | None, with_weighted: bool) -> Tensor:
    """[2, T]: over the kept tokens, the sum of exp(u) and, if asked, the weighted sum of u × exp(u)."""
    sums = max_logit.new_zeros(2, len(logits))
    for rows, shifted, is_kept in _blocks(logits, max_logit, scale, cut):
        exps = shifted.exp() if with_weighted else shifted.exp_()  # in place, unless u is needed again
        if is_kept is not None:
            exps *= is_kept
        sums[0, rows] = exps.sum(1)
        if with_weighted:
            sums[1, rows] = exps.mul_(shifted).sum(1)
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
    """Overwrite the logits with exp(u) × (everywhere + (base + slope × u) on the kept tokens)."""
    for rows, shifted, is_kept in _blocks(logits, max_logit, scale, cut):
        factor = base[rows, None]
        if slope is not None:
            factor = torch.addcmul(factor, slope[rows, None], shifted)
        if is_kept is not None:
            factor = factor * is_kept
        factor = everywhere[rows, None] + factor
        torch.mul(shifted.exp_(), factor, out=logits[rows])


def _blocks(
    logits: Tensor, max_logit: Tensor, scale: float, cut: Cut | None
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """A few rows at a time, so that a CPU makes all its steps on them in its cache.

    Gives the rows, their shifted logits, and which of them are kept, or None if all are.
    """
    width = logits.shape[1]
    block_elements = CPU_BLOCK_ELEMENTS if logits.is_cpu else GPU_BLOCK_ELEMENTS
    block_rows = max(1, block_elements // max(1, width))
    columns = torch.arange(width, device=logits.device)
    for start in range(0, len(logits), block_rows):
        rows = slice(start, start + block_rows)
        shifted = logits[rows] - max_logit[rows, None]
        if scale != 1:
            shifted *= scale
        shifted.clamp_(min=LOWEST_SHIFTED)
        is_kept = None if cut is None else cut.keeps((rows, None), columns, logits[rows])
        yield rows, shifted, is_kept
