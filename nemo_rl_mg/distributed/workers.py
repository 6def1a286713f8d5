"""Typed handles on groups of workers.

A call is a function of the worker, which is sent to each process and runs there:

    workers.call(lambda worker: worker.export(folder))

So mypy checks the method and its arguments, and an editor follows them, though the driver never imports the worker's
module. The function takes along whatever it names: name local variables in it, and not `self`.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import ray

from nemo_rl_mg.distributed.calls import START_SECONDS, Call, Process, wait
from nemo_rl_mg.distributed.object_store import StoredArray, padded, passing_references

# An engine's process has two more threads, which pass messages while its own thread is decoding.
SideThread = Literal["inbox", "outbox"]
SIDE_THREADS: dict[SideThread, int] = {"inbox": 1, "outbox": 1}


@dataclass(frozen=True)
class Shared[Value]:
    """An argument for several workers, which Ray stores once."""

    reference: Any


def share[Value](value: Value) -> Shared[Value]:
    """Any stored arrays in it stay where they are."""
    with passing_references():
        return Shared(ray.put(value))


ShapesAndDtypes = list[tuple[tuple[int, ...], np.dtype]]


@dataclass(frozen=True)
class Storing:
    """A call that leaves its arrays in the object store, and returns only their shapes and dtypes."""

    call: Call[ShapesAndDtypes]
    references: list[Any]

    def arrays(self, result: ShapesAndDtypes) -> list[StoredArray]:
        """From the result of `call`."""
        return [StoredArray(reference, *about) for reference, about in zip(self.references, result, strict=True)]


def _store(process: Process, remote_method: Any, count: int, *arguments: Any, **options: Any) -> Storing:
    returned = remote_method.options(num_returns=1 + count, **options).remote(*arguments)
    first, *references = returned if count else [returned]  # Ray gives a single value without a list
    return Storing(Call(process, first), references)


def _as_return_values(method: Callable[..., list[np.ndarray]], *arguments: Any) -> object:
    """In the worker: what `_store` has told Ray to expect."""
    arrays = method(*arguments)
    first = [(array.shape, array.dtype) for array in arrays]
    return [first, *map(padded, arrays)] if arrays else first


@dataclass(frozen=True)
class Member:
    process: Process
    name: str  # of the worker, in that process


class WorkerGroup[Worker]:
    """Workers of one type, in the order of their ranks."""

    def __init__(self, members: Iterable[Member], starting: Iterable[Call[None]] = ()) -> None:
        self._members = list(members)
        self.starting = list(starting)  # the calls that make them

    def __len__(self) -> int:
        return len(self._members)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A function for a worker names a handle on workers, perhaps by way of `self`.")

    @property
    def processes(self) -> list[Process]:
        return [member.process for member in self._members]

    def rank(self, rank: int) -> "WorkerGroup[Worker]":
        return WorkerGroup([self._members[rank]])

    def call[Result](self, method: Callable[[Worker], Result], may_stall: bool = False) -> list[Result]:
        return wait(self.submit(method), may_stall)

    def submit[Result](self, method: Callable[[Worker], Result]) -> list[Call[Result]]:
        return [Call(one.process, one.process.actor.call.remote(one.name, method)) for one in self._members]

    def submit_each[Argument, Result](
        self, method: Callable[[Worker, Argument], Result], arguments: Sequence[Shared[Argument]]
    ) -> list[Call[Result]]:
        """With an argument for each worker."""
        calls: list[Call[Result]] = []
        for member, argument in zip(self._members, arguments, strict=True):
            calls.append(
                Call(member.process, member.process.actor.call.remote(member.name, method, argument.reference))
            )
        return calls

    def submit_aside[Result](self, thread: SideThread, method: Callable[[Worker], Result]) -> list[Call[Result]]:
        """It runs beside whatever the worker is doing, so the method must be safe for that."""
        calls: list[Call[Result]] = []
        for member in self._members:
            remote_method = member.process.actor.call_aside.options(concurrency_group=thread, enable_task_events=False)
            calls.append(Call(member.process, remote_method.remote(member.name, method)))
        return calls

    def store_each[Argument](
        self,
        method: Callable[[Worker, Argument], list[np.ndarray]],
        arguments: Sequence[Shared[Argument]],
        counts: Sequence[int],
    ) -> list[Storing]:
        """Like `submit_each`. On each worker the method gives its count of arrays, which stay on that node."""
        storing = partial(_as_return_values, method)
        return [
            _store(one.process, one.process.actor.call, count, one.name, storing, argument.reference)
            for one, argument, count in zip(self._members, arguments, counts, strict=True)
        ]

    def store_aside(
        self, thread: SideThread, method: Callable[[Worker], list[np.ndarray]], count: int
    ) -> list[Storing]:
        """Like `submit_aside`. The method gives `count` arrays, which stay on the worker's node."""
        storing = partial(_as_return_values, method)
        return [
            _store(one.process, one.process.actor.call_aside, count, one.name, storing, concurrency_group=thread)
            for one in self._members
        ]

    def attach[Other](self, name: str, make: Callable[[Worker, int], Other]) -> "WorkerGroup[Other]":
        """Start `make(worker, rank)` beside each of these, in the place of any earlier worker of that name."""
        starting: list[Call[None]] = []
        for rank, member in enumerate(self._members):
            starting.append(Call(member.process, member.process.actor.attach.remote(name, make, member.name, rank)))
        return WorkerGroup([Member(process, name) for process in self.processes], starting)

    def kill(self) -> None:
        """Returns once the processes have gone, and their memory with them."""
        for process in self.processes:
            ray.kill(process.actor)
        failing = [process.actor.run.remote(time.sleep, START_SECONDS) for process in self.processes]
        ray.wait(failing, num_returns=len(failing), timeout=5)


def start_workers[Worker](processes: list[Process], name: str, make: Callable[[int], Worker]) -> WorkerGroup[Worker]:
    """Start `make(rank)` in each process. Wait for the group's `starting` before calling it."""
    starting: list[Call[None]] = []
    for rank, process in enumerate(processes):
        starting.append(Call(process, process.actor.start.remote(name, make, rank)))
    return WorkerGroup([Member(process, name) for process in processes], starting)


def join_groups[Worker](groups: Iterable[WorkerGroup[Worker]]) -> WorkerGroup[Worker]:
    return WorkerGroup(member for group in groups for member in group._members)


def run_in[Result](processes: list[Process], function: Callable[[int], Result]) -> list[Call[Result]]:
    """Start `function(rank)` in each process. It needs no worker."""
    return [Call(process, process.actor.run.remote(function, rank)) for rank, process in enumerate(processes)]
