"""Megatron-Bridge, shown the text model and its plain tensors in the place of a folder."""

from collections.abc import Mapping
from typing import Any

from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.bridge.models.hf_pretrained.causal_lm import PreTrainedCausalLM
from megatron.bridge.models.hf_pretrained.state import StateDict, StateSource
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.models.families import Family, MtpNames
from nemo_rl_mg.models.mtp import mtp_mappings
from nemo_rl_mg.models.source import Source


class _PlainTensors(StateSource):
    def __init__(self, source: Source | None) -> None:
        self._source = source
        self._names: Mapping[str, object] = source.views if source else {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def get_all_keys(self) -> list[str]:
        return list(self._names)

    def load_tensors(self, keys: list[str]) -> dict[str, Tensor]:
        return {name: self._source.plain_tensor(name) for name in keys if self._source and name in self._names}


def open_bridge(config: ModelConfig, source: Source | None = None) -> AutoBridge:
    """Without a `source`, it can build the model and map its names, but not import it."""
    hf_config = config.for_transformers()
    for name, value in config.family.for_bridge.items():
        if name == "architectures" or not hasattr(hf_config, name):
            setattr(hf_config, name, value)
    rope = getattr(hf_config, "rope_parameters", None) or {}
    if config.family.is_tested and rope.get("rope_type") == "llama3":
        rope["rope_type"] = "default"  # or it would refuse all but Meta's own parameters. `scale_rope` takes any.
    try:
        AutoBridge.from_hf_config(hf_config)
    except ValueError as error:
        raise InputError(f"model.name: Megatron-Bridge has no mapping for {hf_config.architectures}.") from error
    pretrained = PreTrainedCausalLM(source.folder if source else None)
    pretrained.config = hf_config
    pretrained._state_dict_accessor = StateDict(_PlainTensors(source))
    return AutoBridge(pretrained)


def conversion_tasks(
    bridge: AutoBridge, chunks: list[MegatronModule], family: Family, mtp_names: MtpNames | None = None
) -> list[WeightConversionTask]:
    """One for each of Megatron's parameters, on any pipeline stage."""
    family_bridge: Any = bridge._model_bridge  # a new one each time, so it is ours to change
    bridge_registry = family_bridge.mapping_registry

    def mapping_registry() -> MegatronMappingRegistry:
        mappings = [*family.mappings(), *bridge_registry().mappings]  # the first that matches a parameter counts
        if mtp_names:
            mappings += list(mtp_mappings(mtp_names, mappings))
        return MegatronMappingRegistry(*mappings)

    if family.is_tested:
        family_bridge.mapping_registry = mapping_registry
    pretrained = bridge.hf_pretrained
    has_tensors = pretrained.model_name_or_path is not None
    try:
        return list(family_bridge.build_conversion_tasks(pretrained if has_tensors else pretrained.config, chunks))
    except ValueError as error:
        reason, _, _ = str(error).partition("If the HF config")  # the rest is advice for the bridge's developers
        on_one_line = " ".join(reason.split())
        raise InputError(f"model.name: {on_one_line}") from error
