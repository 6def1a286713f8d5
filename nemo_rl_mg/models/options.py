"""The Megatron options that a recipe stands for."""

import itertools
from typing import Any

import torch

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.layout import layers_per_stage

# The trainer must compute what the generator does, and the loss must be the only source of gradient.
ALWAYS = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "mtp_num_layers": None,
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


def megatron_options(recipe: ResolvedRecipe, layers: int, hybrid_pattern: str | None) -> dict[str, Any]:
    model, parallel, dtype = recipe.model, recipe.parallel, getattr(torch, recipe.model.dtype)
    interleaved = parallel.virtual_pipeline > 1
    options = ALWAYS | {
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "autocast_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": recipe.cluster.device == "cpu",
        "moe_router_dtype": {"model": None, "float32": "fp32", "float64": "fp64"}[model.router_dtype],
        "moe_enable_routing_replay": recipe.generation.replay_routes is True,
        "tensor_model_parallel_size": parallel.tensor,
        "sequence_parallel": parallel.tensor > 1,
        "should_pad_vocab": parallel.tensor > 1,
        "pipeline_model_parallel_size": parallel.pipeline,
        "virtual_pipeline_model_parallel_size": parallel.virtual_pipeline if interleaved else None,
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor,
    }
    if parallel.pipeline > 1:
        options |= _stages(layers_per_stage(parallel, layers), hybrid_pattern)
    if model.recompute_activations:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return options


def _stages(counts: list[int], hybrid_pattern: str | None) -> dict[str, Any]:
    if hybrid_pattern:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        return {"hybrid_layer_pattern": "|".join(hybrid_pattern[start:end] for start, end in bounds)}
    stages = [["decoder"] * count for count in counts]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {"pipeline_model_parallel_layout": stages}
