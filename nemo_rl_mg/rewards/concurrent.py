"""The driver's handle on the process in which async reward functions make many calls at once.

One call can spoil that process for all, by ending it or by blocking its event loop. Nothing then says which it was, so
none is blamed: each is handed back, to be made again in a process of its own.
"""

import asyncio
import itertools
import logging
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nemo_rl_mg.config.schema import Reward, Scoring
from nemo_rl_mg.rewards.calling import Outcome, RewardInput
from nemo_rl_mg.rewards.process import RewardProcess, timed_out

log = logging.getLogger(__name__)

CANCEL_SECONDS = 2  # an event loop that takes longer to cancel a call is blocked

Reply = Future[list[Outcome] | None]


class ConcurrentRewards:
    def __init__(self, rewards: list[Reward], scoring: Scoring, log_file: Path) -> None:
        self._rewards = rewards
        self._log_file = log_file
        self._timeout_seconds = scoring.timeout_seconds
        self._slots = asyncio.Semaphore(scoring.max_concurrent_calls)
        self._numbers = itertools.count()
        self._sender = ThreadPoolExecutor(1)  # a start or a large message would hold up the driver's event loop
        self._process: _Process | None = None
        self._has_blocked = False

    def close(self) -> None:
        self._sender.shutdown(wait=False, cancel_futures=True)
        if self._process:
            self._process.kill()

    async def call(self, reward_index: int, inputs: list[RewardInput]) -> list[Outcome] | None:
        """None hands the call back."""
        async with self._slots:  # the time limit starts only once it has one
            if self._has_blocked:
                return None
            process = await asyncio.wrap_future(self._sender.submit(self._running_process))
            number = next(self._numbers)
            reply = asyncio.wrap_future(process.expect(number))
            self._sender.submit(process.send, (number, reward_index, inputs))
            try:
                await asyncio.wait([reply], timeout=self._timeout_seconds)
            finally:
                is_overdue = not reply.done()
                if is_overdue:  # or cancelled, with its group
                    with suppress(RuntimeError):  # the pool has closed
                        self._sender.submit(process.send, (number, None, None))
            if not is_overdue:
                return reply.result()
            return await self._after_timeout(process, reply, len(inputs))

    async def _after_timeout(
        self, process: "_Process", reply: asyncio.Future[list[Outcome] | None], samples: int
    ) -> list[Outcome] | None:
        await asyncio.wait([reply], timeout=CANCEL_SECONDS)
        if reply.done() and not process.has_ended:
            return timed_out(self._timeout_seconds, samples)
        if not (reply.done() or self._has_blocked):
            self._has_blocked = True
            log.warning("An async reward blocks its event loop, so from now on each call takes a process of its own.")
        process.kill()
        return None

    def _running_process(self) -> "_Process":
        """On the sender's thread."""
        if self._process is None or self._process.has_ended:
            self._process = _Process(RewardProcess(self._rewards, self._log_file, is_concurrent=True))
        return self._process


class _Process:
    """One life of the process. When that ends, each call that is pending gets None."""

    def __init__(self, process: RewardProcess) -> None:
        process.start()
        self._process = process
        self._pending: dict[int, Reply] = {}
        self._lock = threading.Lock()
        self.has_ended = False
        threading.Thread(target=self._read_replies, name="rewards", daemon=True).start()

    def expect(self, number: int) -> Reply:
        reply: Reply = Future()
        with self._lock:
            if self.has_ended:
                reply.set_result(None)
            else:
                self._pending[number] = reply
        return reply

    def send(self, message: tuple[object, ...]) -> None:
        try:
            self._process.connection.send(message)
        except Exception:  # it has ended, or the inputs can't be pickled. Making the call again will say which.
            self.kill()

    def kill(self) -> None:
        with self._lock:
            self.has_ended = True
            pending, self._pending = self._pending, {}
        self._process.kill()
        for reply in pending.values():
            with suppress(InvalidStateError):
                reply.set_result(None)

    def _read_replies(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, outcomes = self._process.connection.recv()
                with self._lock:
                    reply = self._pending.pop(number, None)
                if reply:
                    reply.set_result(outcomes)
        self.kill()
