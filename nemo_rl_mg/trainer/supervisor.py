"""Checks a recipe, cheapest checks first, and then sees its run through."""

import logging
from collections.abc import Iterable
from pathlib import Path

from nemo_rl_mg.config import RecipeSource, ResolvedRecipe, load_recipe
from nemo_rl_mg.errors import InputError, WorkerDied, with_remedy
from nemo_rl_mg.tracking.terminal import Terminal, logging_to
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.stopping import Stopping

log = logging.getLogger(__name__)


def train(recipe: RecipeSource, overrides: Iterable[str] = (), *, started: float | None = None) -> Path:
    """Train, or go on from the run's last checkpoint. Returns the run directory.

    Raises InputError, RunError or StoppedEarly. The time limit counts from `started`, a Unix time, or from now.
    """
    recipe = load_recipe(recipe, overrides)
    if not recipe.data.files("train"):
        raise InputError("data.train is required.")
    terminal = Terminal()
    with Stopping(recipe, started) as stopping, logging_to(terminal):
        # These import torch and transformers, which takes seconds. A misspelt key has been reported by now.
        from nemo_rl_mg.resolve.memory.plan import warn_meanwhile_unless_it_fits
        from nemo_rl_mg.resolve.recipe import resolve

        recipe = resolve(recipe)
        warn_meanwhile_unless_it_fits(recipe)
        with RunDirectory(recipe) as directory, logging_to(directory.log_handler()):
            _run_to_the_end(recipe, directory, terminal, stopping)
            return directory.path


def _run_to_the_end(recipe: ResolvedRecipe, directory: RunDirectory, terminal: Terminal, stopping: Stopping) -> None:
    # These import Ray, which takes seconds more. A mistake in the recipe has been reported by now.
    from nemo_rl_mg.trainer.assembly import assemble
    from nemo_rl_mg.trainer.inputs import read_inputs
    from nemo_rl_mg.trainer.loop import run_steps

    with terminal.stage("Reading the model and the data"):
        inputs = read_inputs(recipe)
    if directory.is_finished(inputs.identity):
        log.info("%s has finished. Raise train.steps to go on, or name another output.dir.", directory.path)
        return
    for restarts in range(recipe.cluster.max_restarts + 1):
        try:
            with assemble(recipe, inputs, directory, terminal, stopping) as run:
                run_steps(run)
            break
        except WorkerDied as error:
            if stopping.is_signalled:  # to start again would only stop at once, as if the run had saved
                raise WorkerDied(with_remedy(error, "So the run stops without a new checkpoint.")) from error
            if restarts == recipe.cluster.max_restarts:
                raise
            log.warning("%s", with_remedy(error, "Starting again from the last checkpoint."))
    log.info("The trained model is in %s", directory.path / "hf")
