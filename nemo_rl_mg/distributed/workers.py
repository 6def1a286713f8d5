"""A group of workers, called as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nemo_rl_mg.errors import InputError, RunError


@dataclass(frozen=True)
class Worker:
    name: str
    actor: Any
    log: Path

    async def call(self, method: str, *arguments: Any) -> Any:
        with self.explaining_failure():
            return await self.actor.call.remote(method, *arguments)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(*error.cause.args) from None
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise RunError(f"{self.name} failed with {cause}\nIts log is {self.log}") from error
        except ray.exceptions.RayError as error:
            raise RunError(f"{self.name} died: {str(error).splitlines()[-1]}\nIts log is {self.log}") from error


Calls = dict[Any, Worker]  # the calls under way, and who makes each


def wait(calls: Calls) -> list[Any]:
    """Their results. The first failure ends the wait, since the others may be stuck waiting for that worker."""
    results, pending = {}, list(calls)
    while pending:
        (done,), pending = ray.wait(pending)
        with calls[done].explaining_failure():
            results[done] = ray.get(done)
    return [results[call] for call in calls]


class WorkerGroup(list[Worker]):
    def submit(self, entry: str, target: Any, arguments: Sequence[tuple[Any, ...]]) -> Calls:
        """Start `Host.run`, `Host.start` or `Host.call` on each worker, with arguments of its own."""
        return {getattr(worker.actor, entry).remote(target, *own): worker for worker, own in zip(self, arguments, strict=True)}

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return wait(self.submit("run", function, [arguments] * len(self)))

    def start(self, make: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        wait(self.submit("start", make, arguments))

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, [arguments] * len(self))

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return wait(self.submit("call", method, arguments))

    @staticmethod
    def share(value: Any) -> Any:
        """An argument for several workers, which is stored once."""
        return ray.put(value)
