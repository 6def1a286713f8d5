"""Qwen3.5 and 3.6, dense and MoE. The text model is Qwen3-Next's, with the delta net's projections stored apart.

The bridge's own mapping makes two hybrid layers of each, which routes and pipeline stages would then have to count.
"""

from dataclasses import replace
from typing import Any

from nemo_rl_mg.models.families import qwen3_next


def mappings() -> list[Any]:
    from megatron.bridge.models.conversion.param_mapping import AutoMapping, GatedMLPMapping, GDNLinearMappingSeparate

    from nemo_rl_mg.models.mappings import ATTENTION, MLP

    layer = "model.layers.*"
    projections = {name: f"{layer}.linear_attn.in_proj_{name}.weight" for name in ("qkv", "z", "b", "a")}
    gate, up, down = (f"{layer}.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        GDNLinearMappingSeparate(f"{ATTENTION}.in_proj.weight", **projections),
        AutoMapping(f"{MLP}.linear_fc1.layer_norm_weight", f"{layer}.post_attention_layernorm.weight"),
        GatedMLPMapping(f"{MLP}.linear_fc1.weight", gate=gate, up=up),
        AutoMapping(f"{MLP}.linear_fc2.weight", down),
    ]


FAMILY = replace(
    qwen3_next.FAMILY,
    model_types={
        "qwen3_5": "qwen3_5_text",
        "qwen3_5_text": "qwen3_5_text",
        "qwen3_5_moe": "qwen3_5_moe_text",
        "qwen3_5_moe_text": "qwen3_5_moe_text",
    },
    allows=qwen3_next.FAMILY.allows | {"attn_output_gate": (True,), "attention_bias": (False,)},
    renames={r"^model\.language_model\.": "model."},
    towers=("model.visual.",),
    for_bridge={"architectures": ["Qwen3NextForCausalLM"], "shared_expert_intermediate_size": None},
    mappings=mappings,
    has_embeddings_on_every_engine_stage=False,
)
