"""Megatron's modules for a model and a layout."""

from enum import Enum
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule, convert_module_to_dtype_except_fp32_marked
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from nemo_rl_mg.compat.megatron_layers import mend_layers
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.models.features import windows_of
from nemo_rl_mg.models.fusions import fusions
from nemo_rl_mg.models.mtp import MtpLayer
from nemo_rl_mg.models.options import megatron_options, window_options
from nemo_rl_mg.models.portable import specs
from nemo_rl_mg.models.rope import rope_options, scale_rope

TRANSFORMERS_LATENT_EPSILON = 1e-6


def build_chunks(bridge: AutoBridge, recipe: ResolvedRecipe, model_config: ModelConfig) -> list[MegatronModule]:
    """One for each virtual stage, without weights."""
    family = model_config.family
    # The bridge describes some families by a model config, and the others by a provider. Both take Megatron's options.
    try:
        config = bridge.get_model_config()
        is_provider = False
    except ModelConfigNotSupportedError:
        config = bridge.to_megatron_provider(load_weights=False)
        is_provider = True

    hybrid_pattern = getattr(config, "hybrid_layer_pattern", None)
    hf_config = bridge.hf_pretrained.config.get_text_config()
    # Each overrides those above it. config/upstream.py has refused those of the recipe's that one of our keys decides.
    options = (
        megatron_options(recipe, model_config.shape.layers, hybrid_pattern)
        | fusions(recipe, config, family.is_tested)
        | window_options(windows_of(model_config))
        | (_of_tested_family(config, hf_config) if family.is_tested else {})
        | family.megatron(hf_config)
        | recipe.model.megatron
    )
    for name, value in options.items():
        _set_option(config, name, value)
    attention_parts = family.attention_parts(hf_config)
    if not recipe.model.uses_transformer_engine:
        specs.use_portable_layers(config, bool(hybrid_pattern), attention_parts)
    elif family.is_tested and (attention_parts or config.window_size):
        specs.use_portable_attention(config, attention_parts)

    try:
        if is_provider:
            config.finalize()
            chunks = config.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
        else:
            chunks = bridge.get_model(config, load_weights=False, wrap_with_ddp=False, mixed_precision_wrapper=None)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise InputError(f"Megatron refuses this model with these options: {error}") from error

    if recipe.has_mtp and chunks[-1].post_process:
        chunks[-1].draft = MtpLayer(chunks[-1], model_config.mtp_names)
    for chunk in chunks:
        if family.is_tested:
            scale_rope(chunk, model_config.for_transformers())
        else:  # the tested ones make each tensor in the precision that it needs
            convert_module_to_dtype_except_fp32_marked(chunk, getattr(torch, recipe.model.dtype))
        if family.is_tested and recipe.generation.backend == "transformers":
            _take_latent_norms_from_transformers(chunk)
        _refuse_unusual_head(chunk)
        mend_layers(chunk)
    return list(chunks)


def _of_tested_family(config: Any, hf_config: Any) -> dict[str, Any]:
    """Some of the bridge's families never tie their embeddings, whatever the config says."""
    return rope_options(config) | {"share_embeddings_and_output_weights": hf_config.tie_word_embeddings}


def _take_latent_norms_from_transformers(chunk: MegatronModule) -> None:
    """Its epsilon is fixed there, where vLLM and Megatron take the config's. The trainer follows its generator."""
    for attention in chunk.modules():
        if isinstance(attention, MLASelfAttention):
            for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):  # or fused with those
                norm = getattr(attention, name, None)
                if hasattr(norm, "eps"):
                    vars(norm)["eps"] = TRANSFORMERS_LATENT_EPSILON


def _set_option(config: Any, name: str, value: object) -> None:
    """Where Megatron has an enum, a recipe has the name of one of its members."""
    default = getattr(config, name, None)
    if isinstance(default, Enum) and isinstance(value, str):
        members = type(default).__members__
        if value not in members:
            raise InputError(f"model.megatron.{name} must be {' or '.join(members)}, not {value}.")
        value = members[value]
    setattr(config, name, value)


def _refuse_unusual_head(chunk: MegatronModule) -> None:
    """Tokens are scored from the output layer's weight alone."""
    head = getattr(chunk, "output_layer", None)
    is_plain = head is None or (type(head).forward is ColumnParallelLinear.forward and head.bias is None)
    if not is_plain or chunk.config.use_mup:
        raise InputError("model.name: its output layer scales, caps or shifts the logits, which can't be trained.")
