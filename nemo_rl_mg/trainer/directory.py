"""The run directory, which one run has to itself."""

import fcntl
import json
import logging
import math
import sys
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe, dump_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.checkpoints import FORMAT, Checkpoints, step_in_name

# What a run replaces or removes in its directory.
OVERWRITTEN = ("hf", "adapter", "metrics.jsonl", "checkpoints", "rollouts", "validation/step_*.jsonl")
SAMPLE_FOLDERS = {"train": "rollouts", "validation": "validation"}  # by split


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Without a last line that a crash cut short."""
    file = folder / "metrics.jsonl"
    if not file.exists():
        return []
    whole_lines = file.read_bytes().split(b"\n")[:-1]
    try:
        return [json.loads(line) for line in whole_lines]
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}") from error


def json_lines(rows: list[dict[str, Any]]) -> str:
    """A message may hold any value of the user's, such as a date."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


class _LogFile(logging.FileHandler):
    """On a full disk it says so once, where `logging` would print a traceback without the path for each line."""

    _has_failed = False

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:
            self._report(error)

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if isinstance(error, OSError):
            self._report(error)
        else:
            super().handleError(record)

    def _report(self, error: OSError) -> None:
        if not self._has_failed:
            print(f"Writing {self.baseFilename} failed: {error}", file=sys.stderr)
        self._has_failed = True


class RunDirectory:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self.path = Path(recipe.output.dir)
        self.checkpoints = Checkpoints(self.path)

    def __enter__(self) -> Self:
        try:
            self._refuse_other_files()  # before the lock file is made, which marks the directory as a run's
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
        handler = _LogFile(self.path / "logs/driver.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        return handler

    def is_finished(self, identity: dict[str, Any]) -> bool:
        """Also refuses a run of another identity, which can't go on from what is here."""
        checkpoint = next(self.checkpoints.newest_first(), None)
        export = self._read_export_record()
        if checkpoint:
            self._check_identity(identity, checkpoint.state["identity"])
        elif export:
            self._check_identity(identity, export["identity"])

        steps = self._recipe.train.steps
        saved_step = checkpoint.step if checkpoint else 0
        exported_step = int(export["step"]) if export else 0
        if max(saved_step, exported_step) > steps:
            raise InputError(
                f"train.steps is {steps}, but the run in {self.path} is past that. Name another output.dir."
            )
        if 0 < exported_step < steps and not checkpoint:
            raise InputError(f"The run in {self.path} kept no checkpoint to go on from. Name another output.dir.")
        return exported_step == steps

    def begin_at(self, step: int) -> None:
        """Later steps will be made again. Their old metrics are set aside."""
        files.write_text(self.path / "recipe.yaml", dump_recipe(self._recipe))

        rows = read_metrics(self.path)
        # A run that starts over also repeats step 0, the validation before training.
        kept = [row for row in rows if row["step"] <= step] if step > 0 else []
        repeated = rows[len(kept) :]
        if repeated:
            files.append_text(self.path / "logs/repeated-metrics.jsonl", json_lines(repeated))
        files.write_text(self.path / "metrics.jsonl", json_lines(kept))

        for folder in SAMPLE_FOLDERS.values():
            for path in self.path.glob(f"{folder}/step_*.jsonl"):
                rollout_step = step_in_name(path.stem)
                if rollout_step is not None and (rollout_step > step or step == 0):
                    path.unlink()

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        row: dict[str, float | None] = {"step": step}
        for name, value in metrics.items():
            row[name] = value if math.isfinite(value) else None  # JSON has no NaN or infinity
        files.append_text(self.path / "metrics.jsonl", json_lines([row]))

    def add_rollouts(self, step: int, rows: list[dict[str, Any]], split: str = "train") -> None:
        folder = self.path / SAMPLE_FOLDERS[split]
        folder.mkdir(exist_ok=True)
        files.write_text(folder / f"step_{step:06}.jsonl", json_lines(rows))

    def mark_exported(self, step: int, identity: dict[str, Any]) -> None:
        files.write_record(self.path / "hf.json", FORMAT, {"step": step, "identity": identity})

    def _read_export_record(self) -> dict[str, Any] | None:
        """What `mark_exported` wrote, if the export is still there."""
        record = self.path / "hf.json"
        if record.exists() and (self.path / "hf").exists():
            return files.read_record(record, FORMAT)
        return None

    def _refuse_other_files(self) -> None:
        is_a_run = (self.path / "logs/lock").exists() or (self.path / "recipe.yaml").exists()
        if is_a_run:
            return
        for name in OVERWRITTEN:
            if any(self.path.glob(name)):
                raise InputError(f"output.dir: {self.path} is not a run's, and its {name} would be lost.")

    def _check_identity(self, identity: dict[str, Any], original: dict[str, Any]) -> None:
        for key in original | identity:
            if identity.get(key) != original.get(key):
                raise InputError(
                    f"{key} is not what the run in {self.path} began with: "
                    f"it is {identity.get(key)}, and was {original.get(key)}. "
                    "Name another output.dir to start a new run."
                )
