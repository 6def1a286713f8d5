"""Frees a device for another model. Megatron's tensors are views of a few buffers, so the buffers' memory moves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_mg.policy.host_copy import HostCopy
from nemo_rl_mg.policy.messages import Part
from nemo_rl_mg.policy.optimizer import Optimizer


class _Offloaded(NamedTuple):
    """A part's buffers, whose memory on the device has been freed."""

    saved: list[Tensor]  # their contents are on the host
    discarded: list[Tensor]


class Offload:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self.copies: dict[Part, HostCopy] = defaultdict(HostCopy)
        self._on_host: dict[Part, _Offloaded] = {}

    def hold(self, parts: Sequence[Part]) -> None:
        """Have just these parts on the host. Gradients go with the optimizer, and come back as zeros."""
        for part in self._on_host.keys() - set(parts):
            self._move_to_device(part)
        for part in set(parts) - self._on_host.keys():
            self._move_to_host(part)
        if self._device.type != "cpu":  # another process is about to ask for the memory
            torch.accelerator.synchronize()
            torch.accelerator.empty_cache()

    def _move_to_host(self, part: Part) -> None:
        weights = self._optimizer.weights()
        if part == "weights":
            saved = self._buffers(weights)
            discarded = []
        else:
            self._optimizer.megatron.zero_grad()
            # In float32 the optimizer's master weights are the model's own.
            saved = self._buffers(self._optimizer.state(), excluding=weights)
            discarded = self._buffers(self._optimizer.gradients(), excluding=weights)
        self.copies[part].save(saved)
        for buffer in saved + discarded:
            buffer.untyped_storage().resize_(0)  # every view keeps its shape, and works again once this is undone
        self._on_host[part] = _Offloaded(saved, discarded)

    def _move_to_device(self, part: Part) -> None:
        saved, discarded = self._on_host.pop(part)
        for buffer in saved + discarded:
            buffer.untyped_storage().resize_(len(buffer))
        self.copies[part].restore(saved)
        for buffer in discarded:
            buffer.zero_()

    def _buffers(self, tensors: list[Tensor], excluding: Sequence[Tensor] = ()) -> list[Tensor]:
        """The whole of each one's memory on the device, once, as bytes."""
        seen = {tensor.untyped_storage().data_ptr() for tensor in excluding}
        seen.add(0)  # the address of a storage that has no memory
        buffers = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.device.type == self._device.type and storage.data_ptr() not in seen:
                seen.add(storage.data_ptr())
                buffers.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
        return buffers
