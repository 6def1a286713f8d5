"""The time that each phase of a step takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StepTimer:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = time.monotonic()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another does not count towards the outer one."""
        started = time.monotonic()
        counted_before = sum(self._seconds.values())
        try:
            yield
        finally:
            in_inner_phases = sum(self._seconds.values()) - counted_before
            self._seconds[name] += time.monotonic() - started - in_inner_phases

    def totals(self) -> dict[str, float]:
        """Each phase since the restart, and the step's whole time, which leaves out validation."""
        elapsed = time.monotonic() - self._started
        return {**self._seconds, "total_step_time": elapsed - self._seconds.get("validation", 0)}
