"""Frees a device for its generator. Megatron's tensors are views of a few buffers, so the buffers' memory moves."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from nemo_rl_mg.policy.optimizer import Optimizer


class Offload:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._away: dict[str, list[tuple[UntypedStorage, int, Tensor | None]]] = {}

    def hold(self, parts: Sequence[str]) -> None:
        """Have just these parts on the host. Gradients go with the optimizer, and come back as zeros."""
        for part in self._away.keys() - set(parts):
            for storage, size, saved in self._away.pop(part):
                storage.resize_(size)
                _ = _bytes(storage).zero_() if saved is None else _bytes(storage).copy_(saved)
        for part in set(parts) - self._away.keys():
            self._away[part] = []
            for storage, matters in self._storages(part):
                self._away[part].append(
                    (storage, storage.nbytes(), _bytes(storage).to("cpu", copy=True) if matters else None)
                )
                storage.resize_(0)
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()

    def _storages(self, part: str) -> Iterator[tuple[UntypedStorage, bool]]:
        """Each once, with whether its contents matter."""
        weights = self._optimizer.weights()
        tensors = [(weight, True) for weight in weights]
        if part == "optimizer":
            self._optimizer.megatron.zero_grad()
            tensors = [(one, False) for one in self._optimizer.gradients()]
            tensors += [(one, True) for one in self._optimizer.state()]
        # In float32 the optimizer's master weights are the model's own.
        seen = {0} | {weight.untyped_storage().data_ptr() for weight in weights if part == "optimizer"}
        for tensor, matters in tensors:
            if (storage := tensor.untyped_storage()).data_ptr() not in seen and tensor.device == weights[0].device:
                seen.add(storage.data_ptr())
                yield storage, matters


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
