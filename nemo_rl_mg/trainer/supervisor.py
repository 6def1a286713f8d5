"""Checks a recipe, cheapest checks first, and then sees its run through."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_mg.config import RecipeSource, load_recipe
from nemo_rl_mg.errors import InputError, WorkerDied
from nemo_rl_mg.resolve.memory.plan import warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.stopping import Stopping

log = logging.getLogger("nemo_rl_mg")


def train(recipe: RecipeSource, overrides: Iterable[str] = (), *, started: float | None = None) -> Path:
    """Train, or go on from the run's last checkpoint. Returns the run directory.

    Raises InputError, RunError or StoppedEarly. The time limit counts from `started`, a Unix time, or from now.
    """
    recipe = load_recipe(recipe, overrides)
    if recipe.data.train is None:
        raise InputError("data.train is required.")
    terminal = Terminal()
    with Stopping(recipe, started) as stopping, _logging_to(terminal):
        recipe = resolve(recipe)
        warn_unless_it_fits(recipe)
        with RunDirectory(recipe) as directory, _logging_to(directory.log_handler()):
            from nemo_rl_mg.trainer.inputs import read_inputs
            from nemo_rl_mg.trainer.loop import run_steps
            from nemo_rl_mg.trainer.run import Run

            with terminal.stage("Reading the model and the data"):
                inputs = read_inputs(recipe)
            if directory.is_finished(inputs.identity):
                log.info("%s has finished. Raise train.steps to go on, or name another output.dir.", directory.path)
                return directory.path
            for restarts in range(recipe.cluster.max_restarts + 1):
                try:
                    with Run(recipe, inputs, directory, terminal, stopping) as run:
                        run_steps(run)
                    break
                except WorkerDied as error:
                    if restarts == recipe.cluster.max_restarts:
                        raise
                    log.warning("%s Starting again from the last checkpoint.", str(error).splitlines()[0])
            log.info("The trained model is in %s", directory.path / "hf")
            return directory.path


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    before = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(before[0])
        log.propagate = before[1]
