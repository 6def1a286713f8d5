"""The optimizer's float32 weights and moments on the host, where Adam then steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nemo_rl_mg.compat.megatron_adam import new_moments

if TYPE_CHECKING:
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer


class HostState:
    """Megatron's own offload picks out tensors by `is_cuda`, so a CPU could never test it."""

    def __init__(self, parts: list["DistributedOptimizer"], device: torch.device) -> None:
        self._device = device
        self._masters: list[Tensor] = []
        for part in parts:
            # Under FSDP there are none here: they stay in its buffers.
            for group in getattr(part, "shard_fp32_from_float16_groups", []):
                self._masters.extend(group)
        for master in self._masters:
            master.data = master.data.cpu()
        for part in parts:
            for master in part.get_parameters():
                part.optimizer.state[master] = new_moments(master, torch.device("cpu"))

    @contextmanager
    def gradients_on_device(self) -> Iterator[None]:
        """For their norm and clipping. A gradient must be where its weight is, so the weights have stand-ins."""
        weights = [master.data for master in self._masters]
        for master in self._masters:
            master.grad = None
            master.data = torch.empty((), device=self._device).expand_as(master)  # takes no memory
        try:
            yield
        finally:
            for master, weight in zip(self._masters, weights, strict=True):
                gradient = master.grad
                master.grad = None
                master.data = weight
                master.grad = None if gradient is None else gradient.cpu()
