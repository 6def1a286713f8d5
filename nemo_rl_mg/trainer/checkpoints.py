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


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.path, self._damaged = run / "checkpoints", set[Path]()

    def folder(self, step: int) -> Path:
        return self.path / f"step_{step:06}"

    def newest_first(self) -> Iterator[Checkpoint]:
        folders = [folder for folder in self.path.glob("step_*") if folder.name[5:].isdigit()]
        for folder in sorted(set(folders) - self._damaged, key=lambda folder: -int(folder.name[5:])):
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
        if output.keep_last is not None:
            saved = list(self.newest_first())
            scored = [one for one in saved if one.state["validation"].get(output.best_metric) is not None]
            sign = 1 if output.best_metric == "validation/loss" else -1
            best = sorted(scored, key=lambda one: sign * one.state["validation"][output.best_metric])[
                : output.keep_best
            ]
            for one in saved[output.keep_last :]:
                if one not in best:
                    files.remove_folder(one.folder)
