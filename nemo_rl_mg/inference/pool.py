"""All the engine's replicas, as one. Requests are coroutines on their own thread, so they go on during training."""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import POLL_SECONDS, wait
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import WorkerGroup, join_groups, start_workers
from nemo_rl_mg.errors import WorkerDied, with_remedy
from nemo_rl_mg.inference.balancer import Balancer, Complete
from nemo_rl_mg.inference.launch import start_worker
from nemo_rl_mg.inference.replica import Replica
from nemo_rl_mg.inference.worker import EngineWorker

log = logging.getLogger(__name__)

INTERRUPT_SECONDS = 0.2


def start_engines(cluster: Cluster, stop_ids: set[int], reads_weights: bool = False) -> "EnginePool":
    """Returns at once: call `wait_until_started`. Unless it `reads_weights` from the model's folder, sync some."""
    recipe = cluster.recipe
    store = cluster.store

    def start_replica(index: int) -> WorkerGroup[EngineWorker]:
        world = secrets.token_hex()  # a replica that starts again must not find its old entries in the store
        processes = cluster.spawn_replica(index)
        return start_workers(
            processes, "engine", lambda rank: start_worker(recipe, stop_ids, reads_weights, store, world, rank)
        )

    return EnginePool(recipe, start_replica)


class EnginePool:
    """It starts paused. Only `resume`, `run` and `reserve` are for engines that are not."""

    def __init__(self, recipe: ResolvedRecipe, start_replica: Callable[[int], WorkerGroup[EngineWorker]]) -> None:
        generation = recipe.generation
        count = recipe.generator_devices // generation.replica_devices
        self.replicas = [Replica(partial(start_replica, index), generation) for index in range(count)]
        self.restarts = 0
        self._max_restarts = recipe.cluster.max_restarts
        self._balances_load = generation.balance_load
        ranks = range(generation.data_parallel)
        self._balancer = Balancer([partial(one.complete, dp_rank=rank) for one in self.replicas for rank in ranks])
        self._resumed_at = math.inf
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        futures.wait([self._submit(self._cancel_everything())], timeout=10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.workers.kill()

    @property
    def workers(self) -> WorkerGroup[EngineWorker]:
        """Every rank of every replica."""
        return join_groups(replica.workers for replica in self.replicas)

    @property
    def running_since(self) -> float:
        """Infinite while it is paused or broken."""
        return math.inf if self._failed() else self._resumed_at

    def wait_until_started(self) -> None:
        self._connect(self.replicas)
        if self._balances_load:  # all replicas are alike
            self._balancer.capacity = self.replicas[0].workers.call(lambda worker: worker.engine.capacity)[0]

    def reserve(self, tokens: int) -> AbstractContextManager[Complete]:
        """The least loaded engine, for requests that should share its prefix cache. Only within a coroutine."""
        return self._balancer.reserve(tokens)

    def run[Result](
        self,
        work: Coroutine[Any, Any, Result],
        recover: Callable[[], None],
        interrupt: Callable[[], None] | None = None,
    ) -> Result:
        """Wait for a coroutine that makes requests, and watch the engines meanwhile.

        When one fails, `recover` must get it going again, or raise. `interrupt` is called often, and may raise.
        """
        result = self._submit(work)
        checked_at = time.monotonic()
        try:
            while not futures.wait([result], INTERRUPT_SECONDS).done:
                if interrupt:
                    interrupt()
                if time.monotonic() - checked_at > POLL_SECONDS:
                    for replica in self.replicas:
                        replica.check()
                    checked_at = time.monotonic()
                if self._failed():
                    recover()
            return result.result()
        finally:
            result.cancel()

    def pause(self) -> None:
        """After the decoding step that is under way. Requests stay where they are."""
        self._resumed_at = math.inf
        for replica in self.replicas:
            replica.ask_to_pause()
        for replica in self.replicas:
            replica.wait_until_paused()

    def resume(self) -> None:
        for replica in self.replicas:
            replica.resume()
        self._resumed_at = time.monotonic()

    def sleep(self) -> None:
        self._call_all(lambda worker: worker.sleep())
        for replica in self._failed():
            replica.workers.kill()  # the trainer is about to need the memory of its other ranks

    def wake_weights(self) -> None:
        self.workers.call(lambda worker: worker.engine.wake_weights())

    def wake_kv_cache(self) -> None:
        self.workers.call(lambda worker: worker.engine.wake_kv_cache())

    def find_dead(self) -> list[Replica]:
        """Raises any other failure, and a death once there have been `cluster.max_restarts`."""
        self._call_all(lambda worker: None)
        dead = []
        for replica in self.replicas:
            if replica.failure is None:
                continue
            if not isinstance(replica.failure, WorkerDied) or self.restarts >= self._max_restarts:
                raise replica.failure
            dead.append(replica)
        return dead

    def restart(self, replicas: list[Replica]) -> None:
        """They come back awake and paused, with the requests that they owed."""
        for replica in replicas:
            log.warning("%s", with_remedy(replica.failure, "Starting it again."))
            self._submit(replica.disconnect()).result()
            replica.workers.kill()
            replica.start()
            self.restarts += 1
        self._connect(replicas)

    def _failed(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.failure]

    def _call_all(self, method: Callable[[EngineWorker], None]) -> None:
        """All at once. A replica's failure is kept, and does not stop the others."""
        calls = {replica: replica.workers.submit(method) for replica in self.replicas if not replica.failure}
        for replica, own in calls.items():
            replica.wait_for(own)

    def _connect(self, replicas: list[Replica]) -> None:
        wait([call for replica in replicas for call in replica.workers.starting], may_stall=True)
        for replica in replicas:
            self._submit(replica.connect()).result()

    def _submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> futures.Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _cancel_everything(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=5)
