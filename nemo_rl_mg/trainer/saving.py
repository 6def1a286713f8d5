"""Saves a run in the background, brings it back, and exports its model."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import DamagedCheckpoint, InputError, RunError, StoppedEarly, WorkerDied
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.trainer.checkpoints import FORMAT, Checkpoint
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.models import Models
from nemo_rl_mg.trainer.stopping import Stopping
from nemo_rl_mg.trainer.summaries import Metrics

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05


class Saver:
    """A checkpoint has state.json, and a folder for each trained model. It keeps a draft's name until it is whole."""

    def __init__(
        self,
        recipe: ResolvedRecipe,
        directory: RunDirectory,
        models: Models,
        identity: dict[str, Any],
        stopping: Stopping,
    ) -> None:
        self._recipe = recipe
        self._directory = directory
        self._checkpoints = directory.checkpoints
        self._models = models
        self._identity = identity
        self._stopping = stopping
        # What a checkpoint would hold now.
        self.steps_done = 0
        self.position = 0  # in the stream of prompts
        self._validation: Metrics = {}

        self._saved_step = 0  # the last that is saved, or being saved
        self._thread = ThreadPoolExecutor(1)
        self._publishing: Future[None] | None = None
        self._is_closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed.set()  # which abandons a save that is under way
        self._thread.shutdown()

    def resume(self) -> None:
        """From the newest checkpoint that is whole, if there is one."""
        checkpoint = self._load_newest()
        self._checkpoints.tidy(checkpoint)
        if checkpoint:
            log.info("Going on from %s", checkpoint.folder)
            self.steps_done = self._saved_step = checkpoint.step
            self.position = checkpoint.state["position"]
            self._validation = checkpoint.state["validation"]

    def save_if_due(self, step: int, position: int, validation: Metrics) -> None:
        """Call it after every step, since a stop during the next one saves this one."""
        self.steps_done = step
        self.position = position
        self._validation = validation
        self._finish(wait=False)
        every = self._recipe.output.save_every
        if every and (step % every == 0 or step == self._recipe.train.steps):
            self._start()

    def export(self) -> None:
        """Marks the run as finished, once its last checkpoint is whole too."""
        policy = self._models.policy
        policy.export(self._directory.path / "hf", replace=True)
        if self._recipe.model.lora:
            policy.export_adapter(self._directory.path / "adapter", replace=True)
        self._finish()
        self._directory.mark_exported(self.steps_done, self._identity)

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        try:
            yield
        except StoppedEarly as stop:
            if self.steps_done > self._saved_step:
                self._start()
            self._finish()
            raise StoppedEarly(f"{stop} after step {self.steps_done}. Run the same command to go on.") from None
        except WorkerDied:
            raise  # a save can't end without that rank
        except (RunError, InputError):
            with suppress(RunError, OSError):
                self._finish()  # let a save that is under way end, if it can
            raise

    def _load_newest(self) -> Checkpoint | None:
        for checkpoint in self._checkpoints.newest_first():
            try:
                for name, model in self._models.trained.items():
                    model.load(checkpoint.folder / name)
            except DamagedCheckpoint as error:
                self._checkpoints.pass_over(checkpoint.folder, error)
            else:
                return checkpoint
        return None

    def _start(self) -> None:
        self._finish()
        started = time.monotonic()
        state = {
            "step": self.steps_done,
            "identity": self._identity,
            "position": self.position,
            "validation": self._validation,
            "recipe": self._recipe.model_dump(),
        }
        with ExitStack() as exits:
            draft = exits.enter_context(files.new_folder(self._checkpoints.folder(self.steps_done)))
            files.write_record(draft / "state.json", FORMAT, state)
            for name, model in self._models.trained.items():
                (draft / name).mkdir()
                model.start_save(draft / name)
            self._publishing = self._thread.submit(self._publish, draft, exits.pop_all(), started)
        self._saved_step = self.steps_done

    def _finish(self, wait: bool = True) -> None:
        """Raises what has gone wrong in the background."""
        publishing = self._publishing
        if publishing is None:
            return
        for model in self._models.trained.values():
            model.finish_save(wait)
        if wait or publishing.done():
            self._publishing = None
            publishing.result()

    def _publish(self, draft: Path, rename_on_exit: ExitStack, started: float) -> None:
        """On a thread. A model's manifest is the last file that its ranks write."""
        manifests = [draft / name / manifest.NAME for name in self._models.trained]
        with rename_on_exit:
            while not all(file.exists() for file in manifests):
                if self._is_closed.wait(POLL_SECONDS):
                    raise InterruptedError
        self._stopping.note("save", time.monotonic() - started)
        self._checkpoints.prune(self._recipe.output)  # only now that the new one is whole
