"""The upstreams' FP8 options, checked. None has ever run: they need a GPU."""

import logging

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

TOKEN_MULTIPLE = 32  # of a matrix's rows, for every FP8 recipe's kernels
TRAINER_FORMATS = ("e4m3", "hybrid")
TRAINER_RECIPES = ("tensorwise", "delayed", "mxfp8", "blockwise")
# vLLM's methods that quantise weights as they arrive. Its others need a quantised checkpoint.
ENGINE_METHODS = ("fp8", "fp8_per_tensor", "fp8_per_block")


def check_fp8(recipe: ResolvedRecipe, has_transformer_engine: bool) -> None:
    megatron = recipe.model.megatron
    trainer_format = megatron.get("fp8")
    engine_method = recipe.generation.vllm.get("quantization")
    _check_choice("model.megatron.fp8", trainer_format, TRAINER_FORMATS)
    _check_choice("model.megatron.fp8_recipe", megatron.get("fp8_recipe"), TRAINER_RECIPES)
    _check_choice("generation.vllm.quantization", engine_method, ENGINE_METHODS)
    for name in ("fp8_param", "fp4"):
        if megatron.get(name):
            raise InputError(f"model.megatron.{name} can't be used: weights are saved and sent in model.dtype.")
    fp8_options = [name for name in megatron if name.startswith("fp8_")]
    if fp8_options and not trainer_format:
        raise InputError(f"model.megatron.{fp8_options[0]} needs model.megatron.fp8.")
    if trainer_format and not has_transformer_engine:
        raise InputError("model.megatron.fp8 needs a GPU and Transformer Engine.")
    if trainer_format or engine_method:
        if recipe.cluster.device != "cuda" or recipe.model.dtype != "bfloat16":
            raise InputError("FP8 needs cluster.device=cuda and model.dtype=bfloat16.")
        log.warning("FP8 has never been run here. Watch train/token_mult_prob_error.")


def token_multiple(recipe: ResolvedRecipe) -> int:
    """What must divide the tokens of a micro-batch, on a context-parallel rank."""
    if recipe.model.megatron.get("fp8"):
        return recipe.parallel.tensor * TOKEN_MULTIPLE
    return recipe.parallel.tensor


def _check_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{key} must be {' or '.join(choices)}, not {value}.")
