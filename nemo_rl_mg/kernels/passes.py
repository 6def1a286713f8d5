"""The two passes over a chunk's logits, in PyTorch. `triton_passes` has the same two for GPUs.

In both, logits are [T, V] and every other tensor is [T]. A token's level is u = (logit − shift) × scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CACHED_ELEMENTS = 1 << 17
LOWEST_LEVEL = -60.0  # lower ones add nothing, and would make denormal numbers, which are slow


class Cut(NamedTuple):
    """A token is kept if its logit is above `value`, or equal to it in `column` or a later one."""

    value: Tensor
    column: Tensor

    def keeps(self, rows: Tensor | tuple[slice, None], columns: Tensor, logits: Tensor) -> Tensor:
        return (logits > self.value[rows]) | ((logits == self.value[rows]) & (columns >= self.column[rows]))


def moments(logits: Tensor, shift: Tensor, scale: float, cut: Cut | None, with_levels: bool) -> Tensor:
    """[2, T]: the sums of exp(u) and, if asked, of u × exp(u), over the kept tokens."""
    sums = shift.new_zeros(2, len(logits))
    for rows, levels, kept in _blocks(logits, shift, scale, cut):
        masses = levels.exp() if with_levels else levels.exp_()
        if kept is not None:
            masses *= kept
        sums[0, rows] = masses.sum(1)
        if with_levels:
            sums[1, rows] = masses.mul_(levels).sum(1)
    return sums


def gradient(
    logits: Tensor, shift: Tensor, scale: float, cut: Cut | None, everywhere: Tensor, base: Tensor, slope: Tensor | None
) -> None:
    """Overwrite the logits with exp(u) × (everywhere + (base + slope × u) on the kept tokens)."""
    for rows, levels, kept in _blocks(logits, shift, scale, cut):
        factor = base[rows, None] if slope is None else torch.addcmul(base[rows, None], slope[rows, None], levels)
        factor = everywhere[rows, None] + (factor if kept is None else factor * kept)
        torch.mul(levels.exp_(), factor, out=logits[rows])


def _blocks(
    logits: Tensor, shift: Tensor, scale: float, cut: Cut | None
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """A few rows at a time, so that a CPU makes all its steps on them in its cache."""
    step = max(1, CACHED_ELEMENTS * (1 if logits.is_cpu else 256) // max(1, logits.shape[1]))
    columns = torch.arange(logits.shape[1], device=logits.device)
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        levels = logits[rows] - shift[rows, None]
        if scale != 1:
            levels *= scale
        yield rows, levels.clamp_(min=LOWEST_LEVEL), cut and cut.keeps((rows, None), columns, logits[rows])
