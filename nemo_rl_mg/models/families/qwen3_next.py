from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.models.families import Family, MtpNames, Small
from nemo_rl_mg.models.shape import Shape, sizes, transformer_shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def shape(config: dict[str, Any]) -> Shape:
    return replace(
        transformer_shape(config),
        is_hybrid=True,
        runs_on_cpu_vllm=False,
        by_tensor=sizes(config, "num_attention_heads", "num_key_value_heads", "shared_expert_intermediate_size"),
        by_tensor_and_context=sizes(config, "linear_num_key_heads", "linear_num_value_heads"),
    )


def megatron_options(config: "PreTrainedConfig") -> dict[str, Any]:
    pattern = [1 if kind == "linear_attention" else 0 for kind in config.layer_types]
    return {"linear_attention_freq": pattern}


MTP = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", ("mtp.layers.0",), "mtp.norm")

FAMILY = Family(
    {"qwen3_next": "qwen3_next"},
    shape,
    allows={"decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    small=Small(
        counts={"linear_num_key_heads": 4, "linear_num_value_heads": 8},
        widths={"shared_expert_intermediate_size": 32},
        head_sizes={"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    ),
    mtp=lambda config: MTP,
    megatron=megatron_options,
    has_embeddings_on_every_engine_stage=True,
)
