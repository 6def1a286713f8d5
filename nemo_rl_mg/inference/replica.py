"""The driver's side of one replica of the engine: the requests that it owes, and the task that keeps it going."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import Calls, wait
from nemo_rl_mg.inference.protocol import Completion, Request
from nemo_rl_mg.inference.worker import start_worker
from nemo_rl_mg.rollout.environment import call_within

CALL_SECONDS = 0.1  # how long new requests, finished ones and new weights may have to wait


@dataclass
class Owed:
    request: Request
    lane: int  # its data-parallel rank
    answer: asyncio.Future[Completion]
    is_sent: bool = False


class Replica:
    def __init__(self, cluster: Cluster, index: int, stop_ids: set[int]) -> None:
        self._cluster, self._index, self._stop_ids = cluster, index, stop_ids
        self._owed: dict[int, Owed] = {}
        self._has_work, self.turn = asyncio.Event(), asyncio.Lock()  # whoever has the turn may call the workers
        self.failure: Exception | None = None

    def start(self) -> Calls:
        """New workers, which will get every request that is still owed."""
        self.workers, self.failure = self._cluster.spawn_replica(self._index), None
        for owed in list(self._owed.values()):
            owed.is_sent = False
        common = self._cluster.recipe, self._stop_ids, self._cluster.store, secrets.token_hex()
        return self.workers.submit("start", start_worker, [(*common, rank) for rank in range(len(self.workers))])

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """A failure is kept for whoever can mend it."""
        try:
            return [] if self.failure else wait(self.workers.submit("call", method, arguments))
        except Exception as error:
            self.failure = error
            return []

    async def complete(self, request: Request, lane: int) -> Completion:
        owed = self._owed[request.id] = Owed(request, lane, asyncio.get_running_loop().create_future())
        self._has_work.set()
        return await owed.answer

    async def serve(self) -> None:
        steps = 1
        while await self._has_work.wait():
            async with self.turn:
                start = time.monotonic()
                if not self.failure:
                    await self._advance(steps)
                steps = min(steps + 1, 64) if time.monotonic() - start < CALL_SECONDS else max(1, steps // 2)
            if self.failure:
                await asyncio.sleep(CALL_SECONDS)
            elif not self._owed:
                self._has_work.clear()

    async def _advance(self, steps: int) -> None:
        generation = self._cluster.recipe.generation
        lanes: list[list[Request]] = [[] for _ in range(generation.data_parallel)]
        for owed in self._owed.values():
            if not owed.is_sent:
                lanes[owed.lane].append(owed.request)
                owed.is_sent = True
        arguments = [(requests, steps) for requests in lanes for _ in range(generation.tensor_parallel)]
        results = await call_within(None, self.call, "advance", arguments)
        for completion in (completion for result in results for completion in result):
            if not (answer := self._owed.pop(completion.id).answer).cancelled():
                answer.set_result(completion)
