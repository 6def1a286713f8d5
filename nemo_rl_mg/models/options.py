"""The Megatron options that a recipe stands for."""

import itertools
from typing import Any

import torch

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.models.layout import layers_per_stage

# The trainer must compute what the generator does, and the loss must be the only source of gradient.
DEFAULTS = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "mtp_num_layers": None,
    "mtp_hybrid_override_pattern": None,
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": None,
    "moe_router_load_balancing_type": "none",
    "moe_router_bias_update_rate": 0.0,
    "calculate_per_token_loss": True,  # Megatron then sums gradients, and leaves the mean to the loss
    "moe_token_dispatcher_type": "alltoall",  # the other needs as many tokens on every rank
    "variable_seq_lengths": True,
    "deallocate_pipeline_outputs": False,
    "perform_initialization": False,
    "make_vocab_size_divisible_by": 8,
    "fp16": False,
    "attention_backend": "auto",  # the bridge asks for flash-attn on some families
}
ROUTER_DTYPES = {"model": None, "float32": "fp32", "float64": "fp64"}
RECOMPUTE_EACH_LAYER = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def megatron_options(recipe: ResolvedRecipe, layers: int, hybrid_pattern: str | None) -> dict[str, Any]:
    dtype = getattr(torch, recipe.model.dtype)
    options = DEFAULTS | {
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "autocast_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": recipe.cluster.device == "cpu",
        "moe_router_dtype": ROUTER_DTYPES[recipe.model.router_dtype],
        "moe_enable_routing_replay": recipe.generation.replay_routes,
    }
    options |= _parallel_options(recipe.parallel)
    if recipe.parallel.pipeline > 1:
        options |= _stage_options(layers_per_stage(recipe.parallel, layers), hybrid_pattern)
    if recipe.model.recompute_activations:
        options |= RECOMPUTE_EACH_LAYER
    return options


def window_options(windows: list[int | None]) -> dict[str, Any]:
    """Megatron counts the tokens before a query, and after it. A model has windows of only one size."""
    size = next(filter(None, windows), None)
    if size is None:
        return {}
    return {"window_size": (size - 1, 0), "window_attn_skip_freq": [int(bool(window)) for window in windows]}


def _parallel_options(parallel: Parallel) -> dict[str, Any]:
    is_interleaved = parallel.virtual_pipeline > 1
    return {
        "tensor_model_parallel_size": parallel.tensor,
        "sequence_parallel": parallel.tensor > 1,
        "should_pad_vocab": parallel.tensor > 1,
        "pipeline_model_parallel_size": parallel.pipeline,
        "virtual_pipeline_model_parallel_size": parallel.virtual_pipeline if is_interleaved else None,
        # Megatron takes only one of these two, and overlaps only in its interleaved schedule.
        "batch_p2p_comm": not is_interleaved,
        "overlap_p2p_comm": is_interleaved,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor,
    }


def _stage_options(layer_counts: list[int], hybrid_pattern: str | None) -> dict[str, Any]:
    """Which layers each pipeline stage has.

    With the counts [2, 1], the hybrid pattern "M*-" becomes "M*|-". Any other model gets the layout
    [["embedding", "decoder", "decoder"], ["decoder", "loss"]].
    """
    if hybrid_pattern:
        bounds = [0, *itertools.accumulate(layer_counts)]
        patterns = [hybrid_pattern[start:end] for start, end in itertools.pairwise(bounds)]
        return {"hybrid_layer_pattern": "|".join(patterns)}
    stages = [["decoder"] * count for count in layer_counts]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {"pipeline_model_parallel_layout": stages}
