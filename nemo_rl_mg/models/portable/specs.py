"""Megatron's layer specs, filled with the portable layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_mlp_module_spec_for_backend
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch.nn import functional as F

from nemo_rl_mg.models.portable.activations import SwiGLU
from nemo_rl_mg.models.portable.attention import Attention
from nemo_rl_mg.models.portable.experts import GroupedExperts
from nemo_rl_mg.models.portable.mamba import ConvolutionAndScan
from nemo_rl_mg.models.portable.norms import LayerNormColumnParallelLinear, RMSNorm

CAUSAL = {"attn_mask_type": AttnMaskType.causal}

Slots = dict[str, Any]  # some of the fields of a layer's submodules, or of its attention's
MakeBlock = Callable[[Any, int | None], TransformerBlockSubmodules]  # from a config and a virtual stage


class _Backend(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return LayerNormColumnParallelLinear

    def layer_norm(self, **_: object) -> type:
        return RMSNorm

    def activation_func(self) -> type:
        return SwiGLU

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> partial[GroupedExperts]:
        sequential_mlp = super().grouped_mlp_modules(moe_use_grouped_gemm)
        return partial(GroupedExperts, **sequential_mlp.keywords)


def use_portable_layers(config: Any, is_hybrid: bool, attention_parts: Slots) -> None:
    """`config` is the bridge's model config or provider. `attention_parts` are a family's own."""
    is_swiglu = config.gated_linear_unit and config.activation_func is F.silu and not config.activation_func_clamp_value
    # Despite its name, this has Megatron take the activation from the spec.
    config.use_te_activation_func = is_swiglu and not config.bias_activation_fusion
    if is_hybrid:
        config.hybrid_stack_spec = _hybrid_stack(config)
    else:
        config.transformer_layer_spec = _with_attention_parts(_transformer_block, attention_parts)


def use_portable_attention(config: Any, attention_parts: Slots) -> None:
    """Among Transformer Engine's layers. Its own has windows and sinks only in some of its kernels and layouts."""
    config.transformer_layer_spec = _with_attention_parts(
        _engine_block, {"core_attention": Attention} | attention_parts
    )


def _with_attention_parts(make_block: MakeBlock, parts: Slots) -> MakeBlock:
    def make(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
        block = make_block(getattr(config, "transformer", config), vp_stage)  # a model config holds Megatron's
        for layer in block.layer_specs:
            for name, module in parts.items():
                setattr(layer.submodules.self_attention.submodules, name, module)
        return block

    return make


def _engine_block(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    return get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=vp_stage)


def _transformer_block(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    """The layers of this pipeline stage, each with attention of some kind and an MLP or experts."""
    has_linear_attention = variants.get_linear_attention_pattern(config)
    has_experts = variants.get_moe_layer_pattern(config) if config.num_moe_experts else [0] * config.num_layers
    first = get_transformer_layer_offset(config, vp_stage)
    layers = []
    for index in range(first, first + get_num_layers_to_build(config, vp_stage)):
        if has_linear_attention[index]:
            attention = _delta_net(config)
        elif config.multi_latent_attention:
            attention = _latent_attention()
        else:
            attention = _attention(config)
        mlp = _mlp(config.num_moe_experts if has_experts[index] else None)
        layers.append(_layer(TransformerLayer, attention | mlp))
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm)


def _hybrid_stack(config: TransformerConfig) -> ModuleSpec:
    """Layers that each have one of Mamba, attention, an MLP and experts."""
    mixer = MambaMixerSubmodules(LayerNormColumnParallelLinear, RowParallelLinear, ConvolutionAndScan)
    mamba = MambaLayerSubmodules(mixer=ModuleSpec(MambaMixer, submodules=mixer), mamba_bda=get_bias_dropout_add)
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=_layer(TransformerLayer, _attention(config)),
        mlp_layer=_layer(MLPLayer, _mlp(None)),
        moe_layer=_layer(MoETransformerLayer, _mlp(config.num_moe_experts)),
        final_norm=RMSNorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


def _layer(module: type, slots: Slots) -> ModuleSpec:
    return ModuleSpec(module, submodules=TransformerLayerSubmodules(**slots))


def _attention(config: TransformerConfig) -> Slots:
    head_norm = RMSNorm if config.qk_layernorm else IdentityOp
    parts = SelfAttentionSubmodules(
        linear_qkv=LayerNormColumnParallelLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
        core_attention=Attention,
        linear_proj=RowParallelLinear,
    )
    return {"self_attention": ModuleSpec(SelfAttention, CAUSAL, parts), "self_attn_bda": get_bias_dropout_add}


def _latent_attention() -> Slots:
    parts = MLASelfAttentionSubmodules(
        linear_q_proj=ColumnParallelLinear,
        linear_q_down_proj=ColumnParallelLinear,
        linear_q_up_proj=ColumnParallelLinear,
        linear_kv_down_proj=ColumnParallelLinear,
        linear_kv_up_proj=ColumnParallelLinear,
        q_layernorm=RMSNorm,
        kv_layernorm=RMSNorm,
        core_attention=Attention,
        linear_proj=RowParallelLinear,
    )
    attention = ModuleSpec(MLASelfAttention, CAUSAL, parts)
    return {"input_layernorm": RMSNorm, "self_attention": attention, "self_attn_bda": get_bias_dropout_add}


def _delta_net(config: TransformerConfig) -> Slots:
    attention = variants.get_gated_delta_net_module_spec(config, _Backend())
    return {"self_attention": attention, "self_attn_bda": get_bias_dropout_add}


def _mlp(experts: int | None) -> Slots:
    return {
        "pre_mlp_layernorm": RMSNorm if experts else IdentityOp,
        "mlp": get_mlp_module_spec_for_backend(_Backend(), experts, False, use_te_activation_func=True),
        "mlp_bda": get_bias_dropout_add,
    }
