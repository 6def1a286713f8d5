from typing import Any

from nemo_rl_mg.models.families import Config, Family, MtpNames, Small
from nemo_rl_mg.models.shape import Shape, sizes


def shape(config: dict[str, Any]) -> Shape:
    layers = config["layers_block_type"]
    has_experts = "moe" in layers
    shared = ["moe_shared_expert_intermediate_size"] if has_experts else []
    return Shape(
        layers=len(layers),
        hidden_size=config["hidden_size"],
        vocab_size=config["vocab_size"],
        max_tokens=config["max_position_embeddings"],
        experts=config["n_routed_experts"] if has_experts else 0,
        has_router_bias=has_experts,
        is_hybrid=True,
        runs_on_cpu_vllm=not has_experts,
        by_tensor=sizes(config, "num_attention_heads", "num_key_value_heads", "intermediate_size", "n_groups", *shared),
        by_tensor_and_context=sizes(config, "mamba_num_heads"),
        by_expert_tensor=sizes(config, "moe_intermediate_size") if has_experts else {},
    )


def mtp(config: Config) -> MtpNames:
    """The first block also has the projection, and the last one the final norm."""
    kinds = tuple(kind.removeprefix("full_") for kind in config["mtp_layers_block_type"])
    blocks = tuple(f"mtp.layers.{index}" for index in range(len(kinds)))
    first, last = blocks[0], blocks[-1]
    return MtpNames(f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", blocks, f"{last}.final_layernorm", kinds)


FAMILY = Family(
    {"nemotron_h": "nemotron_h"},
    shape,
    # Megatron's mixer has these values built in.
    allows={
        "layer_norm_epsilon": (1e-5,),
        "conv_kernel": (4,),
        "mamba_hidden_act": ("silu",),
        "mlp_hidden_act": ("relu2",),
    },
    small=Small(
        counts={"mamba_num_heads": 8, "n_groups": 2},
        widths={"moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32},
        head_sizes={"mamba_head_dim": 16, "ssm_state_size": 16},
    ),
    renames={r"^model\.": "backbone.", r"^backbone\.embedding\.": "backbone.embeddings."},
    mtp=mtp,
    # Megatron can't run a shared expert beside the exchange of latent tokens.
    megatron=lambda config: {"moe_shared_expert_overlap": False} if config.moe_latent_size else {},
    module_names={"backbone.": "model."},
    has_grouped_experts_only=True,
    has_embeddings_on_every_engine_stage=True,
)
