"""A model's config.json, with the recipe's changes, and the text model that it describes."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.schema import Model
from nemo_rl_mg.config.section import merged
from nemo_rl_mg.errors import InputError, nearest
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import Config, Family, MtpNames, family_of
from nemo_rl_mg.models.shape import Shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# In older configs, and in model cards. They now belong in `rope_parameters`.
OLDER_ROPE_KEYS = ("rope_scaling", "rope_theta")
ROPE_KEYS = (
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "low_freq_factor",
    "high_freq_factor",
)
YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}


class ModelConfig:
    """Its dicts are shared, so none may be changed."""

    def __init__(self, published: Config, overrides: Config) -> None:
        self.family: Family = family_of(published)
        # All of config.json. An export starts from this.
        self.whole = _with_overrides(published, overrides, self.family)
        # The model that is trained, as config.json spells it: no tower, no quantisation and no code of its own.
        self.text = _text_model(self.whole, self.family)
        # That as `transformers` reads it, with its defaults and in its newest spelling.
        self.values = _as_transformers_reads(self.text)

    @property
    def quantisation(self) -> Config:
        of_text_model = self.whole.get("text_config", {}).get("quantization_config")
        return dict(self.whole.get("quantization_config") or of_text_model or {})

    @property
    def shape(self) -> Shape:
        try:
            return self.family.shape(self.values)
        except KeyError as error:
            raise InputError(f"model.name: its config.json has no {error.args[0]}.") from error

    @property
    def mtp_names(self) -> MtpNames:
        assert self.family.mtp, "the resolver refuses that"
        return self.family.mtp(self.values)

    def for_vllm(self) -> Config:
        """The text model's config.json, with what vLLM's models would miss."""
        text = self.family.for_vllm(self.values) | self.text
        rope = self.values.get("rope_parameters")
        if not (self.family.is_tested and rope):
            return text
        # Multimodal RoPE gives a token three positions. In text they are the same, which makes it ordinary RoPE.
        rope = {key: value for key, value in rope.items() if not key.startswith("mrope_")}
        if rope["rope_type"] == "yarn":
            rope = YARN_DEFAULTS | rope
        return {key: value for key, value in text.items() if key != "rope_scaling"} | {"rope_parameters": rope}

    def for_transformers(self) -> "PreTrainedConfig":
        """A new one, of the text model."""
        return _transformers_config(self.text)


def config_of(model: Model) -> ModelConfig:
    return _from_json(json.dumps([hub.read_config(model.name), model.config_overrides]))


def shape_of(recipe: Recipe) -> Shape:
    return config_of(recipe.model).shape


@lru_cache(maxsize=8)  # a plan asks for each layout that it tries
def _from_json(text: str) -> ModelConfig:
    published, overrides = json.loads(text)
    if overrides:
        _check_overrides(overrides, ModelConfig(published, {}))
    return ModelConfig(published, overrides)


def _check_overrides(overrides: Config, config: ModelConfig) -> None:
    """`transformers` would keep a key that it does not know, and ignore it."""
    known = {*config.values.get("text_config", config.values), *config.text}
    if "rope_parameters" in known:
        known.update(OLDER_ROPE_KEYS)
    for key in overrides:
        if key not in known:
            raise InputError(f"model.config_overrides.{key} is no key of the text model's config.{nearest(key, known)}")
    known_of_rope = {*ROPE_KEYS, *_rope_of(config.text)}
    for key in _rope_of(overrides):
        if key not in known_of_rope:
            raise InputError(f"model.config_overrides: {key} is no parameter of RoPE.{nearest(key, known_of_rope)}")


def _with_overrides(published: Config, overrides: Config, family: Family) -> Config:
    text = published.get("text_config", published)
    changed = merged(text, overrides)
    if rope := _rope_of(overrides):  # in one spelling, or one would hide the other
        changed = {key: value for key, value in changed.items() if key not in OLDER_ROPE_KEYS}
        changed["rope_parameters"] = _rope_of(text) | rope
    if "text_config" not in published:
        return changed
    tying = {key: value for key, value in overrides.items() if key == "tie_word_embeddings"}  # which both levels have
    return published | tying | {"text_config": changed}


def _rope_of(config: Config) -> Config:
    """In the newest spelling."""
    rope: Config = {}
    if config.get("rope_theta"):
        rope["rope_theta"] = config["rope_theta"]
    for key in ("rope_parameters", "rope_scaling"):
        block = config.get(key) or {}
        if not isinstance(block, dict):
            raise InputError(f"model: {key} must be a mapping, with a rope_type and its parameters.")
        rope |= block
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _text_model(config: Config, family: Family) -> Config:
    """An untested family goes to the bridge with any tower that it has."""
    text = config
    if family.is_tested:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASS_NAMES

        model_type = family.model_types[config["model_type"]]
        text = config.get("text_config", config) | {"model_type": model_type}
        text["architectures"] = [CLASS_NAMES[model_type]]
        if "tie_word_embeddings" in config:  # the outer model has the head
            text["tie_word_embeddings"] = config["tie_word_embeddings"]
    return {key: value for key, value in text.items() if key not in ("auto_map", "quantization_config")}


def _as_transformers_reads(text: Config) -> Config:
    from transformers import CONFIG_MAPPING

    if text.get("model_type") not in CONFIG_MAPPING:
        return text
    values: dict[str, Any] = _transformers_config(text).to_dict()
    return values


def _transformers_config(text: Config) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING

    model_type = text.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise InputError(f"model.name: `transformers` has no {model_type} models, and a model's own code is never run.")
    try:
        config_class = CONFIG_MAPPING[model_type]
        return config_class.from_dict(config_class._decode_special_floats(text))  # a copy, with infinity as a float
    except Exception as error:  # its validators raise all kinds
        reason = " ".join(str(error).split())
        raise InputError(f"model.name: `transformers` refuses its config: {reason}") from error
