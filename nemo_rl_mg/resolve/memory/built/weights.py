"""Megatron's parameters, as a plan's weights."""

from dataclasses import replace
from typing import Literal

import torch
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import nn

from nemo_rl_mg.models.lora import TARGETS
from nemo_rl_mg.models.portable.sparse_attention import Indexer
from nemo_rl_mg.resolve.memory.blocks import Kind, Weight

KINDS: dict[type, Kind] = {Router: "router", SharedExpertMLP: "shared_expert", Indexer: "indexer"}
SPLITS: dict[int, Literal["rows", "columns"]] = {0: "rows", 1: "columns"}


def weights_of(module: nn.Module, name: str) -> tuple[Weight, ...]:
    """In Megatron's order. `name` is what its layer calls the module."""
    kinds = _kinds(module)
    weights = []
    for own_name, parameter in module.named_parameters():
        weight = weight_of(parameter, kinds.get(parameter, ""))
        weight = replace(weight, lora_target=_lora_target(f"{name}.{own_name}", weight))
        weights.append(_as_an_engine_splits_it(weight, module, own_name))
    return tuple(weights)


def weight_of(parameter: nn.Parameter, kind: Kind = "") -> Weight:
    """Megatron marks the axis that tensor-parallel ranks would split, even when there is only one rank."""
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return Weight(
        rows=parameter.shape[:1].numel(),
        columns=parameter.shape[1:].numel(),
        split=SPLITS.get(getattr(parameter, "partition_dim", 0), "rows") if is_split else None,
        kind="convolution" if parameter.ndim == 3 and not kind else kind,
        is_float32=parameter.dtype == torch.float32,
    )


def _kinds(module: nn.Module) -> dict[nn.Parameter, Kind]:
    kinds: dict[nn.Parameter, Kind] = {}
    for part in module.modules():
        if isinstance(part, MoELayer):
            kinds |= dict.fromkeys(part.experts.parameters(), "expert")
        for module_class, kind in KINDS.items():
            if isinstance(part, module_class):
                kinds |= dict.fromkeys(part.parameters(), kind)
    return kinds


def _lora_target(name: str, weight: Weight) -> str | None:
    if weight.columns == 1:  # a bias, or a fused norm's scale
        return None
    module_name, _, _ = name.rpartition(".")
    for target, endings in TARGETS.items():
        if module_name.endswith(endings):
            return "experts" if weight.kind == "expert" else target
    return None


def _as_an_engine_splits_it(weight: Weight, module: nn.Module, name: str) -> Weight:
    """`name` is the weight's within the module."""
    if not weight.split:
        return weight
    if isinstance(module, MLASelfAttention) and name.startswith(("linear_q_down_proj.", "linear_kv_down_proj.")):
        return replace(weight, is_duplicated=True)
    if isinstance(module, SelfAttention) and name.startswith("linear_qkv."):
        heads = module.config.num_query_groups
        return replace(weight, grouped_rows=2 * heads * module.config.kv_channels, groups=heads)
    if isinstance(module, MambaMixer) and name.startswith(("in_proj.", "conv1d")):
        return replace(weight, grouped_rows=2 * module.ngroups * module.d_state, groups=module.ngroups)  # B and C
    return weight
