"""When a run must save and stop: on a signal, or before its time is up."""

import logging
import math
import os
import signal
import threading
import time
from typing import Any, Self

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import StoppedEarly

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
SAFETY = 1.5
EXIT_SECONDS = 10


class Stopping:
    def __init__(self, recipe: Recipe, started: float | None) -> None:
        own = (started or time.time()) + 60 * (recipe.train.time_limit_minutes or math.inf)
        self._deadline = min(own, float(os.environ.get("SLURM_JOB_END_TIME") or "inf"))
        self._longest: dict[str, float] = {}
        self._signal: str | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> None:
        """Again after starting Ray, which takes SIGTERM for itself."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                self._handlers.setdefault(number, signal.signal(number, self._on_signal))

    def note(self, work: str, seconds: float) -> None:
        """Time is kept back for the longest that each kind of work has taken."""
        self._longest[work] = max(seconds, self._longest.get(work, 0))

    def check(self, *work_ahead: str) -> None:
        """Raises StoppedEarly after a signal, or if there is no time for this work and then a save."""
        save = self._longest.get("save", self._longest.get("loading", 0))  # which is a first guess at it
        needed = SAFETY * (save + sum(self._longest.get(work, 0) for work in work_ahead)) + EXIT_SECONDS
        if self._signal or time.time() + needed > self._deadline:
            raise StoppedEarly(f"Stopped by {self._signal or 'the time limit'}")

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._signal == "SIGINT":
            raise KeyboardInterrupt
        self._signal = signal.Signals(number).name
        os.write(2, b"\nSaving and stopping." + b" Ctrl-C again stops at once." * (number == signal.SIGINT) + b"\n")
