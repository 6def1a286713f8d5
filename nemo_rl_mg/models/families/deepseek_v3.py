from dataclasses import replace
from typing import Any

from nemo_rl_mg.models.families import Config, Family, MtpNames, Small
from nemo_rl_mg.models.shape import Shape, sizes, transformer_shape


def shape(config: dict[str, Any]) -> Shape:
    common = transformer_shape(config)
    own_sizes = sizes(config, "moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim")
    return replace(common, has_router_bias=True, runs_on_cpu_vllm=False, by_tensor=common.by_tensor | own_sizes)


def mtp(config: Config) -> MtpNames:
    """It is numbered on from the other layers."""
    layer = f"model.layers.{config['num_hidden_layers']}"
    return MtpNames(
        embedding_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        projection=f"{layer}.eh_proj",
        blocks=(layer,),
        final_norm=f"{layer}.shared_head.norm",
        copies={
            f"{layer}.embed_tokens.weight": "model.embed_tokens.weight",
            f"{layer}.shared_head.head.weight": "lm_head.weight",
        },
    )


def for_vllm(config: Config) -> Config:
    """Without the first two, its routers would silently take a softmax, and no bias."""
    defaults: Config = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if "mlp_layer_types" in config:  # the newer spelling
        defaults["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")
    return defaults


FAMILY = Family(
    {"deepseek_v3": "deepseek_v3"},
    shape,
    mtp=mtp,
    for_vllm=for_vllm,
    vllm_allows={"rope_type": ("default", "yarn")},
    megatron=lambda config: {"apply_rope_fusion": False},  # the fused kernel can't be given positions
    allows={"rope_interleave": (True,), "moe_layer_freq": (1,), "scoring_func": ("sigmoid",)},
    small=Small(
        head_sizes={
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
        },
        derived=("head_dim", "qk_head_dim", "mlp_layer_types"),
    ),
)
