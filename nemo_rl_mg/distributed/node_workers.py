"""A worker on a node, not on a device, whose methods are coroutines that run side by side."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from nemo_rl_mg.distributed.actor import set_environment
from nemo_rl_mg.errors import InputError, WorkerDied
from nemo_rl_mg.processes import die_with_parent

MOST_CALLS = 100_000  # at once. Its caller has the real limit.


class _NodeActor:
    def __init__(self, environment: dict[str, str], make: Callable[[], Any]) -> None:
        die_with_parent()
        set_environment(environment)
        self._worker = make()

    async def call(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        try:
            return await method(self._worker, *arguments)
        except InputError as error:
            return error  # raised, it would arrive inside Ray's own, with a traceback for its message


class NodeWorker[Worker]:
    def __init__(self, name: str, make: Callable[[], Worker], environment: dict[str, str], placement: Any) -> None:
        self._name = name
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=placement, max_concurrency=MOST_CALLS)(_NodeActor)
        self._actor: Any = actor_class.remote(environment, make)

    async def call[Result](self, method: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        """`method` is one of the worker's class. Cancelling the wait cancels it on the node."""
        reference = self._actor.call.remote(method, *arguments)
        try:
            result: Result | InputError = await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except ray.exceptions.RayActorError as error:
            raise WorkerDied(f"{self._name} has died.") from error
        if isinstance(result, InputError):
            raise result
        return result

    def kill(self) -> None:
        ray.kill(self._actor)
