"""A run's checkpoint, as a Hugging Face folder."""

from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import DamagedCheckpoint, InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.resolve.defaults import fill_in
from nemo_rl_mg.trainer.checkpoints import Checkpoint, Checkpoints


def export(source: Path, folder: Path, model: str | None = None) -> Checkpoint:
    """`source` is a checkpoint, or a run directory for its newest whole one. `model` is where its model is now."""
    checkpoint = _choose(source)
    # On this process's CPU, whatever the device, the layers and the layout that saved it.
    section = checkpoint.state["recipe"]["model"] | {"layer_spec": "portable", "megatron": {}}
    overrides = [f"model.name={model}"] if model else []
    recipe = fill_in(load_recipe({"model": section, "cluster": {"device": "cpu"}}, overrides), here=True)
    if recipe.model.lora and checkpoint.state["identity"]["model.name"] != hub.identity(recipe.model.name):
        raise InputError(
            f"{recipe.model.name} is not the model that these adapters were trained on. Name that in --model."
        )
    with files.new_folder(folder.absolute()) as draft:
        from nemo_rl_mg.policy.launch import export_checkpoint

        export_checkpoint(recipe, checkpoint.folder / "policy", draft)
    return checkpoint


def _choose(source: Path) -> Checkpoint:
    if (source / "state.json").exists():
        manifest.verify(source / "policy")
        return Checkpoint.read(source)
    checkpoints = Checkpoints(source)
    for checkpoint in checkpoints.newest_first():
        try:
            manifest.verify(checkpoint.folder / "policy")
        except DamagedCheckpoint as error:
            checkpoints.pass_over(checkpoint.folder, error)
        else:
            return checkpoint
    raise InputError(f"{source} is neither a checkpoint nor a run directory that has a whole one.")
