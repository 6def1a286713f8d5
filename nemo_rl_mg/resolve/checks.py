"""Refuses settings that this model, these layers or this engine can't honour."""

import logging

from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import config_of, shape_of
from nemo_rl_mg.models.families import tested_families
from nemo_rl_mg.models.features import check_vllm_features, windows_of
from nemo_rl_mg.models.fp8 import check_fp8

log = logging.getLogger(__name__)


def check_settings(recipe: ResolvedRecipe) -> None:
    _check_family(recipe)
    check_fp8(recipe, recipe.model.uses_transformer_engine)
    _check_lora(recipe)
    _check_moe_training(recipe)
    _check_generation(recipe)
    _check_speculation(recipe)
    if recipe.train.share_prompts and not recipe.train.packing:
        raise InputError("train.share_prompts needs train.packing. Set it to auto.")


def _check_family(recipe: ResolvedRecipe) -> None:
    config = config_of(recipe.model)
    if config.family.is_tested:
        return
    model_type = config.whole.get("model_type")
    if not recipe.model.uses_transformer_engine:
        raise InputError(
            f"model.name: {model_type} models need a GPU and Transformer Engine. "
            f"These run anywhere: {', '.join(tested_families())}."
        )
    log.warning("%s models are untested here. Watch train/token_mult_prob_error.", model_type)


def _check_lora(recipe: ResolvedRecipe) -> None:
    lora = recipe.model.lora
    if lora is None:
        return
    if lora.rank % recipe.parallel.tensor:
        raise InputError(f"parallel.tensor must divide model.lora.rank, {lora.rank}.")
    if recipe.model.megatron.get("gradient_accumulation_fusion"):
        raise InputError("model.lora can't be used with model.megatron.gradient_accumulation_fusion.")
    if "experts" not in lora.targets:
        return

    is_always_grouped = config_of(recipe.model).family.has_grouped_experts_only and shape_of(recipe).experts
    obstacles = {
        "parallel.expert_tensor": recipe.parallel.expert_tensor > 1,
        "model.megatron.moe_grouped_gemm": recipe.model.megatron.get("moe_grouped_gemm"),
        "Transformer Engine's layers for this family": recipe.model.uses_transformer_engine and is_always_grouped,
    }
    for obstacle, holds in obstacles.items():
        if holds:
            raise InputError(f"model.lora.targets has experts, which can't have adapters with {obstacle}.")


def _check_moe_training(recipe: ResolvedRecipe) -> None:
    model = recipe.model
    config = config_of(model)
    for key in ("router_bias_update_rate", "train_mtp"):
        if model.lora and getattr(model, key):
            raise InputError(f"model.{key} can't be used with model.lora, which leaves the model's own weights alone.")
    if model.router_bias_update_rate and not config.shape.has_router_bias:
        raise InputError(
            "model.router_bias_update_rate needs routers with a bias, which this model lacks. "
            "Use model.router_aux_loss_coef."
        )
    if recipe.has_mtp and config.family.mtp is None:
        raise InputError(
            "model.train_mtp and drafts by mtp need a multi-token prediction layer, "
            f"and none of {config.whole.get('model_type')} models can be imported."
        )


def _check_speculation(recipe: ResolvedRecipe) -> None:
    generation = recipe.generation
    if not (generation.speculation and recipe.generates):
        return
    if "speculative_config" in generation.vllm:
        raise InputError("generation.speculation and generation.vllm.speculative_config can't both be set.")
    if generation.pipeline_parallel > 1:
        raise InputError("generation.speculation can't be used with generation.pipeline_parallel.")
    if generation.backend == "transformers" and not drafts_on_transformers(recipe):
        raise InputError(
            f"generation.speculation={generation.speculation} needs generation.backend=vllm for this model."
        )


def drafts_on_transformers(recipe: Recipe) -> bool:
    """That engine can take back a wrong draft only from the cache of plain attention."""
    config = config_of(recipe.model)
    is_plain = config.family.has_plain_attention and not any(windows_of(config)) and not config.shape.is_hybrid
    return recipe.generation.speculation == "lookup" and is_plain


def _check_generation(recipe: ResolvedRecipe) -> None:
    generation = recipe.generation
    needs_vllm = generation.replica_devices > 1 or generation.expert_parallel or generation.vllm
    if needs_vllm and generation.backend != "vllm":
        raise InputError(
            "generation.tensor_parallel, data_parallel, expert_parallel and vllm need generation.backend=vllm."
        )
    if recipe.generates and generation.backend == "vllm":
        check_vllm_features(config_of(recipe.model))
    has_routes = recipe.generates and generation.backend == "vllm" and shape_of(recipe).experts > 0
    if generation.replay_routes and not has_routes:
        raise InputError("generation.replay_routes needs an MoE and generation.backend=vllm. Set it to auto.")
    if generation.replay_kept_set and not generation.top_k:
        raise InputError("generation.replay_kept_set needs generation.top_k. Set it to auto.")
    if generation.replay_routes and recipe.model.megatron.get("moe_router_fusion"):
        raise InputError(
            "model.megatron.moe_router_fusion can't be used with generation.replay_routes: the fused router always "
            "chooses its own experts. Turn one of them off."
        )
