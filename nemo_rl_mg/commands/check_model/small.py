"""A small model with a real one's config, in which every tensor is random."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from nemo_rl_mg.commands.rehearse.shrinking.model import LAYERS, small_config
from nemo_rl_mg.compat.transformers_mamba import without_gpu_kernels
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.models.families import Config

VOCABULARY = 128

# Sizes that only untested families have, so that no family's file knows them.
OTHER_LIMITS = {
    "moe_num_experts": 8,
    "moe_k": 2,
    "top_k_experts": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "shared_expert_intermediate_size": 32,
    "v_head_dim": 32,
}
MOST_PARAMETERS = 100_000_000


def shrink(config: ModelConfig) -> Config:
    """From the values that `transformers` reads, since it would fill in large defaults for any that are left out."""
    values = config.values
    small = small_config(values) | {"vocab_size": VOCABULARY}
    for key, value in values.items():
        if key.endswith("_token_id") and value is not None:
            small[key] = 0
    if config.family.is_tested:
        return small
    for key, most in OTHER_LIMITS.items():
        if values.get(key):
            small[key] = min(values[key], most)
    return small | _first_layers(values)


def write_model(folder: Path, config: Config) -> None:
    """Ones and zeros would hide a tensor that the trainer never loads."""
    hf_config = ModelConfig(config, {}).for_transformers()
    with without_gpu_kernels():
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(hf_config).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32)

    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)
        else:
            is_scale = bool((tensor == 1).all())
            tensor.copy_(0.2 * noise + (1 if is_scale else 0))
    model.save_pretrained(folder)


def _first_layers(values: Config) -> Config:
    """As many as have every kind of layer among them.

    A rehearsal makes up a shorter pattern. In an untested family, keys that we don't know may repeat the real one.
    """
    layers = values["num_hidden_layers"]
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == layers}
    dense_layers = values.get("first_k_dense_replace") or 0
    kept = min(max(LAYERS, dense_layers + 1), layers)
    for kinds in by_layer.values():
        last_new_kind = max(kinds.index(kind) for kind in kinds)
        kept = max(kept, last_new_kind + 1)

    changes: Config = {key: kinds[:kept] for key, kinds in by_layer.items()}
    changes["num_hidden_layers"] = kept
    if dense_layers:
        changes["first_k_dense_replace"] = dense_layers
    if values.get("per_layer_config"):
        changes["per_layer_config"] = {key: own for key, own in values["per_layer_config"].items() if int(key) < kept}
    return changes
