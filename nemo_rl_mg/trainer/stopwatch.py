"""The time that each phase of a step takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = time.monotonic()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """A phase inside another does not count towards the outer one."""
        start = time.monotonic() - sum(self._seconds.values())
        try:
            yield
        finally:
            self._seconds[phase] += time.monotonic() - sum(self._seconds.values()) - start

    def lap(self) -> dict[str, float]:
        """Each phase since the last lap, and their total, which leaves out validation."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        start, self._started = self._started, time.monotonic()
        return {**seconds, "total_step_time": self._started - start - seconds.get("validation", 0)}
