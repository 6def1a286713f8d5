"""What each kind of layer holds: its weights in Megatron's order, and what it keeps for each token."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Config = dict[str, Any]


@dataclass(frozen=True)
class Weight:
    rows: int
    columns: int = 1
    split: Literal["rows", "columns"] | None = None  # between the tensor-parallel ranks
    kind: str = ""  # one of LoRA's targets, "router" or "embedding"
    is_float32: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Block:
    weights: tuple[Weight, ...] = ()
    saved: int = 0  # values that a token keeps for the backward pass, on all tensor-parallel ranks together
    keys: int = 0  # values that a token has in the generator's cache...
    key_heads: int = 1  # ...which can be split this many ways
    state: int = 0  # float32 values that a sequence has there

    def on_one_of(self, expert_ranks: int) -> tuple[Weight, ...]:
        experts = [place for place, weight in enumerate(self.weights) if weight.kind == "experts"]
        if not experts:
            return self.weights
        return self.weights[: experts[0] + len(experts) // expert_ranks] + self.weights[experts[-1] + 1 :]

    def __add__(self, other: "Block") -> "Block":
        sums = (self.weights + other.weights, self.saved + other.saved, self.keys + other.keys)
        return Block(*sums, max(self.key_heads, other.key_heads), self.state + other.state)


def layers_of(config: Config) -> list[Block]:
    """An untested family is taken for a plain transformer."""
    kind, count = config.get("model_type"), config.get("num_hidden_layers", 0)
    if kind == "nemotron_h":
        makers = {"M": _mamba, "*": _attention, "-": _mlp, "E": _experts}
        makers |= {"mamba": _mamba, "linear_attention": _mamba, "mlp": _mlp, "moe": _experts}
        pattern = config.get("layers_block_type") or config["hybrid_override_pattern"]
        return [makers.get(name, _attention)(config) for name in pattern]
    mixers = [_latent_attention if config.get("kv_lora_rank") else _attention] * count
    if kind == "qwen3_next":
        period = config.get("full_attention_interval", 4)
        names = config.get("layer_types") or ["linear_attention" * bool((at + 1) % period) for at in range(count)]
        mixers = [_delta_net if name == "linear_attention" else _attention for name in names]
    dense = config.get("first_k_dense_replace", 0) if _expert_count(config) else count
    return [mixer(config) + (_mlp if at < dense else _experts)(config) for at, mixer in enumerate(mixers)]


def _attention(config: Config) -> Block:
    kind, hidden, heads = config.get("model_type"), config["hidden_size"], config["num_attention_heads"]
    size, key_heads = config.get("head_dim") or hidden // heads, config.get("num_key_value_heads") or heads
    queries, keys = heads * size, 2 * key_heads * size
    is_gated, has_norms = kind == "qwen3_next", str(kind).startswith("qwen3")
    outputs, has_biases = queries * (1 + is_gated) + keys, bool(config.get("attention_bias"))
    weights = (
        Weight(hidden, queries, "columns", "attention"),
        *[Weight(hidden)] * has_biases,
        Weight(outputs, hidden, "rows", "attention"),
        *[Weight(outputs, split="rows")] * (has_biases or kind == "qwen2"),
        Weight(hidden),
        *[Weight(size)] * (2 * has_norms),
    )
    return Block(weights, 2 * hidden + (3 + 2 * is_gated) * queries + keys + outputs, keys, key_heads)


def _latent_attention(config: Config) -> Block:
    hidden, heads, rope = config["hidden_size"], config["num_attention_heads"], config["qk_rope_head_dim"]
    queries, values = heads * (config["qk_nope_head_dim"] + rope), heads * config["v_head_dim"]
    query_rank, rank, keys = config.get("q_lora_rank") or 0, config["kv_lora_rank"], queries - heads * rope + values
    weights = (
        Weight(hidden),
        Weight(hidden, values, "columns", "attention"),
        *[Weight(query_rank, hidden, "rows")] * bool(query_rank),
        Weight(queries, query_rank or hidden, "rows", "attention"),
        Weight(rank + rope, hidden, "rows"),
        Weight(keys, rank, "rows", "attention"),
        *(Weight(size) for size in (query_rank, rank) if size),
    )
    return Block(weights, 2 * (hidden + query_rank + rank + queries) + 3 * values, rank + rope)


def _mamba(config: Config) -> Block:
    hidden, heads, state = config["hidden_size"], config["mamba_num_heads"], config["ssm_state_size"]
    inner = heads * config["mamba_head_dim"]
    mixed = inner + 2 * config["n_groups"] * state
    weights = (
        Weight(mixed, 4, "rows"),
        Weight(mixed, split="rows"),
        Weight(heads, split="rows"),
        *[Weight(heads, split="rows", is_float32=True)] * 2,
        Weight(inner + mixed + heads, hidden, "rows", "mamba"),
        Weight(hidden),
        Weight(inner, split="rows"),
        Weight(hidden, inner, "columns"),
    )
    return Block(weights, 2 * hidden + mixed + 4 * inner, state=inner * state + 3 * mixed)


def _delta_net(config: Config) -> Block:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    key_size, width = config["linear_key_head_dim"], config.get("linear_conv_kernel_dim", 4)
    inner = heads * size
    mixed = inner + 2 * config["linear_num_key_heads"] * key_size
    weights = (
        *[Weight(heads, split="rows")] * 2,
        Weight(inner + mixed + 2 * heads, hidden, "rows"),
        Weight(hidden),
        Weight(mixed, width, "rows"),
        Weight(size),
        Weight(hidden, inner, "columns"),
    )
    saved = 2 * hidden + 3 * mixed + 2 * heads * key_size + 6 * inner
    return Block(weights, saved, state=inner * key_size + (width - 1) * mixed)


def _mlp(config: Config) -> Block:
    hidden, block = config["hidden_size"], _feed_forward(config, config["intermediate_size"])
    (up, down), has_biases = block.weights, bool(config.get("mlp_bias"))
    weights = (up, *[Weight(up.rows, split="rows")] * has_biases, Weight(hidden), down, *[Weight(hidden)] * has_biases)
    return Block(weights, 2 * hidden + block.saved)


def _experts(config: Config) -> Block:
    hidden, count, used = config["hidden_size"], _expert_count(config), config["num_experts_per_tok"]
    size = config.get("moe_intermediate_size") or config["intermediate_size"]
    expert = _feed_forward(config, size)
    weights = tuple(replace(weight, kind="experts") for weight in expert.weights) * count
    saved = 2 * hidden + 2 * count + used * (hidden + expert.saved + size)
    block = Block((Weight(hidden), Weight(count, hidden, kind="router"), *weights), saved)
    if gated := config.get("shared_expert_intermediate_size"):
        return block + Block((Weight(hidden),), hidden) + _feed_forward(config, gated)
    shared = config.get("moe_shared_expert_intermediate_size") or config.get("n_shared_experts", 0) * size
    return block + _feed_forward(config, shared) if shared else block


def _feed_forward(config: Config, size: int) -> Block:
    hidden, wide = config["hidden_size"], size * (1 if config.get("model_type") == "nemotron_h" else 2)
    return Block((Weight(wide, hidden, "rows", "mlp"), Weight(hidden, size, "columns", "mlp")), wide + size)


def _expert_count(config: Config) -> int:
    return config.get("num_experts") or config.get("n_routed_experts") or config.get("num_local_experts") or 0
