"""A model's Hugging Face config, and a recipe's `model` section, made small."""

import itertools
import math
from pathlib import Path
from typing import Any

from nemo_rl_mg.commands.rehearse.machine import CPU, Machine
from nemo_rl_mg.config.schema import Model
from nemo_rl_mg.models.families import Small, family_of

LAYERS = 4
LORA_RANK = 4

# Of the keys that many families have. Each family's file has its own.
COMMON = Small(
    counts={
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts": 8,
        "n_routed_experts": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        "sliding_window": 16,  # so that a prompt is longer
    },
    widths={"intermediate_size": 128, "moe_intermediate_size": 32},
    head_sizes={"head_dim": 32},  # the least that vLLM takes on a CPU
)
GPU_WIDTH = 256  # a whole number of a GPU kernel's tiles

# Each gives the kind of every layer, as a list or as a string with a letter for each.
LAYER_PATTERN_KEYS = ("hybrid_override_pattern", "layers_block_type", "layer_types")

# Megatron's options that start like this call kernels which have no stand-in.
BEYOND_THE_SIMULATION = (
    "fp8",
    "tp_comm_",
    "cuda_graph",
    "enable_cuda_graph",
    "attention_backend",
    "cp_comm_type",
    "moe_router_fusion",
    "moe_token_dispatcher_type",
    "moe_flex_",
    "moe_enable_deepep",
)


def small_config(config: dict[str, Any], machine: Machine = CPU) -> dict[str, Any]:
    """Of a text model. The vocabulary stays, for the real tokenizer."""
    family = family_of(config)
    limits = COMMON | family.small
    config = {key: value for key, value in config.items() if key not in ("random_weights", *limits.derived)}
    small = dict(config)
    for key, most in _size_limits(limits, machine).items():
        if config.get(key):
            small[key] = min(config[key], most)
    if family.is_tested and not family.has_windows:  # it has no effect, and a short one would be refused
        small.pop("sliding_window", None)
    has_grouped_queries = config.get("num_key_value_heads") != config["num_attention_heads"]
    if not has_grouped_queries:
        small["num_key_value_heads"] = small["num_attention_heads"]

    small["num_hidden_layers"] = LAYERS
    for key in LAYER_PATTERN_KEYS:
        if config.get(key):
            small[key] = _small_layer_pattern(config[key])

    small["hidden_size"] = _hidden_size(config, machine)
    if machine.has_gpus:  # at the usual 0.02, so narrow a model attends evenly, and bfloat16 would hide its faults
        small["initializer_range"] = 0.5 / math.sqrt(small["hidden_size"])
    return small


def small_model(model: Model, folder: Path, machine: Machine) -> Model:
    """`folder` has the small model."""
    small = model.replace(name=str(folder), config_overrides={})  # the small config has them
    if model.lora:
        lora = model.lora.replace(rank=LORA_RANK, alpha=LORA_RANK * model.lora.scale)  # of the same scale
        small = small.replace(lora=lora)
    if not machine.has_gpus:
        return small.replace(dtype="float32", layer_spec="portable", megatron={})

    options = without_sizes(model.megatron)
    if not machine.has_real_gpus:
        options = {name: value for name, value in options.items() if not name.startswith(BEYOND_THE_SIMULATION)}
    dtype = "bfloat16" if model.dtype == "auto" else model.dtype
    return small.replace(dtype=dtype, megatron=options)


def without_sizes(options: dict[str, Any]) -> dict[str, Any]:
    """Of those that are passed through. A count or a list would be meant for the real model."""
    # Not `isinstance`, for which a bool is an int.
    return {name: value for name, value in options.items() if type(value) not in (int, list)}


def _size_limits(limits: Small, machine: Machine) -> dict[str, int]:
    if machine.has_real_gpus:  # whose kernels are chosen by the sizes of heads and states, so those stay
        return limits.counts | dict.fromkeys(limits.widths, GPU_WIDTH)
    return limits.counts | limits.widths | limits.head_sizes


def _hidden_size(config: dict[str, Any], machine: Machine) -> int:
    """Where a config names no size for its heads, they share the hidden size, which must then give the right one."""
    heads = COMMON.counts["num_attention_heads"]
    if not machine.has_real_gpus:
        return 64 if config.get("head_dim") else heads * COMMON.head_sizes["head_dim"]
    if config.get("head_dim") or config.get("kv_lora_rank"):
        return GPU_WIDTH
    real_head_size = config["hidden_size"] // config["num_attention_heads"]
    return heads * real_head_size


def _small_layer_pattern(pattern: str | list[str]) -> str | list[str]:
    """Each kind in turn, in the order that they first come: M-M-M*-M becomes M-*M."""
    kinds = dict.fromkeys(pattern)
    layers = list(itertools.islice(itertools.cycle(kinds), LAYERS))
    return "".join(layers) if isinstance(pattern, str) else layers
