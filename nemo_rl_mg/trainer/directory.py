"""The run directory, which one run has to itself."""

import fcntl
import json
import logging
import math
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe, dump_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.checkpoints import FORMAT, Checkpoints


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Without a last line that a crash cut short."""
    file = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}") from error


class RunDirectory:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe, self.path = recipe, Path(recipe.output.dir)
        self.checkpoints = Checkpoints(self.path)

    def __enter__(self) -> Self:
        try:
            if not (self.path / "logs/lock").exists() and not (self.path / "recipe.yaml").exists():
                for name in ("hf", "adapter", "metrics.jsonl", "checkpoints", "rollouts"):
                    if (self.path / name).exists():
                        raise InputError(f"output.dir: {self.path} is not a run's, and its {name} would be lost.")
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / "logs/lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel lets go of it, however we end
        except BlockingIOError:
            self._lock.close()
            raise InputError(f"output.dir: another run is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"output.dir: {self.path} can't be written: {error}") from error
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def log_handler(self) -> logging.Handler:
        handler = logging.FileHandler(self.path / "logs/driver.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        return handler

    def is_finished(self, identity: dict[str, Any]) -> bool:
        """Also refuses a run of another identity, which can't go on from what is here."""
        steps, saved, note = (
            self._recipe.train.steps,
            next(self.checkpoints.newest_first(), None),
            self.path / "hf.json",
        )
        exported = files.read_record(note, FORMAT) if note.exists() and (self.path / "hf").exists() else None
        began = (saved.state if saved else exported or {"identity": identity})["identity"]
        for key in began | identity:
            if identity.get(key) != (old := began.get(key)):
                raise InputError(
                    f"{key} is not what the run in {self.path} began with: it is {identity.get(key)}, and was {old}. "
                    "Name another output.dir to start a new run."
                )
        done = int(exported["step"]) if exported else 0
        if max(done, saved.step if saved else 0) > steps:
            raise InputError(
                f"train.steps is {steps}, but the run in {self.path} is past that. Name another output.dir."
            )
        if 0 < done < steps and not saved:
            raise InputError(f"The run in {self.path} kept no checkpoint to go on from. Name another output.dir.")
        return done == steps

    def begin_at(self, step: int) -> None:
        """Later steps will be made again. Their old metrics are set aside."""
        files.write_text(self.path / "recipe.yaml", dump_recipe(self._recipe))
        rows = read_metrics(self.path)
        kept = [row for row in rows if step and row["step"] <= step]
        if len(kept) < len(rows):
            with (self.path / "logs/repeated-metrics.jsonl").open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows[len(kept) :])
        files.write_text(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept))
        for path in self.path.glob("rollouts/step_*.jsonl"):
            if path.stem[5:].isdigit() and int(path.stem[5:]) > step:
                path.unlink()

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        files.append_text(self.path / "metrics.jsonl", json.dumps(row) + "\n")

    def add_rollouts(self, step: int, rows: list[dict[str, Any]]) -> None:
        (self.path / "rollouts").mkdir(exist_ok=True)
        files.write_text(self.path / f"rollouts/step_{step:06}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def mark_exported(self, step: int, identity: dict[str, Any]) -> None:
        files.write_record(self.path / "hf.json", FORMAT, {"step": step, "identity": identity})
