"""The sizes of a model that decide which layouts it can take."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    vocab_size: int
    max_tokens: int
    experts: int = 0
    has_router_bias: bool = False  # which is added to the scores only for choosing experts
    is_hybrid: bool = False  # it has recurrent layers
    runs_on_cpu_vllm: bool = True
    # What each kind of parallelism must divide, by a name that a user can find in config.json.
    by_tensor: dict[str, int] = field(default_factory=dict)
    by_tensor_and_context: dict[str, int] = field(default_factory=dict)
    by_expert_tensor: dict[str, int] = field(default_factory=dict)


def sizes(config: dict[str, Any], *names: str) -> dict[str, int]:
    return {name: config[name] for name in names if config.get(name)}


def transformer_shape(config: dict[str, Any]) -> Shape:
    """The shape of a model that uses the common names."""
    config = config.get("text_config", config)
    experts = sizes(config, "num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
    return Shape(
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        vocab_size=config["vocab_size"],
        max_tokens=config["max_position_embeddings"],
        experts=next(iter(experts.values()), 0),
        by_tensor=sizes(config, "num_attention_heads", "num_key_value_heads", "intermediate_size"),
        by_expert_tensor=sizes(config, "moe_intermediate_size"),
    )
