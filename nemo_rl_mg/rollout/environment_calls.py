"""Calls one instance of the user's environment, always on one thread, as sqlite and browsers need."""

import asyncio
import inspect
import logging
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nemo_rl_mg.config import schema

log = logging.getLogger(__name__)

METHODS = ("reset", "step", "on_limit", "close")
STUCK_SECONDS = 3  # for which `close` waits behind a call that has not returned


class EnvironmentFailed(Exception):
    """It costs only its own episode."""


class _Thread:
    """It is left behind if a call never returns, which an executor's would not allow."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any], float] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="environment", daemon=True).start()

    def submit(self, function: Callable[[], Any], seconds: float) -> Future[Any]:
        result: Future[Any] = Future()
        self._calls.put((result, function, seconds))
        return result

    def end_when_idle(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        runner = asyncio.Runner()  # it makes its loop only if a method is async
        for result, function, seconds in iter(self._calls.get, None):
            if not result.set_running_or_notify_cancel():
                continue
            try:
                value = function()
                if inspect.iscoroutine(value):
                    value = runner.run(asyncio.wait_for(value, seconds))
                result.set_result(value)
            except (SystemExit, StopIteration) as error:  # one would end the event loop, and the other can't be awaited
                result.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                result.set_exception(error)
        runner.close()


class EnvironmentCalls:
    """If all its methods are async, they run on the rollouts' event loop, where instances can share a client.

    Otherwise the instance has a thread of its own.
    """

    def __init__(self, environment_class: Any, settings: schema.Environment) -> None:
        self._class = environment_class
        self._settings = settings
        methods = [getattr(environment_class, name) for name in METHODS if hasattr(environment_class, name)]
        is_async = all(inspect.iscoroutinefunction(method) for method in methods)
        self._thread = None if is_async else _Thread()
        self.instance: Any = None

    async def create(self) -> None:
        def create() -> None:
            self.instance = self._class(**self._settings.options)

        await self.call(create)

    async def call(self, function: Callable[[], Any]) -> Any:
        """`function` may give a coroutine."""
        seconds = self._settings.timeout_seconds
        in_thread = self._thread.submit(function, seconds) if self._thread else None
        try:
            try:
                async with asyncio.timeout(seconds) as limit:
                    value = asyncio.wrap_future(in_thread) if in_thread else function()
                    return await value if inspect.isawaitable(value) else value
            except TimeoutError:
                if in_thread and in_thread.done() and not in_thread.cancelled():
                    return in_thread.result()  # it was this loop that was held up, not the environment
                raise
        except (Exception, SystemExit) as error:
            if isinstance(error, TimeoutError) and limit.expired():
                raise EnvironmentFailed(f"It took more than environment.timeout_seconds, {seconds:g}.") from None
            raise EnvironmentFailed(traceback.format_exc()) from None

    async def close(self) -> None:
        """Its failure costs the episode nothing, since that has ended."""
        try:
            if hasattr(self._class, "close"):
                await self._wait_for_thread()
                await self.call(self._close_instance)
        except EnvironmentFailed as error:
            log.warning("The environment's close failed. %s", str(error).strip().splitlines()[-1])
        finally:
            if self._thread:
                self._thread.end_when_idle()

    def _close_instance(self) -> Any:
        return None if self.instance is None else self.instance.close()

    async def _wait_for_thread(self) -> None:
        """If that is stuck in a call, another takes over: to be closed there is better than not at all."""
        if self._thread is None:
            return
        is_free = asyncio.wrap_future(self._thread.submit(lambda: None, STUCK_SECONDS))
        await asyncio.wait([is_free], timeout=STUCK_SECONDS)
        if is_free.done():
            return
        is_free.cancel()
        if self.instance is None:  # it is still being made, so only its own thread will know when to
            self._thread.submit(self._close_instance, self._settings.timeout_seconds)
            raise EnvironmentFailed("It has not been made yet.")
        self._thread.end_when_idle()
        self._thread = _Thread()
