"""An engine's end of a sync: it checks each bucket, and hands its tensors over. It runs beside each engine rank."""

import pickle

import torch
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.folder import trained_shapes
from nemo_rl_mg.weight_sync.buckets import (
    BucketMetadata,
    Buffer,
    TensorMetadata,
    WeightSyncGroup,
    device_id,
    finish_copies,
    one_thread,
)

DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`


class Receiver:
    """Every rank gets every tensor whole, and its engine keeps the slice that it serves.

    Without a `group` it is colocated, and reads the buckets of the trainer rank on its own device.
    """

    def __init__(
        self, worker: EngineWorker, recipe: ResolvedRecipe, group: WeightSyncGroup | None = None, rank: int = 0
    ) -> None:
        self._worker = worker
        self._device = torch.device(recipe.cluster.device)
        self._shapes = trained_shapes(hub.fetch(recipe.model.name), worker.engine.config)
        self._process_group = group.join(1 + rank, self._device) if group else None
        self._free = Buffer(self._device)
        self._in_flight = Buffer(self._device)
        self._in_flight_tensors: list[TensorMetadata] = []
        self._missing: dict[str, tuple[int, ...]] = {}

    def begin(self) -> None:
        self._worker.begin_load()
        self._missing = dict(self._shapes)

    def receive(self, bucket: BucketMetadata) -> None:
        self._tick_off(bucket.tensors)
        with one_thread():
            if self._process_group is None:
                self._load(bucket.tensors, self._open_handle(bucket))
                finish_copies(self._device)  # the trainer will fill that memory again
                return
            # This bucket arrives while the one before it is loaded.
            arriving = self._free
            arriving.reserve(bucket.size)
            arriving.broadcast = self._process_group.broadcast([arriving.data[: bucket.size]])
            self._load_in_flight()
            self._free, self._in_flight = self._in_flight, arriving
            self._in_flight_tensors = bucket.tensors

    def finish(self, version: int) -> None:
        self._load_in_flight()
        self._free.release()
        self._in_flight.release()
        if self._missing:
            raise RunError(f"The engine was not sent {min(self._missing)}.")
        self._worker.engine.weights.finish()
        self._worker.set_version(version)

    def _tick_off(self, tensors: list[TensorMetadata]) -> None:
        for tensor in tensors:
            if self._missing.pop(tensor.name, None) != tensor.shape:
                sent = f"{tensor.name} as {list(tensor.shape)}"
                raise RunError(f"The engine was sent {sent}: twice, misshapen, or not of this model.")

    def _load_in_flight(self) -> None:
        self._in_flight.wait()
        tensors, self._in_flight_tensors = self._in_flight_tensors, []
        self._load(tensors, self._in_flight.data)

    def _load(self, tensors: list[TensorMetadata], data: Tensor) -> None:
        if tensors:
            self._worker.engine.weights.load((tensor.name, tensor.view(data)) for tensor in tensors)

    def _open_handle(self, bucket: BucketMetadata) -> Tensor:
        if bucket.handle is None or bucket.device_id != device_id(self._device):
            raise RunError(f"An engine on {device_id(self._device)} was sent weights that are on {bucket.device_id}.")
        rebuild, arguments = pickle.loads(bucket.handle)
        arguments = list(arguments)
        if self._device.type == "cuda":
            arguments[DEVICE_ARGUMENT] = torch.cuda.current_device()  # each process may number the GPUs in its own way
        return rebuild(*arguments)
