"""Weights from the trainer to the engines, in buckets: by broadcast, or as a handle to memory on a shared device.

There are two buckets, so that one fills while the other is read. The driver carries each bucket's `Parcel` from
sender to receiver, and asks for a bucket only when the one before the last has been read.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from nemo_rl_mg.distributed.groups import Address, standalone_group
from nemo_rl_mg.errors import RunError

Weights = Iterator[tuple[str, Tensor]]
ALIGNMENT = 256


@dataclass(frozen=True)
class Link:
    """A broadcast group: the trainer's first rank, and every rank of every engine."""

    address: Address
    name: str
    size: int


@dataclass(frozen=True)
class Parcel:
    contents: list[tuple[str, torch.dtype, tuple[int, ...], int]]  # each tensor's name, type, shape and first byte
    size: int
    handle: bytes | None
    device_id: str


class Sender:
    """Every trainer rank has one, since an export needs them all. Without a `link`, each serves its own device."""

    def __init__(
        self, weights: Callable[[], Weights], device: torch.device, bucket_bytes: int, link: Link | None
    ) -> None:
        self._weights, self._device, self._bucket_bytes, self._link = weights, device, bucket_bytes, link
        self._is_needed = link is None or torch.distributed.get_rank() == 0
        if link and self._is_needed:
            self._group = standalone_group(link.address, link.name, 0, link.size, device.type)
        self._parcels: Iterator[Parcel] | None = None

    def send(self) -> Parcel | None:
        """The next bucket. None ends a sync, and the call after it starts another."""
        self._parcels = self._parcels or self._fill_buckets()
        parcel = next(self._parcels, None)
        if parcel is None:
            self._parcels = None
        return parcel

    def _fill_buckets(self) -> Iterator[Parcel]:
        bucket = spare = torch.empty(0, dtype=torch.uint8, device=self._device)
        contents: list[Any] = []
        size = 0
        for name, tensor in self._weights():
            if contents and size + tensor.nbytes > self._bucket_bytes:
                yield self._post(bucket, contents, size)
                bucket, spare, contents, size = spare, bucket, [], 0
            contents.append((name, tensor.dtype, tuple(tensor.shape), size))
            if self._is_needed:
                if len(bucket) < size + tensor.nbytes:  # only while it is empty
                    bucket = self._new_bucket(max(tensor.nbytes, self._bucket_bytes))
                _view(bucket, *contents[-1][1:]).copy_(tensor)
            size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        yield self._post(bucket, contents, size)

    def _new_bucket(self, size: int) -> Tensor:
        size += -size % ALIGNMENT
        if self._link is None and self._device.type == "cpu":
            return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _post(self, bucket: Tensor, contents: list[Any], size: int) -> Parcel:
        if self._link is None:
            _wait_for(self._device)
            return Parcel(contents, size, bytes(ForkingPickler.dumps(reduce_tensor(bucket))), _identity(self._device))
        if self._is_needed:
            self._sending = self._group.broadcast([bucket[:size]])  # it ends once the receivers have their parcel
        return Parcel(contents, size, None, "")


class Receiver:
    def __init__(self, device: torch.device, link: Link | None, rank: int) -> None:
        self._device = device
        self._group = link and standalone_group(link.address, link.name, rank + 1, link.size, device.type)

    def receive(self, parcel: Parcel) -> Weights:
        """Views of the bucket. Copy whatever must outlive the loop over them."""
        if parcel.handle is None:
            bucket = torch.empty(parcel.size, dtype=torch.uint8, device=self._device)
            self._group.broadcast([bucket]).wait()  # type: ignore[union-attr]
        else:
            bucket = self._open(parcel.handle, parcel.device_id)
        for name, *place in parcel.contents:
            yield name, _view(bucket, *place)  # type: ignore[arg-type]
        _wait_for(self._device)

    def _open(self, handle: bytes, device_id: str) -> Tensor:
        if device_id != _identity(self._device):
            raise RunError(f"An engine on {_identity(self._device)} was sent weights that are on {device_id}.")
        rebuild, arguments = pickle.loads(handle)
        if self._device.type == "cuda":  # each process numbers the GPUs in its own way
            arguments = (*arguments[:6], torch.cuda.current_device(), *arguments[7:])
        return rebuild(*arguments)


def _view(bucket: Tensor, dtype: torch.dtype, shape: tuple[int, ...], start: int) -> Tensor:
    return bucket[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def _wait_for(device: torch.device) -> None:
    """Another process is about to use the memory."""
    if device.type == "cuda":
        torch.cuda.synchronize()
