"""The check's steps, and its verdict."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASS_NAMES

from nemo_rl_mg.commands.check_model import small
from nemo_rl_mg.commands.check_model.comparing import TOLERANCE, Expected, Gap
from nemo_rl_mg.commands.check_model.measuring import measure
from nemo_rl_mg.commands.check_model.processes import NotSimulated, start_server, with_megatron
from nemo_rl_mg.config import Recipe, ResolvedRecipe, load_recipe
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.resolve.recipe import resolve

# Any other would be accepted and ignored.
KEYS = (
    "model.config_overrides",
    "model.layer_spec",
    "model.megatron",
    "model.recompute_activations",
    "model.router_dtype",
    "train.packing",
    "train.share_prompts",
)
LAYERS = {"portable": "portable layers on the CPU", "transformer_engine": "Transformer Engine's on a simulated GPU"}


@dataclass(frozen=True)
class Verdict:
    kind: Literal["agrees", "differs", "fails", "refused", "not checked"]
    reason: str  # one line
    details: str = ""

    def __str__(self) -> str:
        return f"{self.details}\n\n{self.kind}: {self.reason}".lstrip()


def check_model(name: str, overrides: Sequence[str] = ()) -> Verdict:
    """Raises only if the arguments are wrong, or Megatron can't be imported."""
    recipe = _recipe(name, overrides)
    hub.read_config(name)
    try:
        resolved = _resolve(recipe)
    except InputError as error:
        return Verdict("refused", _first_line(error))

    config = config_of(recipe.model)
    model_type = config.text.get("model_type")
    if "text_config" in config.text:
        return Verdict("not checked", "an untested family is built with its towers, which the check can't shrink.")
    if model_type not in CLASS_NAMES:
        return Verdict("not checked", f"`transformers` has no {model_type} model to compare with.")

    with tempfile.TemporaryDirectory(prefix="check-model-") as temporary:
        folder = Path(temporary)
        model = resolved.model.replace(name=str(folder / "model"), config_overrides={})  # the small config has them
        try:
            small.write_model(folder / "model", small.shrink(config))
            expected = Expected(folder / "model")
        except Exception as error:  # `transformers` raises all kinds
            return Verdict("not checked", f"its config can't be made small: {_first_line(error)}")
        return _judge(resolved.replace(model=model), expected, folder)


def _recipe(name: str, overrides: Sequence[str]) -> Recipe:
    for override in overrides:
        key, _, _ = override.partition("=")
        if ".".join(key.split(".")[:2]) not in KEYS:
            raise InputError(f"{key} plays no part in the check. These do: {', '.join(KEYS)}.")
    # No generator starts, so none may have a say.
    return load_recipe(
        {"model": {"name": name, "dtype": "float32"}, "generation": {"backend": "transformers"}}, overrides
    )


def _resolve(recipe: Recipe) -> ResolvedRecipe:
    layer_spec = recipe.model.layer_spec
    is_portable = config_of(recipe.model).family.is_tested if layer_spec == "auto" else layer_spec == "portable"
    cluster = recipe.cluster.replace(device="cpu" if is_portable else "cuda")
    return resolve(recipe.replace(cluster=cluster), here=False)


def _judge(recipe: ResolvedRecipe, expected: Expected, folder: Path) -> Verdict:
    start_server(recipe.model.layer_spec)  # an error here is no fault of the model's
    try:
        with_megatron(recipe.model.layer_spec, measure, recipe, folder)
    except NotSimulated as error:
        return Verdict("not checked", f"the simulated GPU can't run it: {_first_line(error)}")
    except RunError as error:
        reason = _first_line(error).replace(str(folder / "model"), "the small model")
        return Verdict("fails", reason, str(error).partition("\n")[2].strip())

    gaps = expected.gaps(folder)
    details = "\n".join(map(_row, gaps))
    for gap in gaps:
        if gap.is_too_large:
            return Verdict("differs", f"{gap.what}, by {gap.size:.0e}, {gap.where}".removesuffix(", ") + ".", details)
    return Verdict(
        "agrees", f"within {TOLERANCE:.0e} of `transformers`, with {LAYERS[recipe.model.layer_spec]}.", details
    )


def _row(gap: Gap) -> str:
    if gap.is_too_large:
        return f"FAIL  {gap.what:11}{gap.size:.1e}  {gap.where}"
    return f"pass  {gap.what:11}{gap.size:.1e}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("model.name: ") or type(error).__name__
