"""Saves a run in the background, and brings it back."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import DamagedCheckpoint, RunError
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.trainer.checkpoints import FORMAT, Checkpoint, Checkpoints
from nemo_rl_mg.trainer.stopping import Stopping


class Saving:
    """Each of the `trained` models has a folder of its name in a checkpoint."""

    def __init__(
        self, recipe: ResolvedRecipe, checkpoints: Checkpoints, trained: dict[str, Policy], stopping: Stopping
    ) -> None:
        self._recipe, self._checkpoints, self._trained, self._stopping = recipe, checkpoints, trained, stopping
        self._thread, self._abandoned = ThreadPoolExecutor(1), threading.Event()
        self._publishing: Future[None] | None = None
        self.step = 0  # the last that is saved, or being saved

    def restore(self) -> Checkpoint | None:
        """The newest that is whole."""
        resumed = None
        for checkpoint in self._checkpoints.newest_first():
            try:
                for name, model in self._trained.items():
                    model.load(checkpoint.folder / name)
            except DamagedCheckpoint as error:
                self._checkpoints.pass_over(checkpoint.folder, error)
            else:
                resumed, self.step = checkpoint, checkpoint.step
                break
        self._checkpoints.tidy(resumed)
        return resumed

    def start(self, step: int, state: dict[str, Any]) -> None:
        self.finish()
        started = time.monotonic()
        with ExitStack() as exits:
            draft = exits.enter_context(files.new_folder(self._checkpoints.folder(step)))
            files.write_record(
                draft / "state.json", FORMAT, {"step": step, **state, "recipe": self._recipe.model_dump()}
            )
            for name, model in self._trained.items():
                (draft / name).mkdir()
                model.start_save(draft / name)
            self._publishing = self._thread.submit(self._publish, draft, exits.pop_all(), started)
        self.step = step

    def finish(self, wait: bool = True) -> None:
        """Raises what has gone wrong in the background."""
        if self._publishing:
            for model in self._trained.values():
                model.workers.call("finish_save", wait)
            if wait or self._publishing.done():
                publishing, self._publishing = self._publishing, None
                publishing.result()

    def salvage(self) -> None:
        """After a failure, let a save that is under way end, if it can."""
        with suppress(RunError, OSError):
            self.finish()

    def abandon(self) -> None:
        self._abandoned.set()
        self._thread.shutdown()

    def _publish(self, draft: Path, renaming: ExitStack, started: float) -> None:
        with renaming:
            while not all((draft / name / manifest.NAME).exists() for name in self._trained):
                if self._abandoned.wait(0.05):
                    raise InterruptedError
        self._stopping.note("save", time.monotonic() - started)
        self._checkpoints.prune(self._recipe.output)
