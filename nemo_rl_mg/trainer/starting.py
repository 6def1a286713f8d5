"""`train.start_from`: a new run that begins with the weights of another run's checkpoint."""

import logging
from pathlib import Path
from typing import Any

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.trainer.checkpoints import Checkpoint, Checkpoints
from nemo_rl_mg.trainer.models import Models

log = logging.getLogger(__name__)


def read_start(recipe: ResolvedRecipe, identity: dict[str, Any]) -> Checkpoint:
    """`identity` is this run's, as `Inputs` has it."""
    assert recipe.train.start_from is not None
    folder = Path(recipe.train.start_from)
    if not (folder / "state.json").is_file():
        # Not a run's newest by default: that changes while the run goes on, and this one could then not resume.
        newest = next(Checkpoints(folder).newest_first(), None)
        advice = f" That run's newest is {newest.folder}." if newest else ""
        raise InputError(f"train.start_from: {folder} is not a checkpoint.{advice}")
    if folder.resolve().is_relative_to(Path(recipe.output.dir).resolve()):
        raise InputError("train.start_from is inside output.dir, where it could be pruned. Name another output.dir.")

    checkpoint = Checkpoint.read(folder)
    theirs = checkpoint.state["identity"]
    both_have_critics = "critic.model.name" in identity and "critic.model.name" in theirs
    for key in identity | theirs:
        matters = key.startswith("model.") or (key.startswith("critic.") and both_have_critics)
        if matters and identity.get(key) != theirs.get(key):
            raise InputError(
                f"train.start_from: {key} is {identity.get(key)}, but the checkpoint's is {theirs.get(key)}. "
                "To change it, `export` the checkpoint, and name that folder in model.name."
            )
    return checkpoint


def identity_of(checkpoint: Checkpoint) -> str:
    """By its contents, so that it may move."""
    checksum = manifest.checksum(checkpoint.folder / "policy" / manifest.NAME)
    return f"step {checkpoint.step} with the checksum {checksum}"


def start_from(checkpoint: Checkpoint, models: Models, is_resumed: bool) -> None:
    """A critic that the other run did not have starts as usual."""
    if is_resumed and not models.policy.recipe.algorithm.kl_coef:
        return  # its own checkpoint has all but the reference
    for name, model in models.trained.items():
        if (checkpoint.folder / name).exists():
            model.load(checkpoint.folder / name, weights_only=True)
    if not is_resumed:
        log.info("Starting with the weights of %s", checkpoint.folder)
