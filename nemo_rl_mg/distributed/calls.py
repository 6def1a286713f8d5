"""Calls to other processes. No wait for one outlasts the process's death, or its progress."""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nemo_rl_mg.distributed.heartbeat import Deadlines, Heartbeat, read_heartbeat
from nemo_rl_mg.errors import InputError, RunError, WorkerDied
from nemo_rl_mg.files import has_no_room

START_SECONDS = 120  # that a process may take, on top of the deadline, for its first heartbeat
POLL_SECONDS = 2
FRAMES_SHOWN = 8  # of a stuck worker's stack. Its log has them all.


class Process:
    """A `WorkerActor`, as the driver knows it."""

    def __init__(self, name: str, actor: Any, log: Path, deadlines: Deadlines) -> None:
        self.name = name
        self.actor = actor
        self.log = log
        self.deadlines = deadlines
        self._heartbeat: Heartbeat | None = None
        self._heard_at = time.monotonic()

    def stuck_at(self) -> list[str]:
        """Its stack, if it has stalled. Raises WorkerDied if it has frozen."""
        heartbeat = read_heartbeat(self.actor._actor_id.hex())
        if heartbeat != self._heartbeat:
            self._heartbeat = heartbeat
            self._heard_at = time.monotonic()
        silence = time.monotonic() - self._heard_at
        allowed = self.deadlines.heartbeat_seconds + (START_SECONDS if heartbeat is None else 0)
        if silence > allowed:
            raise WorkerDied(f"{self.name} froze: no sign of life for {silence:.0f} s.\nIts log is {self.log}")
        return heartbeat.stuck_at if heartbeat else []

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turns Ray's errors into ours."""
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise type(error.cause)(*error.cause.args) from None
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise RunError(f"{self.name} failed with {cause}\nIts log is {self.log}") from error
        except ray.exceptions.RayError as error:
            cause = "its node ran out of memory" if "memory" in type(error).__name__.lower() else "its process ended"
            if has_no_room(self.log.parent):  # a worker can't start, or print, without its log
                cause += f", and the disk of {self.log.parent} is full"
            raise WorkerDied(f"{self.name} died: {cause}.\nIts log is {self.log}") from error


@dataclass(frozen=True, eq=False)
class Call[Result]:
    """One that is under way. Give it to `wait`, or await it."""

    process: Process
    reference: Any  # Ray's ObjectRef

    def result(self) -> Result:
        with self.process.naming_errors():
            return ray.get(self.reference)

    def __await__(self) -> Generator[Any, None, Result]:
        with self.process.naming_errors():
            return (yield from self.reference.__await__())


def wait[Result](calls: Sequence[Call[Result]], may_stall: bool = False) -> list[Result]:
    """Their results. The first failure ends the wait, since the others may be stuck waiting for that worker.

    `may_stall` is for long work that reports no progress, such as building a model or writing a checkpoint.
    """
    pending = {call.reference: call for call in calls}
    results = {}
    while pending:
        ended, _ = ray.wait(list(pending), timeout=POLL_SECONDS)
        for reference in ended:
            call = pending.pop(reference)
            try:
                results[call] = call.result()
            except RunError as error:
                cause = _first_cause(error, calls)
                raise cause from cause.__cause__
        if not ended:
            check_health([call.process for call in pending.values()], may_stall)
    return [results[call] for call in calls]


def has_any_ended(calls: Sequence[Call[Any]]) -> bool:
    ended, _ = ray.wait([call.reference for call in calls], timeout=0)
    return bool(ended)


def check_health(processes: Sequence[Process], may_stall: bool = False) -> None:
    """Of processes that work together. Raises WorkerDied if one has frozen, or if none is getting on.

    While one still makes progress, the others may only be waiting for it.
    """
    stacks = {process: process.stuck_at() for process in processes}
    if may_stall or not all(stacks.values()):
        return
    suspect = _suspect(stacks)
    raise WorkerDied(
        f"{suspect.name} is stuck: no progress for cluster.stall_seconds, {suspect.deadlines.stall_seconds:g}.\n"
        f"{''.join(stacks[suspect][-FRAMES_SHOWN:])}Its log is {suspect.log}"
    )


def _suspect(stacks: dict[Process, list[str]]) -> Process:
    """One stuck rank stalls all of its peers. It is not waiting in a collective, and few others are where it is."""
    ranks_at = Counter(stack[-1] for stack in stacks.values())

    def innocence(process: Process) -> tuple[bool, int]:
        frame = stacks[process][-1]
        is_waiting = "/torch/distributed/" in frame or ".wait()" in frame or "synchronize(" in frame
        return is_waiting, ranks_at[frame]

    return min(stacks, key=innocence)


def _first_cause(error: RunError, calls: Sequence[Call[Any]]) -> RunError:
    """A worker whose peer has died or failed may report its broken connection first."""
    by_reference = {call.reference: call for call in calls}
    ended, _ = ray.wait(list(by_reference), num_returns=len(calls), timeout=POLL_SECONDS)
    errors = [error]
    for reference in ended:
        try:
            by_reference[reference].result()
        except RunError as other:
            errors.append(other)
        except InputError:
            continue
    deaths = [one for one in errors if isinstance(one, WorkerDied)]
    own_faults = [one for one in errors if "Connection" not in str(one)]
    return [*deaths, *own_faults, error][0]
