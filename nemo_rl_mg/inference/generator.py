"""All the engine's replicas, as one. Requests are coroutines in a thread, so they go on during training."""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, Self

from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import WorkerGroup, wait
from nemo_rl_mg.errors import WorkerDied
from nemo_rl_mg.inference.protocol import Completion, Request
from nemo_rl_mg.inference.replica import Replica
from nemo_rl_mg.weight_sync.transport import Link

log = logging.getLogger(__name__)

Complete = Callable[[Request], Awaitable[Completion]]


class Generator:
    def __init__(self, cluster: Cluster, stop_ids: set[int]) -> None:
        self._cluster, generation = cluster, cluster.recipe.generation
        count = cluster.recipe.generator_devices // generation.replica_devices
        self.replicas = [Replica(cluster, index, stop_ids) for index in range(count)]
        self._loads = Counter(
            {(replica, lane): 0 for replica in self.replicas for lane in range(generation.data_parallel)}
        )
        self.version: int | None = None  # of the weights that the engines hold
        self._is_connected, self._resumed = False, math.inf
        self._starting = {call: worker for replica in self.replicas for call, worker in replica.start().items()}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._serving = [self.submit(replica.serve()) for replica in self.replicas]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=5)

        futures.wait([self.submit(cancel_all())], timeout=10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.workers.kill()

    @property
    def workers(self) -> WorkerGroup:
        return WorkerGroup(worker for replica in self.replicas for worker in replica.workers)

    @property
    def running_since(self) -> float:
        """Infinite while it is paused or broken."""
        return math.inf if any(replica.failure for replica in self.replicas) else self._resumed

    def wait_until_started(self) -> None:
        wait(self._starting)

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    @contextmanager
    def place(self, cost: int) -> Iterator[Complete]:
        """The least loaded engine, for requests that should share its prefix cache."""
        replica, lane = place = min(self._loads, key=self._loads.__getitem__)
        self._loads[place] += cost
        try:
            yield lambda request: replica.complete(request, lane)
        finally:
            self._loads[place] -= cost

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Requests under way stay where they are."""
        self._resumed = math.inf
        for replica in self.replicas:
            self.submit(replica.turn.acquire()).result()
        try:
            yield
        finally:
            self._resumed = time.monotonic()
            for replica in self.replicas:
                self._loop.call_soon_threadsafe(replica.turn.release)

    def replace_dead(self, may_restart: bool, asleep: bool, making_room: Callable[[], Any]) -> int:
        """While paused. Returns how many replicas were started again, each inside the context `making_room()`."""
        for replica in self.replicas:
            replica.call("ping")
        dead = [replica for replica in self.replicas if replica.failure]
        for replica in dead:
            if not (may_restart and isinstance(replica.failure, WorkerDied)):
                raise replica.failure or AssertionError
            log.warning("%s Starting it again.", str(replica.failure).splitlines()[0])
            replica.workers.kill()
            self.version, self._is_connected = None, False
            with making_room():  # vLLM refuses to start unless its whole share of the device is free
                wait(replica.start())
                if asleep:
                    replica.workers.call("sleep")
        return len(dead)

    def load_from(self, trainers: WorkerGroup, version: int) -> None:
        """While paused. The trainer fills each bucket while the engines read the one before."""
        workers, self.version = self.workers, None
        link = Link(self._cluster.store, secrets.token_hex(), len(workers) + 1)
        is_shared = not self._cluster.recipe.generation.dedicated_devices
        if not self._is_connected:
            calls = trainers.submit("call", "connect", [(None if is_shared else link,)] * len(trainers))
            wait(
                calls
                | workers.submit(
                    "call", "connect", [(None if is_shared else link, rank) for rank in range(len(workers))]
                )
            )
            self._is_connected = True
        loading = workers.submit("call", "begin_load")
        while (parcels := wait(trainers.submit("call", "send_bucket") | loading))[0]:
            loading = workers.submit("call", "load", [(parcels[rank * is_shared],) for rank in range(len(workers))])
        workers.call("end_load", version)
        trainers.call("finish_sending")
        self.version = version

    def sleep(self) -> None:
        self.version = None
        with self.paused():
            for replica in self.replicas:
                replica.call("sleep")
                if replica.failure:
                    replica.workers.kill()  # the trainer is about to need the memory of those that are left
