"""What each tested architecture needs. The module named after a `model_type` holds its `FAMILY`."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.shape import Shape, transformer_shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Values of config.json that Megatron's model would otherwise ignore, in any family.
COMMON: dict[str, tuple[Any, ...]] = {
    "final_logit_softcapping": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "lm_head_multiplier": (1,),
}


@dataclass(frozen=True)
class Family:
    shape: Callable[[dict[str, Any]], Shape] = transformer_shape
    allows: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that keys of config.json may have, besides null. The keys of its RoPE block count as its own."""
    megatron: Callable[["PreTrainedConfig"], dict[str, Any]] = lambda config: {}
    """Megatron options that the bridge leaves out, given the `transformers` config."""
    has_embeddings_on_every_engine_stage: bool = False
    """vLLM's model builds the embedding and the output layer on every pipeline stage, though it uses each on one."""
    is_tested: bool = True


def tested_families() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def family_of(config: dict[str, Any]) -> Family:
    """Refuses a config that asks for something which the family's Megatron model lacks."""
    name = config.get("model_type")
    is_tested = name in tested_families()
    family = importlib.import_module(f"{__name__}.{name}").FAMILY if is_tested else Family(is_tested=False)
    values = _flattened(config)
    for key, allowed in (COMMON | family.allows).items():
        value = values.get(key)
        if value is not None and value not in allowed:
            choices = " or ".join(map(json.dumps, allowed)) if allowed else "null"
            raise InputError(
                f"model.name: its config.json has {key} {json.dumps(value)}. Only {choices} can be trained."
            )
    return family


def shape_of(recipe: Recipe) -> Shape:
    config = hub.read_config(recipe.model.name)
    try:
        return family_of(config).shape(config)
    except KeyError as error:
        raise InputError(f"model.name: its config.json has no {error.args[0]}.") from error


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys of its text config and of its RoPE block at the top."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    older_rope_type = {"rope_type": rope.get("type")}  # older configs call it "type"
    return config | config.get("text_config", {}) | older_rope_type | rope
