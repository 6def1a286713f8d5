"""Megatron's modules for a model and a layout."""

from enum import Enum
from typing import Any

import torch
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import convert_module_to_dtype_except_fp32_marked

from nemo_rl_mg.compat.megatron_layers import mend_layers
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import Family, shape_of
from nemo_rl_mg.models.fusions import fusions
from nemo_rl_mg.models.options import megatron_options
from nemo_rl_mg.models.portable import specs


def build_chunks(bridge: Any, recipe: ResolvedRecipe, family: Family) -> list[Any]:
    """One for each virtual stage, without weights."""
    try:
        config, build = bridge.get_model_config(), None
    except ModelConfigNotSupportedError:
        config = bridge.to_megatron_provider(load_weights=False)
        build = config.provide_distributed_model
    pattern = getattr(config, "hybrid_layer_pattern", None)
    options = (
        megatron_options(recipe, shape_of(recipe).layers, pattern)
        | fusions(recipe, config, family.is_tested)
        | family.megatron(bridge.hf_pretrained.config.get_text_config())
        | recipe.model.megatron
    )
    for name, value in options.items():
        kind = type(getattr(config, name, None))
        if issubclass(kind, Enum) and isinstance(value, str):
            if value not in kind.__members__:
                raise InputError(f"model.megatron.{name} must be {' or '.join(kind.__members__)}, not {value}.")
            value = kind[value]
        setattr(config, name, value)
    if not recipe.model.uses_transformer_engine:
        specs.use_portable_layers(config, is_hybrid=bool(pattern))
    bare = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    try:
        if build:
            config.finalize()
        chunks = build(**bare) if build else bridge.get_model(config, load_weights=False, **bare)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise InputError(f"Megatron refuses this model with these options: {error}") from error
    for chunk in chunks:
        if not family.is_tested:  # the tested ones make each tensor in the precision that it needs
            convert_module_to_dtype_except_fp32_marked(chunk, getattr(torch, recipe.model.dtype))
        _refuse_unusual_head(chunk)
        mend_layers(chunk)
    return list(chunks)


def _refuse_unusual_head(chunk: Any) -> None:
    """Tokens are scored from the output layer's weight alone."""
    head = getattr(chunk, "output_layer", None)
    is_plain = head is None or (type(head).forward is ColumnParallelLinear.forward and head.bias is None)
    if not is_plain or chunk.config.use_mup:
        raise InputError("model.name: its output layer scales, caps or shifts the logits, which can't be trained.")
