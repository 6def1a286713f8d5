"""A run's checkpoints: which there are, which may be resumed, and which stay."""

import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_mg import files
from nemo_rl_mg.config.schema import Output
from nemo_rl_mg.errors import DamagedCheckpoint, InputError

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        return cls(folder, files.read_record(folder / "state.json", FORMAT))


def step_in_name(name: str) -> int | None:
    """12 for step_000012, and None if what follows step_ is no number."""
    digits = name.removeprefix("step_")
    return int(digits) if digits.isdigit() else None


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.path = run / "checkpoints"
        self._damaged: set[Path] = set()

    def folder(self, step: int) -> Path:
        return self.path / f"step_{step:06}"

    def newest_first(self) -> Iterator[Checkpoint]:
        """Without those that are damaged."""
        candidates = []
        for folder in self.path.glob("step_*"):
            step = step_in_name(folder.name)
            if step is not None and folder not in self._damaged:
                candidates.append((step, folder))
        for _, folder in sorted(candidates, reverse=True):
            try:
                yield Checkpoint.read(folder)
            except DamagedCheckpoint as error:
                self.pass_over(folder, error)

    def pass_over(self, folder: Path, error: DamagedCheckpoint) -> None:
        log.warning("The checkpoint %s is damaged, and is passed over: %s", folder.name, error)
        self._damaged.add(folder)

    def tidy(self, resumed: Checkpoint | None) -> None:
        """Set the damaged ones aside, and remove what a killed writer left."""
        if self._damaged and resumed is None:
            raise InputError(f"Every checkpoint in {self.path} is damaged. Move them away to start from the beginning.")
        while self._damaged:
            folder = self._damaged.pop()
            folder.rename(folder.with_name(f"damaged_{folder.name}_{time.time_ns()}"))
        for leftover in self.path.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, output: Output) -> None:
        """Only whole checkpoints count towards `keep_last`, so a draft or a damaged one never displaces a good one."""
        if output.keep_last is None:
            return
        saved = list(self.newest_first())
        best = _best_first(saved, output.best_metric)[: output.keep_best]
        for checkpoint in saved[output.keep_last :]:
            if checkpoint not in best:
                files.remove_folder(checkpoint.folder)


def _best_first(checkpoints: list[Checkpoint], metric: str) -> list[Checkpoint]:
    """Those that have the metric. Equal ones keep their order."""
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.state["validation"].get(metric) is not None]
    more_is_better = metric != "validation/loss"
    return sorted(scored, key=lambda checkpoint: checkpoint.state["validation"][metric], reverse=more_is_better)
