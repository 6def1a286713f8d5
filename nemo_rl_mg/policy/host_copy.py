"""Room on the host for some of a device's tensors. It is pinned, so copies run at the bus's speed, and it is kept."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, so one large buffer could take twice its size.
BLOCK_BYTES = 256 << 20


class HostCopy:
    """The tensors must be contiguous. Copies are queued on the device's stream, and only the device reads them."""

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []

    def save(self, tensors: Sequence[Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors)
        allocated = sum(len(block) for block in self.blocks)
        if size != allocated:  # the first time, and once the optimizer has made its moments
            self.blocks.clear()
            for start in range(0, size, BLOCK_BYTES):
                block_bytes = min(BLOCK_BYTES, size - start)
                self.blocks.append(torch.empty(block_bytes, dtype=torch.uint8, pin_memory=not tensors[0].is_cpu))
        for on_device, on_host in self._pairs(tensors):
            on_host.copy_(on_device, non_blocking=True)

    def restore(self, tensors: Sequence[Tensor]) -> None:
        for on_device, on_host in self._pairs(tensors):
            on_device.copy_(on_host, non_blocking=True)

    def swap(self, tensors: Sequence[Tensor]) -> None:
        """The device needs room for one block more."""
        for on_device, on_host in self._pairs(tensors):
            leaving = on_device.clone()
            on_device.copy_(on_host, non_blocking=True)
            on_host.copy_(leaving, non_blocking=True)

    def _pairs(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The tensors' bytes lie end to end in the blocks. Gives each stretch that is in one tensor and one block.

        tensors     a a a a a a b b b
        blocks      0 0 0 0 1 1 1 1 2
        stretches   0 0 0 0 1 1 2 2 3
        """
        position = 0
        for tensor in tensors:
            rest = tensor.detach().view(-1).view(torch.uint8)
            while len(rest):
                block, offset = divmod(position, BLOCK_BYTES)
                size = min(len(rest), BLOCK_BYTES - offset)
                yield rest[:size], self.blocks[block][offset : offset + size]
                rest = rest[size:]
                position += size
