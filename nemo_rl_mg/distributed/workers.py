"""A group of workers, called as one. No wait for them outlasts their death."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nemo_rl_mg.distributed.host import read_pulse
from nemo_rl_mg.errors import InputError, RunError, WorkerDied

START_SECONDS = 120
POLL_SECONDS = 2


@dataclass(eq=False)
class Worker:
    name: str
    actor: Any
    log: Path
    heartbeat_seconds: float

    def __post_init__(self) -> None:
        self._pulse: bytes | None = None
        self._pulse_time = time.monotonic()

    def result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise type(error.cause)(*error.cause.args) from None
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise RunError(f"{self.name} failed with {cause}\nIts log is {self.log}") from error
        except ray.exceptions.RayError as error:
            cause = "its node ran out of memory" if "memory" in type(error).__name__.lower() else "its process ended"
            raise WorkerDied(f"{self.name} died: {cause}.\nIts log is {self.log}") from error

    def check_pulse(self) -> None:
        pulse, now = read_pulse(self.actor), time.monotonic()
        if pulse != self._pulse:
            self._pulse, self._pulse_time = pulse, now
        elif now - self._pulse_time > self.heartbeat_seconds + START_SECONDS * (pulse is None):
            raise WorkerDied(
                f"{self.name} froze: no sign of life for {now - self._pulse_time:.0f} s.\nIts log is {self.log}"
            )


Calls = dict[Any, Worker]  # the calls under way, and who makes each


def wait(calls: Calls) -> list[Any]:
    """Their results. The first failure ends the wait, since the others may be stuck waiting for that worker."""
    results, pending = {}, list(calls)
    while pending:
        done, pending = ray.wait(pending, timeout=POLL_SECONDS)
        for call in done:
            try:
                results[call] = calls[call].result(call)
            except RunError as error:
                raise _first_cause(error, calls) from error.__cause__
        for call in [] if done else pending:
            calls[call].check_pulse()
    return [results[call] for call in calls]


def _first_cause(error: RunError, calls: Calls) -> RunError:
    """A worker whose peer has died or failed may report its broken connection first."""
    errors = [error]
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=POLL_SECONDS)[0]:
        with suppress(InputError):
            try:
                calls[call].result(call)
            except RunError as other:
                errors.append(other)
    return min(errors, key=lambda error: (not isinstance(error, WorkerDied), "Connection" in str(error)))


class WorkerGroup(list[Worker]):
    def submit(self, entry: str, target: Any, arguments: Sequence[tuple[Any, ...]] | None = None) -> Calls:
        """Start `Host.run`, `Host.start` or `Host.call` on each worker, with arguments of its own."""
        pairs = zip(self, arguments or [()] * len(self), strict=True)
        return {getattr(worker.actor, entry).remote(target, *own): worker for worker, own in pairs}

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return wait(self.submit("run", function, [arguments] * len(self)))

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, [arguments] * len(self))

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return wait(self.submit("call", method, arguments))

    def kill(self) -> None:
        for worker in self:
            ray.kill(worker.actor)
        calls = list(self.submit("run", time.sleep, [(START_SECONDS,)] * len(self)))  # they fail once it has gone
        ray.wait(calls, num_returns=len(calls), timeout=5)

    @staticmethod
    def share(value: Any) -> Any:
        """An argument for several workers, which is stored once."""
        return ray.put(value)
