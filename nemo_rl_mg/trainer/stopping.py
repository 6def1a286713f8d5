"""When a run must save and stop: on a signal, or before its time is up."""

import math
import os
import signal
import threading
import time
from typing import Any, Literal, Self

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import StoppedEarly

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
SAFETY = 1.5  # work is allowed this many times the longest that it has taken
EXIT_SECONDS = 10

Work = Literal["loading", "step", "validation", "save"]


class Stopping:
    """A signal only sets a flag. The run stops at the next `check`, where it is safe to."""

    def __init__(self, recipe: Recipe, started: float | None) -> None:
        own_deadline = (started or time.time()) + 60 * (recipe.train.time_limit_minutes or math.inf)
        job_deadline = float(os.environ.get("SLURM_JOB_END_TIME") or "inf")
        self._deadline = min(own_deadline, job_deadline)
        self._longest: dict[Work, float] = {}
        self._signal: str | None = None
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> None:
        """Again after starting Ray, which takes SIGTERM for itself."""
        if threading.current_thread() is not threading.main_thread():
            return  # where Python allows no handler
        for number in SIGNALS:
            earlier = signal.signal(number, self._on_signal)
            self._earlier_handlers.setdefault(number, earlier)

    @property
    def is_signalled(self) -> bool:
        return self._signal is not None

    def note(self, work: Work, seconds: float) -> None:
        """Time is kept back for the longest that each kind of work has taken."""
        self._longest[work] = max(seconds, self._longest.get(work, 0))

    def check(self, *work_ahead: Work) -> None:
        """Raises StoppedEarly after a signal, or if there is no time for this work and then a save."""
        if self._signal:
            raise StoppedEarly(f"Stopped by {self._signal}")
        save_seconds = self._longest.get("save", self._longest.get("loading", 0))  # which is a first guess at it
        work_seconds = sum(self._longest.get(work, 0) for work in work_ahead)
        if time.time() + SAFETY * (work_seconds + save_seconds) + EXIT_SECONDS > self._deadline:
            raise StoppedEarly("Stopped by the time limit")

    def check_before_step(self, validates: bool) -> None:
        if validates:
            self.check("step", "validation")
        else:
            self.check("step")

    def _on_signal(self, number: int, frame: object) -> None:
        message = "Saving and stopping."
        if number == signal.SIGINT:
            if self._signal == "SIGINT":
                raise KeyboardInterrupt
            message += " Ctrl-C again stops at once."
        self._signal = signal.Signals(number).name
        os.write(2, f"\n{message}\n".encode())  # not `print`, whose lock the interrupted code may hold
