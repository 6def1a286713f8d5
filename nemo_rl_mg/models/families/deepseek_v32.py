"""DeepSeek-V3.2: V3, in which an indexer chooses the keys that each query sees."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.models.families import Small, deepseek_v3

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def mappings() -> list[Any]:
    from nemo_rl_mg.models.mappings import indexer_mappings

    return indexer_mappings()


def attention_parts(config: "PreTrainedConfig", is_interleaved: bool = False) -> dict[str, Any]:
    from megatron.core.transformer import ModuleSpec

    from nemo_rl_mg.models.portable.sparse_attention import SparseAttention

    return {"core_attention": ModuleSpec(SparseAttention, {"hf_config": config, "is_interleaved": is_interleaved})}


def megatron_options(config: "PreTrainedConfig") -> dict[str, Any]:
    has_experts = [int(kind == "sparse") for kind in config.mlp_layer_types]
    return deepseek_v3.FAMILY.megatron(config) | {"moe_layer_freq": has_experts}


FAMILY = replace(
    deepseek_v3.FAMILY,
    model_types={"deepseek_v32": "deepseek_v32"},
    small=deepseek_v3.FAMILY.small
    | Small({"index_topk": 16}, head_sizes={"index_head_dim": 32}, derived=("indexer_types",)),
    for_bridge={"architectures": ["DeepseekV3ForCausalLM"]},
    mappings=mappings,
    megatron=megatron_options,
    attention_parts=attention_parts,
    runs_on_transformer_engine=False,  # whose layers fuse the norm that the indexer's queries come from
    has_plain_attention=False,
)
