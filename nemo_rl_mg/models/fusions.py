"""Which of Megatron's fused operators a recipe's model gets. Each computes the same function as the plain one."""

from typing import Any

from megatron.core.activations import squared_relu
from megatron.core.transformer import TransformerConfig
from torch.nn import functional as F

from nemo_rl_mg.config import ResolvedRecipe

# These need Transformer Engine or Apex.
PORTABLE = {
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "moe_shared_expert_overlap": False,
    "cross_entropy_loss_fusion": False,
    "gradient_accumulation_fusion": False,
}


def fusions(recipe: ResolvedRecipe, config: TransformerConfig, is_tested: bool) -> dict[str, Any]:
    """`config` is the bridge's. An untested family keeps the bridge's choices."""
    if not recipe.model.uses_transformer_engine:
        return PORTABLE | _compiled(config, on_gpu=recipe.cluster.device == "cuda")
    options = {
        "moe_router_fusion": False,  # that router can't replay routes
        "gradient_accumulation_fusion": False,
    }
    lora = recipe.model.lora
    if is_tested:
        options |= _compiled(config, on_gpu=True)
        options |= {"apply_rope_fusion": True, "moe_permute_fusion": True, "moe_grouped_gemm": True}
        # LoRA's adapters are Megatron's own layers, which would need Apex for it. Megatron warns of it under FSDP.
        options["gradient_accumulation_fusion"] = not lora and not recipe.parallel.fully_sharded
    if lora and "experts" in lora.targets:
        options["moe_grouped_gemm"] = False  # so that each expert has an adapter, as on a CPU
    return options


def _compiled(config: TransformerConfig, on_gpu: bool) -> dict[str, bool]:
    """Those that `torch.compile` makes, which on a CPU takes longer than they save."""
    is_swiglu = config.gated_linear_unit and config.activation_func is F.silu
    return {
        "bias_dropout_fusion": on_gpu,
        "bias_activation_fusion": on_gpu and is_swiglu,
        "use_fused_weighted_squared_relu": on_gpu and config.activation_func is squared_relu,
    }
