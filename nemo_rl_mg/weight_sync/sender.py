"""The trainer's end of a sync: it packs the exported weights into buckets. It runs beside each trainer rank."""

from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from nemo_rl_mg.weight_sync.buckets import (
    BucketMetadata,
    Buffer,
    TensorMetadata,
    Weights,
    WeightSyncGroup,
    aligned,
    device_id,
    finish_copies,
    one_thread,
)


class Sender:
    """Every rank goes through `export_weights()`, which gathers each tensor whole from all of them.

    With a `group`, rank 0 broadcasts the buckets, and the others keep nothing. Without one, each rank fills buckets
    of its own, for the colocated engine on its device.
    """

    def __init__(
        self,
        export_weights: Callable[[], Weights],
        device: torch.device,
        bucket_bytes: int,
        group: WeightSyncGroup | None = None,
        rank: int = 0,
    ) -> None:
        self._export_weights = export_weights
        self._device = device
        self._bucket_bytes = bucket_bytes
        self._is_colocated = group is None
        self._process_group = group.join(0, device) if group and rank == 0 else None
        self._filling = Buffer(device, is_shared=self._is_colocated)
        self._in_flight = Buffer(device, is_shared=self._is_colocated)
        self._buckets: Iterator[BucketMetadata] = iter(())

    def begin(self) -> None:
        self._buckets = self._fill_buckets()

    def send_next(self) -> BucketMetadata | None:
        """None after the last. It overwrites the bucket before the last, which the engines must be done with."""
        with one_thread():
            return next(self._buckets, None)

    def finish(self) -> None:
        """Once the engines have."""
        self._filling.release()
        self._in_flight.release()

    def _fill_buckets(self) -> Iterator[BucketMetadata]:
        """A tensor is never split: one that is larger than a bucket gets a larger bucket to itself."""
        tensors: list[TensorMetadata] = []
        size = 0
        for name, tensor in self._export_weights():
            if tensors and size + tensor.nbytes > self._bucket_bytes:
                yield self._send(tensors, size)
                tensors, size = [], 0
            metadata = TensorMetadata(name, tensor.dtype, tuple(tensor.shape), offset=size)
            if self._is_colocated or self._process_group is not None:
                self._copy_in(tensor, metadata)
            tensors.append(metadata)
            size += aligned(tensor.nbytes)
        yield self._send(tensors, size)

    def _copy_in(self, tensor: Tensor, metadata: TensorMetadata) -> None:
        # A trainer on a CPU has a function mode on, which would cost more than the copy of a small tensor does.
        with torch._C.DisableTorchFunction():
            self._filling.wait()
            self._filling.reserve(max(tensor.nbytes, self._bucket_bytes))  # it grows only at a bucket's first tensor
            metadata.view(self._filling.data).copy_(tensor)

    def _send(self, tensors: list[TensorMetadata], size: int) -> BucketMetadata:
        full = self._filling
        self._filling, self._in_flight = self._in_flight, full
        if self._is_colocated:
            finish_copies(self._device)
            handle = bytes(ForkingPickler.dumps(reduce_tensor(full.data)))
            return BucketMetadata(tensors, size, handle, device_id(self._device))
        if self._process_group is not None:
            full.broadcast = self._process_group.broadcast([full.data[:size]])  # it does not wait
        return BucketMetadata(tensors, size)
