"""MiniMax-M2 to M2.5. It normalises queries and keys over all their heads at once."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.models.families import Config, Family, Small
from nemo_rl_mg.models.shape import Shape, sizes, transformer_shape
from nemo_rl_mg.models.stacks import first_half, second_half, whole

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def shape(config: Config) -> Shape:
    return replace(
        transformer_shape(config),
        has_router_bias=True,
        runs_on_cpu_vllm=False,  # whose router takes sigmoid scores only in groups
        by_tensor=sizes(config, "num_attention_heads", "num_key_value_heads"),
        by_expert_tensor=sizes(config, "intermediate_size"),
    )


def mappings() -> list[Any]:
    from megatron.bridge.models.conversion.param_mapping import ColumnParallelMapping

    from nemo_rl_mg.models.mappings import ATTENTION, expert_mappings

    return [
        ColumnParallelMapping(f"{ATTENTION}.q_layernorm.weight", "model.layers.*.self_attn.q_norm.weight"),
        ColumnParallelMapping(f"{ATTENTION}.k_layernorm.weight", "model.layers.*.self_attn.k_norm.weight"),
        *expert_mappings("model.layers.*.block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
    ]


def megatron_options(config: "PreTrainedConfig") -> dict[str, Any]:
    # Either switch takes the norms from the spec. The first would also sum their scales' gradients over the
    # tensor-parallel ranks, though each rank has another part of them.
    return {"qk_layernorm": False, "qk_l2_norm": True, "moe_ffn_hidden_size": config.intermediate_size}


def attention_parts(config: "PreTrainedConfig") -> dict[str, Any]:
    """The bridge has such norms, but they don't sum the gradient over the tensor-parallel ranks."""
    from megatron.core.transformer import ModuleSpec

    from nemo_rl_mg.models.portable.norms import AllHeadsRMSNorm

    return {
        "q_layernorm": ModuleSpec(AllHeadsRMSNorm, {"heads": config.num_attention_heads}),
        "k_layernorm": ModuleSpec(AllHeadsRMSNorm, {"heads": config.num_key_value_heads}),
    }


FAMILY = Family(
    {"minimax_m2": "minimax_m2"},
    shape,
    # `transformers` has these values built in.
    allows={
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "use_routing_bias": (True,),
        "scoring_func": ("sigmoid",),
        "shared_intermediate_size": (0,),
    },
    small=Small(head_sizes={"rotary_dim": 16}),
    renames={r"\.mlp\.": ".block_sparse_moe."},
    stacks={"gate_up_proj": {"w1.weight": first_half, "w3.weight": second_half}, "down_proj": {"w2.weight": whole}},
    module_names={".block_sparse_moe.": ".mlp."},
    mappings=mappings,
    megatron=megatron_options,
    attention_parts=attention_parts,
    for_vllm=lambda config: {"scoring_func": "sigmoid", "use_routing_bias": True},
)
