"""An engine's end of a sync. It runs beside each engine rank."""

from collections.abc import Iterator
from typing import NoReturn

import torch

from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.resharding.exchange import Arrival, Exchange, unpack
from nemo_rl_mg.resharding.plan import Schedule
from nemo_rl_mg.resharding.slices import Box
from nemo_rl_mg.weight_sync.checksums import add_checksum
from nemo_rl_mg.weight_sync.group import SyncReport, WeightSyncGroup, copying_beside
from nemo_rl_mg.weight_sync.handover import EngineEnd


class ColocatedReceiver:
    """The trainer rank on its device follows the `schedule` for it, and hands each bucket over."""

    def __init__(self, worker: EngineWorker, device: torch.device, group: WeightSyncGroup, schedule: Schedule) -> None:
        self._worker = worker
        self._group = group
        self._schedule = schedule
        self._trainer = EngineEnd(device, group)
        self.invitation: bytes | None = self._trainer.invitation

    def receive(self, version: int, verify: bool) -> SyncReport:
        arrivals = self._trainer.arrivals(len(self._schedule.buckets))
        with copying_beside(self._group):
            return SyncReport(0, load_buckets(self._worker, self._schedule, arrivals, version, verify))


class DedicatedReceiver:
    """It is a member of the group itself, and passes its buckets on to the next replica."""

    invitation: bytes | None = None

    def __init__(self, worker: EngineWorker, device: torch.device, group: WeightSyncGroup, schedule: Schedule) -> None:
        """Returns once the group has all its ranks."""
        self._worker = worker
        self._group = group
        self._wire = group.join(schedule.rank, device)
        self._exchange = Exchange(schedule, self._wire)

    def receive(self, version: int, verify: bool) -> SyncReport:
        arrivals = self._exchange.run(_holds_nothing)
        sent_before = self._wire.sent_bytes
        with self._exchange.releasing(), copying_beside(self._group):
            checksums = load_buckets(self._worker, self._exchange.schedule, arrivals, version, verify)
        return SyncReport(self._wire.sent_bytes - sent_before, checksums)


Receiver = ColocatedReceiver | DedicatedReceiver


def load_buckets(
    worker: EngineWorker, schedule: Schedule, arrivals: Iterator[Arrival], version: int, verify: bool
) -> dict[int, dict[str, int]]:
    """Returns the checksums of a `SyncReport`. If it fails, the engine refuses to generate until a later one ends."""
    checksums: dict[str, int] = {}
    worker.begin_load()
    for index, data in arrivals:
        bucket = schedule.buckets[index]
        worker.engine.weights.load(unpack(bucket, data))
        if verify:
            for name, _, matrices in unpack(bucket, data):
                for box, matrix in matrices.items():
                    add_checksum(checksums, name, box, matrix)
    worker.engine.weights.finish()
    worker.set_version(version)
    return {schedule.chain[0]: checksums}


def _holds_nothing(name: str, box: Box) -> NoReturn:
    raise AssertionError(f"The plan has an engine send {name}.")
