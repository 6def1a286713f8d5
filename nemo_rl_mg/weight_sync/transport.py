"""Weights from the trainer to the engines, in buckets: by broadcast, or as a handle to memory on a shared device.

Each side has two buckets, so that filling, sending and reading go on at once. The driver carries each bucket's
`Parcel` from sender to receiver, and asks for a bucket only when the one before the last has been delivered.
"""

import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from nemo_rl_mg.distributed.allocator import no_expandable_segments
from nemo_rl_mg.distributed.groups import Address, standalone_group
from nemo_rl_mg.errors import RunError

Weights = Iterator[tuple[str, Tensor]]
Entry = tuple[str, torch.dtype, tuple[int, ...], int]  # a tensor's name, type, shape and first byte
ALIGNMENT = 256


@dataclass(frozen=True)
class Link:
    """A broadcast group: the trainer's first rank, and every rank of every engine."""

    address: Address
    name: str
    size: int


@dataclass(frozen=True)
class Parcel:
    contents: list[Entry]
    size: int
    handle: bytes | None = None
    device_id: str = ""


class _Bucket:
    def __init__(self, device: torch.device, is_shared: bool = False) -> None:
        self._is_shared = is_shared and device.type == "cpu"
        self.data = torch.empty(0, dtype=torch.uint8, device=device)
        self.moving: Any = None  # its broadcast

    def settle(self, size: int = 0) -> None:
        """Wait until it has arrived, and make it at least this large."""
        if self.moving:
            self.moving.wait()
        self.moving, size = None, size + -size % ALIGNMENT
        if len(self.data) < size:
            with no_expandable_segments():
                self.data = self.data.new_empty(0 if self._is_shared else size)
            if self._is_shared:
                self.data.set_(torch.UntypedStorage._new_shared(size))

    def release(self) -> None:
        """A GPU's memory is needed between syncs. A host's costs more to get again than to keep."""
        self.settle()
        if not self.data.is_cpu:
            self.data = self.data.new_empty(0)


class Sender:
    """Every trainer rank has one, since an export needs them all. Without a `link`, each serves its own device."""

    def __init__(
        self, weights: Callable[[], Weights], device: torch.device, bucket_bytes: int, link: Link | None
    ) -> None:
        self._weights, self._device, self._bucket_bytes, self._link = weights, device, bucket_bytes, link
        self._is_needed = link is None or torch.distributed.get_rank() == 0
        if link and self._is_needed:
            self._group = standalone_group(link.address, link.name, 0, link.size, device.type)
        self._buckets = [_Bucket(device, is_shared=link is None) for _ in range(2)]
        self._parcels: Iterator[Parcel] | None = None

    def send(self) -> Parcel | None:
        """The next bucket. None ends a sync, and the call after it starts another."""
        self._parcels = self._parcels or self._fill_buckets()
        with one_thread():
            parcel = next(self._parcels, None)
        if parcel is None:
            self._parcels = None
        return parcel

    def finish(self) -> None:
        """Once the receivers have."""
        for bucket in self._buckets:
            bucket.release()

    def _fill_buckets(self) -> Iterator[Parcel]:
        contents: list[Entry] = []
        size = 0
        for name, tensor in self._weights():
            if contents and size + tensor.nbytes > self._bucket_bytes:
                yield self._post(contents, size)
                contents, size = [], 0
            contents.append((name, tensor.dtype, tuple(tensor.shape), size))
            if self._is_needed:
                with torch._C.DisableTorchFunction():
                    self._buckets[0].settle(max(tensor.nbytes, self._bucket_bytes))
                    _view(self._buckets[0].data, contents[-1]).copy_(tensor)
            size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        yield self._post(contents, size)

    def _post(self, contents: list[Entry], size: int) -> Parcel:
        bucket = self._buckets[0]
        self._buckets.reverse()
        if self._link is None:
            _wait_for(self._device)
            return Parcel(
                contents, size, bytes(ForkingPickler.dumps(reduce_tensor(bucket.data))), _identity(self._device)
            )
        if self._is_needed:
            bucket.moving = self._group.broadcast([bucket.data[:size]])
        return Parcel(contents, size)


class Receiver:
    def __init__(self, device: torch.device, link: Link | None, rank: int) -> None:
        self._device = device
        self._group = link and standalone_group(link.address, link.name, rank + 1, link.size, device.type)
        self._buckets = [_Bucket(device) for _ in range(2)]
        self._under_way: list[Entry] = []

    def receive(self, parcel: Parcel | None) -> Weights:
        """Views of a bucket: copy what must outlive the loop over them. A broadcast's come with the next parcel."""
        if self._group:
            self._buckets.reverse()
            arriving, arrived = self._buckets
            if parcel:
                arriving.settle(parcel.size)
                arriving.moving = self._group.broadcast([arriving.data[: parcel.size]])
            contents, self._under_way = self._under_way, parcel.contents if parcel else []
            arrived.settle()
            yield from ((entry[0], _view(arrived.data, entry)) for entry in contents)
        elif parcel and parcel.handle:
            data = self._open(parcel.handle, parcel.device_id)
            yield from ((entry[0], _view(data, entry)) for entry in parcel.contents)
            _wait_for(self._device)
        for bucket in [] if parcel else self._buckets:
            bucket.release()

    def _open(self, handle: bytes, device_id: str) -> Tensor:
        if device_id != _identity(self._device):
            raise RunError(f"An engine on {_identity(self._device)} was sent weights that are on {device_id}.")
        rebuild, arguments = pickle.loads(handle)
        if self._device.type == "cuda":  # each process may number the GPUs in its own way
            arguments = (*arguments[:6], torch.cuda.current_device(), *arguments[7:])
        return rebuild(*arguments)


@contextmanager
def one_thread() -> Iterator[None]:
    """For copies beside a broadcast. More threads would wait for each other on cores that it is using."""
    threads = torch.get_num_threads()
    torch._C.set_num_threads(1)  # vLLM disables the public name
    try:
        yield
    finally:
        torch._C.set_num_threads(threads)


def _view(data: Tensor, entry: Entry) -> Tensor:
    _, dtype, shape, start = entry
    return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def _wait_for(device: torch.device) -> None:
    """Another process is about to use the memory."""
    if device.type == "cuda":
        torch.cuda.synchronize()
