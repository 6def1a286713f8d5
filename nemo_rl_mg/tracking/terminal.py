"""What a run shows: its stages, a progress bar with the time left, and one line a step."""

import logging
import time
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


class Terminal(logging.Handler):
    """Also shows what the package logs."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno > logging.INFO
        self._console.print("Warning: " * is_warning + record.getMessage(), style="yellow" if is_warning else None)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        with self._console.status(name):
            yield
        self._console.print(f"{name}: {time.monotonic() - start:.0f} s", style="dim")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._steps, self._seconds = steps, list[float]()
        self._progress = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        with self._progress:
            self._task = self._progress.add_task("", total=steps, completed=done)
            yield

    def show(self, step: int, metrics: dict[str, float]) -> None:
        parts = [f"step {step:{len(str(self._steps))}}/{self._steps}"]
        parts += [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
        if self._progress and step:
            self._seconds = [*self._seconds[-19:], metrics["timing/train/total_step_time"]]
            left = f"{timedelta(seconds=round((self._steps - step) * sum(self._seconds) / len(self._seconds)))} left"
            self._progress.update(self._task, completed=step, description=left)
            parts += [] if self._console.is_terminal else [left]
        if len(parts) > 1:
            self._console.print("  ".join(parts))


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
