"""What each kind of layer holds: its weights in Megatron's order, and what it keeps for each token.

The order counts, because it decides which data-parallel rank has a weight's optimizer state.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

Config = dict[str, Any]  # a model's config.json

MAMBA_CONV_WIDTH = 4


@dataclass(frozen=True)
class Weight:
    rows: int
    columns: int = 1
    split: Literal["rows", "columns"] | None = None  # between the tensor-parallel ranks
    kind: str = ""  # one of LoRA's targets, "router", "embedding" or "convolution"
    is_float32: bool = False
    # The rest is where an engine splits it less than the trainer does.
    grouped_rows: int = 0  # those of key-value heads, or of Mamba's groups...
    groups: int = 1  # ...which are copied once there are more ranks than this
    is_whole_in_engine: bool = False
    is_shared_expert: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Block:
    weights: tuple[Weight, ...] = ()
    activations: int = 0  # values that a token keeps for the backward pass, on all tensor-parallel ranks together
    kv_cache: int = 0  # values that a token has in the generator's cache...
    kv_heads: int = 1  # ...which can be split this many ways
    recurrent_state: int = 0  # float32 values that a sequence has there

    @cached_property
    def weight_counts(self) -> Counter[Weight]:
        return Counter(self.weights)

    def weights_on_a_rank(self, expert_parallel: int) -> tuple[Weight, ...]:
        """With only one expert-parallel rank's experts. All the experts' weights are next to each other."""
        expert_indices = [index for index, weight in enumerate(self.weights) if weight.kind == "experts"]
        if not expert_indices:
            return self.weights
        local_experts_end = expert_indices[0] + len(expert_indices) // expert_parallel
        all_experts_end = expert_indices[-1] + 1
        return self.weights[:local_experts_end] + self.weights[all_experts_end:]

    def __add__(self, other: "Block") -> "Block":
        return Block(
            weights=self.weights + other.weights,
            activations=self.activations + other.activations,
            kv_cache=self.kv_cache + other.kv_cache,
            kv_heads=max(self.kv_heads, other.kv_heads),
            recurrent_state=self.recurrent_state + other.recurrent_state,
        )


def layers_of(config: Config) -> list[Block]:
    """An untested family is taken for a plain transformer."""
    if config.get("model_type") == "nemotron_h":
        return _hybrid_layers(config)
    has_experts = _expert_count(config) > 0
    first_moe_layer = config.get("first_k_dense_replace", 0)
    layers = []
    for index, attention in enumerate(_attention_kinds(config)):
        mlp = _moe if has_experts and index >= first_moe_layer else _mlp
        layers.append(attention(config) + mlp(config))
    return layers


def _hybrid_layers(config: Config) -> list[Block]:
    """Each is one of Mamba, attention, an MLP and experts. config.json names them by letters or by words."""
    kinds = {"M": _mamba, "mamba": _mamba, "linear_attention": _mamba, "-": _mlp, "mlp": _mlp, "E": _moe, "moe": _moe}
    pattern = config.get("layers_block_type") or config["hybrid_override_pattern"]
    return [kinds.get(name, _attention)(config) for name in pattern]


def _attention_kinds(config: Config) -> list[Callable[[Config], Block]]:
    """What makes the first half of each layer."""
    layers = config.get("num_hidden_layers", 0)
    if config.get("model_type") != "qwen3_next":
        attention = _latent_attention if config.get("kv_lora_rank") else _attention
        return [attention] * layers
    if config.get("layer_types"):
        return [_delta_net if name == "linear_attention" else _attention for name in config["layer_types"]]
    interval = config.get("full_attention_interval", 4)
    return [_attention if number % interval == 0 else _delta_net for number in range(1, layers + 1)]


def _attention(config: Config) -> Block:
    model_type = str(config.get("model_type"))
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_heads = config.get("num_key_value_heads") or heads
    query_size = heads * head_dim
    kv_size = 2 * kv_heads * head_dim
    gate_size = query_size if model_type == "qwen3_next" else 0
    qkv_size = query_size + gate_size + kv_size

    weights = [Weight(hidden, query_size, "columns", "attention")]  # linear_proj
    if config.get("attention_bias"):
        weights.append(Weight(hidden))
    weights.append(Weight(qkv_size, hidden, "rows", "attention", grouped_rows=kv_size, groups=kv_heads))  # linear_qkv
    if config.get("attention_bias") or model_type == "qwen2":
        weights.append(Weight(qkv_size, split="rows", grouped_rows=kv_size, groups=kv_heads))
    weights.append(Weight(hidden))  # the input's norm
    if model_type.startswith("qwen3"):
        weights += [Weight(head_dim), Weight(head_dim)]  # q_layernorm and k_layernorm

    activations = 2 * hidden + 3 * query_size + 2 * gate_size + kv_size + qkv_size
    return Block(tuple(weights), activations, kv_cache=kv_size, kv_heads=kv_heads)


def _latent_attention(config: Config) -> Block:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    rope_dim = config["qk_rope_head_dim"]
    nope_dim = config["qk_nope_head_dim"]
    query_size = heads * (nope_dim + rope_dim)
    value_size = heads * config["v_head_dim"]
    query_rank = config.get("q_lora_rank") or 0
    kv_rank = config["kv_lora_rank"]

    weights = [
        Weight(hidden),  # input_layernorm
        Weight(hidden, value_size, "columns", "attention"),  # linear_proj
    ]
    if query_rank:
        weights.append(Weight(query_rank, hidden, "rows", is_whole_in_engine=True))  # linear_q_down_proj
        weights.append(Weight(query_size, query_rank, "rows", "attention"))  # linear_q_up_proj
    else:
        weights.append(Weight(query_size, hidden, "rows", "attention"))  # linear_q_proj
    weights.append(Weight(kv_rank + rope_dim, hidden, "rows", is_whole_in_engine=True))  # linear_kv_down_proj
    weights.append(Weight(heads * nope_dim + value_size, kv_rank, "rows", "attention"))  # linear_kv_up_proj
    if query_rank:
        weights.append(Weight(query_rank))  # q_layernorm
    weights.append(Weight(kv_rank))  # kv_layernorm

    activations = 2 * (hidden + query_rank + kv_rank + query_size) + 3 * value_size
    return Block(tuple(weights), activations, kv_cache=kv_rank + rope_dim)


def _mamba(config: Config) -> Block:
    hidden = config["hidden_size"]
    heads = config["mamba_num_heads"]
    state_size = config["ssm_state_size"]
    inner = heads * config["mamba_head_dim"]
    groups = config["n_groups"]
    grouped = 2 * groups * state_size  # B and C
    conv_dim = inner + grouped
    weights = (
        Weight(conv_dim, MAMBA_CONV_WIDTH, "rows", "convolution", grouped_rows=grouped, groups=groups),
        Weight(conv_dim, split="rows", grouped_rows=grouped, groups=groups),  # its bias
        Weight(heads, split="rows"),  # dt_bias
        Weight(heads, split="rows", is_float32=True),  # A_log
        Weight(heads, split="rows", is_float32=True),  # D
        Weight(inner + conv_dim + heads, hidden, "rows", "mamba", grouped_rows=grouped, groups=groups),  # in_proj
        Weight(hidden),  # the input's norm
        Weight(inner, split="rows"),  # the output's norm
        Weight(hidden, inner, "columns"),  # out_proj
    )
    activations = 2 * hidden + conv_dim + 4 * inner
    conv_state = (MAMBA_CONV_WIDTH - 1) * conv_dim
    return Block(weights, activations, recurrent_state=inner * state_size + conv_state)


def _delta_net(config: Config) -> Block:
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    value_dim = config["linear_value_head_dim"]
    key_dim = config["linear_key_head_dim"]
    conv_width = config.get("linear_conv_kernel_dim", 4)
    inner = heads * value_dim
    conv_dim = inner + 2 * config["linear_num_key_heads"] * key_dim  # values, queries and keys
    weights = (
        Weight(heads, split="rows"),  # dt_bias
        Weight(heads, split="rows"),  # A_log
        Weight(inner + conv_dim + 2 * heads, hidden, "rows"),  # in_proj
        Weight(hidden),  # the input's norm
        Weight(conv_dim, conv_width, "rows", "convolution"),
        Weight(value_dim),  # out_norm
        Weight(hidden, inner, "columns"),  # out_proj
    )
    activations = 2 * hidden + 3 * conv_dim + 2 * heads * key_dim + 6 * inner
    conv_state = (conv_width - 1) * conv_dim
    return Block(weights, activations, recurrent_state=inner * key_dim + conv_state)


def _mlp(config: Config) -> Block:
    hidden = config["hidden_size"]
    feed_forward = _feed_forward(config, config["intermediate_size"])
    fc1, fc2 = feed_forward.weights
    norm = Weight(hidden)
    weights: tuple[Weight, ...] = (fc1, norm, fc2)
    if config.get("mlp_bias"):
        weights = (fc1, Weight(fc1.rows, split="rows"), norm, fc2, Weight(hidden))
    return Block(weights, 2 * hidden + feed_forward.activations)


def _moe(config: Config) -> Block:
    hidden = config["hidden_size"]
    experts = _expert_count(config)
    top_k = config["num_experts_per_tok"]
    expert_size = config.get("moe_intermediate_size") or config["intermediate_size"]
    # Latent experts work in a narrower space, between two projections that all of them share.
    latent_size = config.get("moe_latent_size")
    width = latent_size or hidden
    projections = (Weight(width, hidden), Weight(hidden, width)) if latent_size else ()
    expert = _feed_forward(config | {"hidden_size": width}, expert_size)

    norm = Weight(hidden)
    router = Weight(experts, hidden, kind="router")
    one_expert = tuple(replace(weight, kind="experts") for weight in expert.weights)
    activations = 2 * hidden + 2 * experts + top_k * (width + expert.activations + expert_size)
    routed = Block((norm, router) + projections + one_expert * experts, activations)
    return routed + _shared_experts(config, expert_size)


def _shared_experts(config: Config, expert_size: int) -> Block:
    gated_size = config.get("shared_expert_intermediate_size")
    if gated_size:
        gate = Block((Weight(config["hidden_size"]),), activations=config["hidden_size"])
        return gate + _feed_forward(config, gated_size, is_shared_expert=True)
    size = config.get("moe_shared_expert_intermediate_size") or config.get("n_shared_experts", 0) * expert_size
    return _feed_forward(config, size, is_shared_expert=True) if size else Block()


def _feed_forward(config: Config, size: int, is_shared_expert: bool = False) -> Block:
    hidden = config["hidden_size"]
    is_gated = config.get("model_type") != "nemotron_h"
    fc1_size = 2 * size if is_gated else size
    fc1 = Weight(fc1_size, hidden, "rows", "mlp", is_shared_expert=is_shared_expert)
    fc2 = Weight(hidden, size, "columns", "mlp", is_shared_expert=is_shared_expert)
    return Block((fc1, fc2), activations=fc1_size + size)


def _expert_count(config: Config) -> int:
    return config.get("num_experts") or config.get("n_routed_experts") or config.get("num_local_experts") or 0
