"""The upstreams' FP8 options, checked. None has ever run: they need a GPU."""

import logging

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

TOKEN_MULTIPLE = 32  # of a matrix's rows, for every FP8 recipe's kernels
# vLLM's methods that quantise weights as they arrive. Its others need a quantised checkpoint.
ENGINE_METHODS = ("fp8", "fp8_per_tensor", "fp8_per_block")


def check_fp8(recipe: ResolvedRecipe, has_transformer_engine: bool) -> None:
    megatron, method = recipe.model.megatron, recipe.generation.vllm.get("quantization")
    allowed = {
        "model.megatron.fp8": (megatron.get("fp8"), ("e4m3", "hybrid")),
        "model.megatron.fp8_recipe": (megatron.get("fp8_recipe"), ("tensorwise", "delayed", "mxfp8", "blockwise")),
        "generation.vllm.quantization": (method, ENGINE_METHODS),
    }
    for key, (value, choices) in allowed.items():
        if value is not None and value not in choices:
            raise InputError(f"{key} must be {' or '.join(choices)}, not {value}.")
    for name in ("fp8_param", "fp4"):
        if megatron.get(name):
            raise InputError(f"model.megatron.{name} can't be used: weights are saved and sent in model.dtype.")
    if not megatron.get("fp8") and (idle := [name for name in megatron if name.startswith("fp8_")]):
        raise InputError(f"model.megatron.{idle[0]} needs model.megatron.fp8.")
    if megatron.get("fp8") and not has_transformer_engine:
        raise InputError("model.megatron.fp8 needs a GPU and Transformer Engine.")
    if megatron.get("fp8") or method:
        if recipe.cluster.device != "cuda" or recipe.model.dtype != "bfloat16":
            raise InputError("FP8 needs cluster.device=cuda and model.dtype=bfloat16.")
        log.warning("FP8 has never been run here. Watch train/token_mult_prob_error.")


def token_multiple(recipe: ResolvedRecipe) -> int:
    """What must divide the tokens of a micro-batch, on a context-parallel rank."""
    return recipe.parallel.tensor * (TOKEN_MULTIPLE if recipe.model.megatron.get("fp8") else 1)
