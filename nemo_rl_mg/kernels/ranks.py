"""Collectives among the ranks that share a tensor, such as the vocabulary's rows or a layer's experts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group, or this process alone. `sum` and `max` may overwrite their argument."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.size = 1 if group is None else group.size()
        self.rank = 0 if group is None else group.rank()

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, values: Tensor, dim: int) -> Tensor:
        """Every rank's values, joined along `dim`."""
        if self.size == 1:
            return values
        parts = [values.new_empty(values.shape) for _ in range(self.size)]
        dist.all_gather(parts, values.contiguous(), self.group)
        return torch.cat(parts, dim)

    def share(self, hidden: Tensor, sequence_parallel: bool) -> Tensor:
        """Every token's hidden state, for use on each rank. Its gradient is summed over the ranks."""
        return hidden if self.size == 1 else _Share.apply(hidden, self, sequence_parallel)

    def _reduce(self, values: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        if self.size > 1:
            values = values.contiguous()
            dist.all_reduce(values, operation, self.group)
        return values


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, ranks: Ranks, sequence_parallel: bool) -> Tensor:
        ctx.ranks = ranks
        ctx.sequence_parallel = sequence_parallel
        return ranks.gather(hidden, 0) if sequence_parallel else hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.sequence_parallel:
            return ctx.ranks.sum(gradient), None, None
        local = gradient.new_empty(len(gradient) // ctx.ranks.size, gradient.shape[1])
        dist.reduce_scatter_tensor(local, gradient.contiguous(), group=ctx.ranks.group)
        return local, None, None
