"""Frees a device for another model. Megatron's tensors are views of a few buffers, so the buffers' memory moves."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl_mg.policy.host_copy import HostCopy
from nemo_rl_mg.policy.optimizer import Optimizer


class Offload:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self.copies: dict[str, HostCopy] = defaultdict(HostCopy)
        # For each part that is on the host: the buffers that were saved, and those that were only freed.
        self._away: dict[str, tuple[list[Tensor], list[Tensor]]] = {}

    def hold(self, parts: Sequence[str]) -> None:
        """Have just these parts on the host. Gradients go with the optimizer, and come back as zeros."""
        for part in self._away.keys() - set(parts):
            self._bring_back(part)
        for part in set(parts) - self._away.keys():
            self._send_away(part)
        if self._device.type != "cpu":  # another process is about to ask for the memory
            torch.accelerator.synchronize()
            torch.accelerator.empty_cache()

    def _send_away(self, part: str) -> None:
        weights = self._optimizer.weights()
        if part == "weights":
            saved, freed = self._buffers(weights), []
        else:
            self._optimizer.megatron.zero_grad()
            # In float32 the optimizer's master weights are the model's own.
            saved = self._buffers(self._optimizer.state(), but_not=weights)
            freed = self._buffers(self._optimizer.gradients(), but_not=weights)
        self.copies[part].save(saved)
        for buffer in saved + freed:
            buffer.untyped_storage().resize_(0)
        self._away[part] = saved, freed

    def _bring_back(self, part: str) -> None:
        saved, freed = self._away.pop(part)
        for buffer in saved + freed:
            buffer.untyped_storage().resize_(len(buffer))
        self.copies[part].restore(saved)
        for buffer in freed:
            buffer.zero_()

    def _buffers(self, tensors: list[Tensor], but_not: Sequence[Tensor] = ()) -> list[Tensor]:
        """The whole of each one's memory on the device, once, as bytes."""
        seen = {0} | {tensor.untyped_storage().data_ptr() for tensor in but_not}
        buffers = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.device.type == self._device.type and storage.data_ptr() not in seen:
                seen.add(storage.data_ptr())
                buffers.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
        return buffers
