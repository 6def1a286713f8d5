"""What a run shows: its stages, a progress bar with the time left, and one line a step."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

SHOWN = {
    "train/reward": "reward {:6.3f}",
    "train/loss": "loss {:7.4f}",
    "train/grad_norm": "norm {:6.2f}",
    "train/token_mult_prob_error": "error {:.5f}",
    "train/response_length": "length {:5.1f}",
    "timing/train/total_step_time": "{:5.1f} s",
    "validation/reward": "validation {:.3f}",
    "validation/loss": "validation loss {:.4f}",
}
TIMED_STEPS = 20  # the time left is worked out from the mean of the last so many


class Terminal(logging.Handler):
    """Also shows what the package logs."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            self._console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self._console.print(record.getMessage())

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        with self._console.status(name):
            yield
        self._console.print(f"{name}: {time.monotonic() - start:.0f} s", style="dim")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        self._step_seconds: deque[float] = deque(maxlen=TIMED_STEPS)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        with self._progress:
            self._task = self._progress.add_task("", total=steps, completed=done)
            yield

    def show(self, step: int, metrics: dict[str, float]) -> None:
        parts = [template.format(metrics[name]) for name, template in SHOWN.items() if name in metrics]
        if self._progress and step > 0:  # step 0 only validates
            self._step_seconds.append(metrics["timing/train/total_step_time"])
            time_left = f"{self._time_left(step)} left"
            self._progress.update(self._task, completed=step, description=time_left)
            if not self._console.is_terminal:  # a log has no bar to show it
                parts.append(time_left)
        if parts:
            digits = len(str(self._steps))
            self._console.print("  ".join([f"step {step:{digits}}/{self._steps}", *parts]))

    def _time_left(self, step: int) -> timedelta:
        steps_left = self._steps - step
        seconds = steps_left * sum(self._step_seconds) / len(self._step_seconds)
        return timedelta(seconds=round(seconds))


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the package's messages to this handler meanwhile, and not to the program's own. It is closed afterwards."""
    logger = logging.getLogger("nemo_rl_mg")
    level = logger.level
    propagates = logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
        logger.setLevel(level)
        logger.propagate = propagates
