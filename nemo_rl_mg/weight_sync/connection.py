"""The driver's handle on both ends of a sync. It makes one call to each rank, whatever the model's size."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

import ray
import torch
import torch.distributed as dist

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.groups import Address
from nemo_rl_mg.distributed.workers import Shared, WorkerGroup, share
from nemo_rl_mg.errors import WorkerDied
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.resharding.plan import Bucket, Plan, Schedule
from nemo_rl_mg.weight_sync.checksums import compare_checksums
from nemo_rl_mg.weight_sync.group import WeightSyncGroup
from nemo_rl_mg.weight_sync.receiver import ColocatedReceiver, DedicatedReceiver, Receiver
from nemo_rl_mg.weight_sync.sender import Sender

if TYPE_CHECKING:
    from nemo_rl_mg.policy.worker import PolicyWorker


class SharedPlan:
    """A plan in Ray's object store, from which each rank fetches its own part. A chain's buckets are there once."""

    def __init__(self, plan: Plan) -> None:
        self._without_buckets: list[Shared[Schedule]] = []
        self._buckets: dict[tuple[int, ...], Shared[list[Bucket]]] = {}  # by chain
        for schedule in plan.schedules:
            self._without_buckets.append(share(replace(schedule, buckets=[])))
            if tuple(schedule.chain) not in self._buckets:
                self._buckets[tuple(schedule.chain)] = share(schedule.buckets)

    def schedule(self, rank: int) -> Schedule:
        schedule = ray.get(self._without_buckets[rank].reference)
        return replace(schedule, buckets=ray.get(self._buckets[tuple(schedule.chain)].reference))


class Connection:
    def __init__(self, recipe: ResolvedRecipe, store: Address) -> None:
        self._recipe = recipe
        self._group = WeightSyncGroup(store, secrets.token_hex(), size=recipe.devices)

    def open(self, trainers: "WorkerGroup[PolicyWorker]", engines: WorkerGroup[EngineWorker], plan: SharedPlan) -> None:
        group = self._group
        device = torch.device(self._recipe.cluster.device)
        first_engine = self._recipe.devices - len(engines)
        is_colocated = self._recipe.generation.is_colocated
        receiver_class = ColocatedReceiver if is_colocated else DedicatedReceiver
        shared = share(plan)  # once, and not in each rank's call

        def make_receiver(worker: EngineWorker, rank: int) -> Receiver:
            return receiver_class(worker, device, group, ray.get(shared.reference).schedule(first_engine + rank))

        self._receivers = engines.attach("receiver", make_receiver)
        invitations: list[bytes | None] = [None] * len(trainers)
        if is_colocated:
            wait(self._receivers.starting)
            invitations = self._receivers.call(lambda receiver: receiver.invitation)

        def make_sender(worker: "PolicyWorker", rank: int) -> Sender:
            schedule = ray.get(shared.reference).schedule(rank)
            return Sender(worker.held_weights, device, group, schedule, invitations[rank])

        self._senders = trainers.attach("sender", make_sender)
        wait([*self._senders.starting, *self._receivers.starting])  # together: each waits in the group for the others

    def sync(self, version: int) -> int:
        """Returns the bytes that went from device to device."""
        verify = self._recipe.generation.verify_weight_sync
        sending = self._senders.submit(lambda sender: sender.send(verify))
        receiving = self._receivers.submit(lambda receiver: receiver.receive(version, verify))
        reports = wait([*sending, *receiving])
        compare_checksums(reports[: len(sending)], reports[len(sending) :])
        return sum(report.sent_bytes for report in reports)

    def cancel(self) -> None:
        """Whatever the ranks are waiting for in it, they give up."""
        try:
            self._group.cancel()
        except dist.DistError as error:
            raise WorkerDied(f"The store at which the ranks meet does not answer: {error}") from error
