"""What both ends of a sync know: the group that joins them, and how tensors lie in a bucket."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_mg.distributed.allocator import no_expandable_segments
from nemo_rl_mg.distributed.groups import Address, standalone_group

Weights = Iterator[tuple[str, Tensor]]
ALIGNMENT = 256  # of each tensor's first byte, so that the bytes can be viewed as any dtype


@dataclass(frozen=True)
class WeightSyncGroup:
    """A broadcast group: the trainer's first rank, and then every rank of every engine."""

    address: Address
    name: str
    size: int

    def join(self, rank: int, device: torch.device) -> dist.ProcessGroup:
        """Returns once all have joined."""
        return standalone_group(self.address, self.name, rank, self.size, device.type)


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # of its first byte in the bucket

    def view(self, bucket: Tensor) -> Tensor:
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return bucket[self.offset : end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class BucketMetadata:
    """All of a bucket that passes through the driver. Its bytes go by broadcast, or are read where they are."""

    tensors: list[TensorMetadata]
    size: int
    handle: bytes | None = None  # to its memory, for a colocated engine
    device_id: str = ""  # of the device that the handle is for


class Buffer:
    """Memory for one bucket. Each end has two, so that it works on one while the other is on its way."""

    def __init__(self, device: torch.device, is_shared: bool = False) -> None:
        self._needs_shared_memory = is_shared and device.type == "cpu"  # any of a GPU's memory has a handle
        self.data = torch.empty(0, dtype=torch.uint8, device=device)
        self.broadcast: dist.Work | None = None

    def wait(self) -> None:
        """Until its last broadcast has ended."""
        if self.broadcast is not None:
            self.broadcast.wait()
            self.broadcast = None

    def reserve(self, size: int) -> None:
        """What it holds is lost if it has to grow."""
        size = aligned(size)
        if len(self.data) >= size:
            return
        with no_expandable_segments():
            self.data = self.data.new_empty(0 if self._needs_shared_memory else size)
        if self._needs_shared_memory:
            self.data.set_(torch.UntypedStorage._new_shared(size))

    def release(self) -> None:
        """A GPU's memory is needed between syncs. A host's costs more to get again than to keep."""
        self.wait()
        if not self.data.is_cpu:
            self.data = self.data.new_empty(0)


def aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def device_id(device: torch.device) -> str:
    """The same in every process, unlike a GPU's index."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def finish_copies(device: torch.device) -> None:
    """Before another process uses the memory: it knows nothing of this one's streams."""
    if device.type == "cuda":
        torch.cuda.synchronize()


@contextmanager
def one_thread() -> Iterator[None]:
    """For copies beside a broadcast. More threads would wait for each other on cores that it is using."""
    threads = torch.get_num_threads()
    torch._C.set_num_threads(1)  # vLLM disables the public name
    try:
        yield
    finally:
        torch._C.set_num_threads(threads)
