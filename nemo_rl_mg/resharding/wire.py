"""Point-to-point transfers in a process group of their own, which a rank can give up on and survive."""

import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_mg.distributed.groups import standalone_group
from nemo_rl_mg.errors import RunError

CANCEL_POLL_SECONDS = 0.5
NCCL_POLL_SECONDS = 1e-4
# By default, NCCL's watchdog ends a process whose peer has failed. With this, it only aborts the group.
CLEAN_UP_ONLY = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}

Transfers = list[tuple[int, Tensor]]  # a peer, and contiguous bytes


class Cancelled(RunError):
    """Another rank has failed."""

    def __init__(self, message: str = "Connection given up, since another rank has failed.") -> None:
        super().__init__(message)


class Wire:
    """Whatever may wait for a peer runs on a thread, which is left behind once `is_cancelled()`."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Returns once all ranks have made theirs."""
        self._group: Any = None
        self.device = device
        self.sent_bytes = 0
        self._is_cancelled = is_cancelled
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        if size > 1:
            probe = torch.zeros(1, device=device)
            with patch.dict(os.environ, CLEAN_UP_ONLY):
                self.wait(self._in_background(lambda: self._join(store, rank, size, probe)))

    def start(self, sends: Transfers, receives: Transfers) -> Future[None]:
        """All at once. Two ranks must list their messages to each other in the same order."""
        self.sent_bytes += sum(data.nbytes for _, data in sends)
        if not (sends or receives):
            done: Future[None] = Future()
            done.set_result(None)
            return done
        transfer = self._transfer_by_gloo if self._gpu is None else self._transfer_by_nccl
        return self._in_background(lambda: transfer(sends, receives))

    def wait(self, future: Future[None]) -> None:
        while not futures.wait([future], CANCEL_POLL_SECONDS).done:
            if self._is_cancelled():
                raise Cancelled
        future.result()

    def __del__(self) -> None:
        self.close()  # or else NCCL would wait for its peers to close too

    def close(self) -> None:
        """It waits for no peer. On a GPU, it also ends any kernel that is still waiting for one."""
        if self._group is not None:
            self._group.abort()
            self._group = None

    def _join(self, store: dist.Store, rank: int, size: int, probe: Tensor) -> None:
        self._group = standalone_group(store, rank, size, self.device.type)
        self._group.broadcast([probe]).wait()  # NCCL connects at its first call, which must be one of all ranks

    def _post(self, sends: Transfers, receives: Transfers) -> list[dist.Work]:
        works = [self._group.recv([data], peer, 0) for peer, data in receives]
        works += [self._group.send([data], peer, 0) for peer, data in sends]
        return works

    def _transfer_by_gloo(self, sends: Transfers, receives: Transfers) -> None:
        for work in self._post(sends, receives):
            work.wait()

    def _transfer_by_nccl(self, sends: Transfers, receives: Transfers) -> None:
        """As one batch: NCCL would run single calls in turn, and make a communicator for each pair of ranks."""
        self._group._start_coalescing()
        self._post(sends, receives)
        work = self._group._end_coalescing()
        # `wait` would return at once, and make the stream wait in its place, with the caller's copies behind it.
        while not work.is_completed():
            time.sleep(NCCL_POLL_SECONDS)
        work.wait()  # which raises its error

    def _in_background(self, function: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()

        def run() -> None:
            try:
                if self._gpu is not None:
                    torch.accelerator.set_device_index(self._gpu)  # each thread has a current device of its own
                function()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="wire", daemon=True).start()
        return future
