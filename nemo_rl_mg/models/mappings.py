"""Mappings from Megatron's parameters to plain tensors, of kinds that several families need."""

from typing import Any

from megatron.bridge.models.conversion.param_mapping import AutoMapping, GatedMLPMapping, ReplicatedMapping

ATTENTION = "decoder.layers.*.self_attention"
MLP = "decoder.layers.*.mlp"


def expert_mappings(experts: str, gate: str, up: str, down: str, kind: str = "weight") -> list[Any]:
    """For both of Megatron's ways to hold experts: grouped, and as a module each. `kind` may also be "bias"."""
    gate, up, down = (f"{experts}.*.{projection}.{kind}" for projection in (gate, up, down))
    mappings = []
    for name in (f"{MLP}.experts.{{}}.{kind}*", f"{MLP}.experts.local_experts.*.{{}}.{kind}"):
        mappings.append(GatedMLPMapping(name.format("linear_fc1"), gate=gate, up=up))
        mappings.append(AutoMapping(name.format("linear_fc2"), down))
    return mappings


def indexer_mappings() -> list[Any]:
    """`Indexer` has the published names."""
    names = ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias", "weights_proj.weight")
    return [
        ReplicatedMapping(f"{ATTENTION}.core_attention.indexer.{name}", f"model.layers.*.self_attn.indexer.{name}")
        for name in names
    ]
