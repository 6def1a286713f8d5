"""A run's checkpoint, as a Hugging Face folder."""

from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe, load_recipe
from nemo_rl_mg.config.interpolation import escape
from nemo_rl_mg.errors import DamagedCheckpoint, InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.resolve.defaults import fill_in
from nemo_rl_mg.trainer.checkpoints import Checkpoint, Checkpoints


def export(source: Path, folder: Path, model: str | None = None, tokenizer: str | None = None) -> Checkpoint:
    """`source` is a checkpoint, or a run directory for its newest whole one.

    `model` and `tokenizer` are where the run's own are now.
    """
    checkpoint = _find_checkpoint(source)
    recipe = _export_recipe(checkpoint, model, tokenizer)
    if recipe.model.tokenizer:
        load_chat(recipe)  # which fails now if it has moved, and not after the weights are written
    if recipe.model.lora:
        _check_base_model(checkpoint, recipe.model.name)
    with files.new_folder(folder.absolute()) as draft:
        # Only now, so that a mistake is answered without the wait for this import.
        from nemo_rl_mg.policy.launch import export_checkpoint

        export_checkpoint(recipe, checkpoint.folder / "policy", draft)
    return checkpoint


def _find_checkpoint(source: Path) -> Checkpoint:
    is_checkpoint = (source / "state.json").exists()
    if is_checkpoint:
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


def _export_recipe(checkpoint: Checkpoint, model: str | None, tokenizer: str | None) -> ResolvedRecipe:
    """For this process's CPU, whatever the device, the layers and the layout that saved the checkpoint."""
    saved = checkpoint.state["recipe"]
    values = {
        "model": saved["model"] | {"layer_spec": "portable", "megatron": {}},
        "cluster": {"device": "cpu"},
        "data": {"chat_template": saved["data"]["chat_template"]},
        "generation": {"stop": saved["generation"].get("stop", [])},  # release 6633f5b had no such key
    }
    overrides = [f"model.{key}={name}" for key, name in (("name", model), ("tokenizer", tokenizer)) if name]
    recipe = load_recipe(escape(values), overrides)
    return fill_in(recipe, here=True)


def _check_base_model(checkpoint: Checkpoint, name: str) -> None:
    """A LoRA checkpoint has only the adapters, so all other weights come from this model."""
    trained_on = checkpoint.state["identity"]["model.name"]
    if hub.identity(name) != trained_on:
        raise InputError(f"{name} is not the model that these adapters were trained on. Name that in --model.")
