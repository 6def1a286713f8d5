"""GLM-4.5, 4.6 and 4.7."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.models.families import Config, Family, deepseek_v3
from nemo_rl_mg.models.shape import Shape, sizes, transformer_shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def shape(config: Config) -> Shape:
    common = transformer_shape(config)
    shared_expert = sizes(config, "moe_intermediate_size")
    return replace(common, has_router_bias=True, by_tensor=common.by_tensor | shared_expert)


def mappings() -> list[Any]:
    from nemo_rl_mg.models.mappings import expert_mappings

    return expert_mappings("model.layers.*.mlp.experts", "gate_proj", "up_proj", "down_proj")


def megatron_options(config: "PreTrainedConfig") -> dict[str, Any]:
    return {"moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts}


FAMILY = Family({"glm4_moe": "glm4_moe"}, shape, mtp=deepseek_v3.mtp, mappings=mappings, megatron=megatron_options)
