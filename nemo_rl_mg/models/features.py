"""Refuses a config that asks for something which the trainer would ignore."""

import json
from typing import Any

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import untested
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.models.families import Config
from nemo_rl_mg.models.quantisation import check_quantisation

# The values that keys of config.json may have, besides null.
ANY_FAMILY: dict[str, tuple[Any, ...]] = {
    "final_logit_softcapping": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "lm_head_multiplier": (1,),
}
TESTED_FAMILY: dict[str, tuple[Any, ...]] = {
    "rope_type": ("default", "linear", "yarn", "llama3"),  # the others change with a sequence's length
    "norm_topk_prob": (True,),
}


def check_features(config: ModelConfig) -> None:
    family = config.family
    values = _flattened(config.values)
    if family.is_tested:
        allows = ANY_FAMILY | TESTED_FAMILY | family.allows
    else:
        untested.check_architecture(config.text)
        allows = ANY_FAMILY | untested.ALLOWS.get(config.text["model_type"], {})
    _refuse_others(values, allows, "can be trained.")
    window = values.get("sliding_window")
    if family.is_tested and not family.has_windows and window and window < config.shape.max_tokens:
        raise InputError(
            f"model.name: its config.json has sliding_window {window}, which `transformers` ignores in this family "
            "and vLLM may not. Set model.config_overrides.sliding_window=null."
        )
    check_quantisation(config.quantisation)


def check_vllm_features(config: ModelConfig) -> None:
    _refuse_others(
        _flattened(config.values), config.family.vllm_allows, "can be run by vLLM. Set generation.backend=transformers."
    )
    if len(set(windows_of(config))) > 1 and not config.family.vllm_has_windows_by_layer:
        raise InputError(
            "model.name has a sliding window in only some layers, which vLLM's model of this family ignores. "
            "Set generation.backend=transformers, or give every layer the same window in model.config_overrides."
        )


def windows_of(config: ModelConfig) -> list[int | None]:
    """How many tokens each layer's attention sees, a token's own among them. None is all."""
    layers = config.shape.layers
    window = config.values.get("sliding_window") if config.family.has_windows else None
    kinds = config.values.get("layer_types") or ["sliding_attention"] * layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _refuse_others(values: Config, allows: dict[str, tuple[Any, ...]], ending: str) -> None:
    for key, allowed in allows.items():
        value = values.get(key)
        if value is not None and value not in allowed:
            choices = " or ".join(map(json.dumps, allowed)) if allowed else "null"
            raise InputError(f"model.name: its config.json has {key} {json.dumps(value)}. Only {choices} {ending}")


def _flattened(values: Config) -> Config:
    """With the keys of its text config and of its RoPE block at the top."""
    values = values | (values.get("text_config") or {})
    return values | (values.get("rope_parameters") or {})
