"""What each kind of Megatron's modules keeps for a token: for the backward pass, and in the generator's cache.

The activations are those of the portable layers. Each module's input counts twice: before its norm, and after.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_layer import MoETransformerLayer, TransformerLayer
from torch import nn

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.mtp import MtpLayer
from nemo_rl_mg.models.portable.attention import Attention
from nemo_rl_mg.models.portable.norms import AllHeadsRMSNorm
from nemo_rl_mg.models.portable.sparse_attention import SparseAttention
from nemo_rl_mg.resolve.memory.architecture import Architecture
from nemo_rl_mg.resolve.memory.blocks import Block, Keys
from nemo_rl_mg.resolve.memory.built.weights import weight_of, weights_of

LAYERS = (TransformerLayer, MoETransformerLayer, MLPLayer, MambaLayer)
# By name, since Transformer Engine's is a class only where that is installed.
CORE_ATTENTIONS = (Attention.__name__, SparseAttention.__name__, "TEDotProductAttention")


def read_architecture(chunk: nn.Module) -> Architecture:
    """`chunk` has all the layers, and every tensor whole."""
    model: Any = next((module for module in chunk.modules() if isinstance(module, LanguageModule)), None)
    if not hasattr(model, "decoder"):
        raise InputError(f"model.name: a plan needs one of Megatron's decoders, and {type(chunk).__name__} has none.")
    embedding = model.embedding.word_embeddings.weight

    last = Block()
    for name, module in model.decoder.named_children():
        if name != "layers":
            last += _part(module, name)
    placed = {embedding, model.output_layer.weight, *model.decoder.parameters()}
    draft = getattr(chunk, "draft", None)
    if draft is not None:
        placed.update(draft.parameters())
    return Architecture(
        embedding=weight_of(embedding, "embedding"),
        is_tied=model.share_embeddings_and_output_weights,
        first=_all_else(chunk, placed),
        layers=tuple(map(_layer, model.decoder.layers)),
        last=last,
        draft=Block() if draft is None else _draft(draft),
    )


def _all_else(module: nn.Module, placed: set[nn.Parameter]) -> Block:
    """The weights that are not placed, with the name of each outermost module that has no others."""
    left = [parameter for parameter in module.parameters() if parameter not in placed]
    if len(left) == len(list(module.parameters())):
        return Block(tuple(map(weight_of, left)), estimated=(type(module).__name__,)) if left else Block()
    own = [parameter for parameter in module.parameters(recurse=False) if parameter not in placed]
    return sum((_all_else(child, placed) for child in module.children()), Block(tuple(map(weight_of, own))))


def _draft(draft: MtpLayer) -> Block:
    """Its three norms each keep their input, and its projection the outputs of two."""
    block = Block(activations=5 * draft.config.hidden_size)
    for name, module in draft.named_children():
        if module is draft.layers:
            block = sum(map(_layer, draft.layers), block)
        else:
            block += Block(weights_of(module, name))
    weights = tuple(replace(weight, is_of_draft=True, lora_target=None) for weight in block.weights)
    return replace(block, weights=weights)


def _layer(layer: nn.Module) -> Block:
    block = Block(tuple(map(weight_of, layer.parameters(recurse=False))), estimated=_unless_one_of(layer, LAYERS))
    for name, module in layer.named_children():
        block += _part(module, name)
    return block


def _part(module: nn.Module, name: str) -> Block:
    """One of a layer's own modules. A class that derives from a known one is taken for that, and named as estimated."""
    weights = Block(weights_of(module, name))
    for module_class, kept in KINDS.items():
        if isinstance(module, module_class):
            return weights + kept(module) + Block(estimated=_unless_one_of(module, (module_class,)))
    matrices = [weight for weight in weights.weights if weight.columns > 1]
    if not matrices:  # a norm, or nothing
        return weights
    inputs_and_outputs = sum(weight.rows + weight.columns for weight in matrices)
    return weights + Block(activations=inputs_and_outputs, estimated=(type(module).__name__,))


def _unless_one_of(module: nn.Module, classes: tuple[type, ...]) -> tuple[str, ...]:
    return () if type(module) in classes else (type(module).__name__,)


def _attention(attention: SelfAttention) -> Block:
    config = attention.config
    query_size = config.num_attention_heads * config.kv_channels
    kv_size = 2 * config.num_query_groups * config.kv_channels
    qkv_size = len(attention.linear_qkv.weight)
    gate_size = qkv_size - query_size - kv_size
    activations = 2 * config.hidden_size + 3 * query_size + 2 * gate_size + kv_size + qkv_size
    if isinstance(attention.q_layernorm, AllHeadsRMSNorm):  # it keeps its output too, before the scale
        activations += query_size + kv_size // 2
    return Block(activations=activations) + _core(attention.core_attention, Keys(kv_size, config.num_query_groups))


def _latent_attention(attention: MLASelfAttention) -> Block:
    config = attention.config
    query_size = config.num_attention_heads * (config.qk_head_dim + config.qk_pos_emb_head_dim)
    value_size = config.num_attention_heads * config.v_head_dim
    ranks = (config.q_lora_rank or 0) + config.kv_lora_rank
    activations = 2 * (config.hidden_size + ranks + query_size) + 3 * value_size
    latent_keys = Keys(config.kv_lora_rank + config.qk_pos_emb_head_dim)
    return Block(activations=activations) + _core(attention.core_attention, latent_keys)


def _core(core: nn.Module, keys: Keys) -> Block:
    """An indexer adds its own key to the cache. It keeps nothing for the backward pass, which does not reach it."""
    all_keys = [replace(keys, window=_window(core))]
    if isinstance(core, SparseAttention):
        all_keys.append(Keys(core.indexer.wk.out_features))
    name = type(core).__name__
    return Block(keys=tuple(all_keys), estimated=() if name in CORE_ATTENTIONS else (name,))


def _window(core: nn.Module) -> int | None:
    """Both kinds of attention count only the tokens before a query. Transformer Engine's has -1 for all of them."""
    before = core.window if isinstance(core, Attention) else (getattr(core, "window_size", None) or (-1, 0))[0]
    return None if before is None or before < 0 else before + 1


def _mamba(mixer: MambaMixer) -> Block:
    conv_dim = mixer.d_inner + 2 * mixer.ngroups * mixer.d_state
    conv_state = (mixer.d_conv - 1) * conv_dim
    activations = 2 * mixer.d_model + conv_dim + 4 * mixer.d_inner
    return Block(activations=activations, recurrent_state=mixer.d_inner * mixer.d_state + conv_state)


def _delta_net(net: GatedDeltaNet) -> Block:
    conv_state = (net.conv_kernel_dim - 1) * net.conv_dim
    repeated_keys = 2 * net.num_value_heads * net.key_head_dim  # and queries, for each head of values
    activations = 2 * net.hidden_size + 3 * net.conv_dim + repeated_keys + 6 * net.v_dim
    return Block(activations=activations, recurrent_state=net.v_dim * net.key_head_dim + conv_state)


def _mlp(mlp: MLP) -> Block:
    return Block(activations=2 * mlp.config.hidden_size + _inner_values(mlp))


def _inner_values(mlp: MLP) -> int:
    """Before its activation, and after."""
    return int(mlp.linear_fc1.weight.shape[0] + mlp.linear_fc2.weight.shape[1])


def _moe(moe: MoELayer) -> Block:
    config = moe.config
    width = config.moe_latent_size or config.hidden_size  # latent experts work in a narrower space
    size = config.moe_ffn_hidden_size
    fc1_size = 2 * size if config.gated_linear_unit else size
    in_one_expert = width + fc1_size + 2 * size  # its activation is kept before and after the router's weight
    activations = 2 * config.hidden_size + 2 * config.num_moe_experts + config.moe_router_topk * in_one_expert
    if moe.use_shared_expert:
        shared = moe.shared_experts
        gated_output = config.hidden_size if shared.gate_weight is not None else 0
        activations += _inner_values(shared) + gated_output
    return Block(
        expert_ranks=config.num_moe_experts // moe.num_local_experts,
        experts_per_token=config.moe_router_topk,
        activations=activations,
    )


KINDS: dict[type, Callable[[Any], Block]] = {
    SelfAttention: _attention,
    MLASelfAttention: _latent_attention,
    MambaMixer: _mamba,
    GatedDeltaNet: _delta_net,
    MLP: _mlp,
    MoELayer: _moe,
}
