"""The optimizer's float32 weights and moments on the host, where Adam then steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nemo_rl_mg.compat.megatron_adam import new_moments


class HostState:
    """Megatron's own offload picks out tensors by `is_cuda`, so a CPU could never test it."""

    def __init__(self, parts: list[Any], device: torch.device) -> None:
        self._device = device
        copies = (getattr(part, "shard_fp32_from_float16_groups", []) for part in parts)  # FSDP's stay in its buffers
        self._masters = [one for groups in copies for group in groups for one in group]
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
            master.grad, master.data = None, torch.empty((), device=self._device).expand_as(master)
        try:
            yield
        finally:
            for master, weight in zip(self._masters, weights, strict=True):
                gradient, master.grad = master.grad, None
                master.data = weight
                master.grad = None if gradient is None else gradient.cpu()
