"""How a trainer rank gives buckets to the engine on its own device: by a handle to their memory, through a pipe.

They can't share a process group, since NCCL takes only one rank for each device. So an engine's death can't break the
trainer's group either.
"""

import multiprocessing
import pickle
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.progress import mark_progress
from nemo_rl_mg.resharding.exchange import Arrival, Exchange, Read
from nemo_rl_mg.resharding.wire import CANCEL_POLL_SECONDS, Cancelled
from nemo_rl_mg.weight_sync.group import WeightSyncGroup

DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`


class EngineEnd:
    def __init__(self, device: torch.device, group: WeightSyncGroup) -> None:
        self._device = device
        self._group = group
        self._pipe, other_end = multiprocessing.Pipe()
        with other_end:
            self.invitation = bytes(ForkingPickler.dumps(other_end))  # for the `TrainerEnd`, which can use it once

    def arrivals(self, count: int) -> Iterator[Arrival]:
        """A bucket's memory is reused once the next has been asked for."""
        owner, handles = _receive(self._pipe, self._group)
        if owner != _device_id(self._device):
            raise RunError(f"An engine on {_device_id(self._device)} was sent weights that are on {owner}.")
        buffers = [self._open(handle) for handle in handles]
        for _ in range(count):
            index = _receive(self._pipe, self._group)
            yield Arrival(index, buffers[index % len(buffers)])
            _finish_copies(self._device)
            self._pipe.send("loaded")
            mark_progress()

    def _open(self, handle: bytes) -> Tensor:
        rebuild, arguments = pickle.loads(handle)
        arguments = list(arguments)
        if self._device.type == "cuda":
            arguments[DEVICE_ARGUMENT] = torch.cuda.current_device()  # each process may number the GPUs in its own way
        return rebuild(*arguments)


class TrainerEnd:
    def __init__(self, invitation: bytes, device: torch.device, group: WeightSyncGroup) -> None:
        self._pipe: Connection = pickle.loads(invitation)
        self._device = device
        self._group = group

    def hand_over(self, exchange: Exchange, read: Read) -> None:
        """Run the exchange, and have the engine load each bucket that arrives."""
        exchange.allocate()
        handles = [bytes(ForkingPickler.dumps(reductions.reduce_tensor(buffer))) for buffer in exchange.incoming]
        self._pipe.send((_device_id(self._device), handles))
        for arrival in exchange.run(read):
            _finish_copies(self._device)
            self._pipe.send(arrival.index)
            _receive(self._pipe, self._group)


def _receive(pipe: Connection, group: WeightSyncGroup) -> Any:
    while not pipe.poll(CANCEL_POLL_SECONDS):
        if group.is_cancelled():
            raise Cancelled
    try:
        return pipe.recv()
    except EOFError:
        raise Cancelled from None


def _device_id(device: torch.device) -> str:
    """The same in every process, unlike a GPU's index."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def _finish_copies(device: torch.device) -> None:
    """Before the other process uses the memory: it knows nothing of this one's streams. NCCL's may go on."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
