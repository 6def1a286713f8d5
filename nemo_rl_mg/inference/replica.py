"""The driver's side of one replica of the engine: its pending requests, and the messages to and from it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.distributed.calls import Call, check_health, has_any_ended, wait
from nemo_rl_mg.distributed.workers import WorkerGroup
from nemo_rl_mg.errors import InputError, RunError, WorkerDied
from nemo_rl_mg.inference.requests import Completion, Orders, Request
from nemo_rl_mg.inference.worker import EngineWorker


@dataclass(frozen=True)
class PendingRequest:
    request: Request
    dp_rank: int
    completion: asyncio.Future[Completion]


class Replica:
    """Its coroutines run on the pool's event loop, and its other methods on the thread that owns the pool.

    A failure is not raised, but kept in `failure` for the pool, which may start the replica again.
    """

    def __init__(self, start_workers: Callable[[], WorkerGroup[EngineWorker]], generation: Generation) -> None:
        self._start_workers = start_workers
        self._generation = generation
        self._pending: dict[int, PendingRequest] = {}  # by the request's id, whether it has been sent or not
        self._unsent = Orders()
        self._has_unsent = asyncio.Event()
        self._messengers: list[asyncio.Task[None]] = []
        self.start()

    def start(self) -> None:
        """New processes. Wait for `workers.starting`, and then `connect`."""
        self.workers = self._start_workers()
        self.failure: Exception | None = None
        self._running: list[Call[None]] = []  # each rank's loop, unless it is paused

    async def connect(self) -> None:
        """The new workers get every request that is still pending."""
        await self.disconnect()
        self._unsent = Orders([(pending.dp_rank, pending.request) for pending in self._pending.values()])
        self._has_unsent.set()
        reporting_ranks = self._generation.reporting_ranks
        jobs = [self._send_orders(), *(self._collect_completions(rank) for rank in reporting_ranks)]
        self._messengers = [asyncio.create_task(self._until_failure(job)) for job in jobs]

    async def disconnect(self) -> None:
        for task in self._messengers:
            task.cancel()
        await asyncio.gather(*self._messengers, return_exceptions=True)

    async def complete(self, request: Request, dp_rank: int) -> Completion:
        """Cancelling this takes the request out of the engine."""
        completion: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._pending[request.id] = PendingRequest(request, dp_rank, completion)
        self._order(Orders(requests=[(dp_rank, request)]))
        try:
            return await completion
        except asyncio.CancelledError:
            self._order(Orders(cancelled=[request.id]))
            raise
        finally:
            del self._pending[request.id]

    def resume(self) -> None:
        if not (self._running or self.failure):
            self._running = self.workers.submit(lambda worker: worker.run_until_paused())

    def ask_to_pause(self) -> None:
        if self._running and not self.failure:
            self.workers.rank(0).submit_aside("inbox", lambda worker: worker.receive(Orders(pause=True)))

    def wait_until_paused(self) -> None:
        self.wait_for(self._running)
        self._running = []

    def check(self) -> None:
        """Looks for a failure, without waiting."""
        if self._running and has_any_ended(self._running):  # which only a failure does to a loop that is not paused
            self.wait_for(self._running)
        if self._running and not self.failure:
            with self._keeping_failure():
                check_health(self.workers.processes)

    def wait_for(self, calls: list[Call[None]]) -> None:
        if not self.failure:
            with self._keeping_failure():
                wait(calls)

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            self.failure = error

    def _order(self, orders: Orders) -> None:
        self._unsent.extend(orders)
        self._has_unsent.set()

    async def _send_orders(self) -> None:
        """One message at a time, so they arrive in order. What gathers meanwhile goes in the next."""
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            orders, self._unsent = self._unsent, Orders()
            await self._send(orders)

    def _send(self, orders: Orders) -> Call[None]:
        # No lambda here or for completions: these go at every turn of every agent, and a lambda is slow to pickle.
        (call,) = self.workers.rank(0).submit_aside("inbox", partial(EngineWorker.receive, orders=orders))
        return call

    async def _collect_completions(self, rank: int) -> None:
        while True:
            self._resolve(await self._take_completions(rank))

    async def _take_completions(self, rank: int) -> list[Completion]:
        """Their large arrays take a second call, since Ray must be told how many values a call will return.

        If the engine dies between the two, the requests are still pending, and its successor gets them.
        """
        reporter = self.workers.rank(rank)
        (call,) = reporter.submit_aside("outbox", EngineWorker.take_completions)
        message = await call
        if not message.held_back:
            return message.completions
        (storing,) = reporter.store_aside("outbox", lambda worker: worker.take_held_back(), len(message.held_back))
        return message.with_arrays(storing.arrays(await storing.call))

    def _resolve(self, completions: list[Completion]) -> None:
        for completion in completions:
            pending = self._pending.get(completion.id)
            if pending and not pending.completion.done():  # or else it was cancelled on its way here
                pending.completion.set_result(completion)

    async def _until_failure(self, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        except WorkerDied:
            pass  # the next `check`, or the next call, names the first cause among all ranks
        except Exception as error:
            self.failure = error
