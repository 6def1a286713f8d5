"""What can be known of a source's model without a download."""

import os
import re
from dataclasses import dataclass

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from nemo_rl_mg.config.schema import Model


@dataclass(frozen=True)
class Facts:
    """None is unknown."""

    is_from_config: bool = False
    is_multimodal: bool = False  # and of no family whose text model trains alone
    layers: int | None = None
    experts: int | None = None
    has_router_bias: bool | None = None
    has_grouped_experts_only: bool = False
    # What each kind of parallelism must divide.
    by_tensor: tuple[int, ...] = ()
    by_tensor_and_context: tuple[int, ...] = ()
    by_expert_tensor: tuple[int, ...] = ()
    by_engine_tensor: tuple[int, ...] = ()


# Published recipes give these more tensor-parallel ranks than they have key heads, which is refused here.
BY_NAME = {
    r"Nemotron-3-\w+-\d+B-A\d+B": Facts(by_tensor=(2,), has_router_bias=True, has_grouped_experts_only=True),
    r"Qwen3-(30B-A3B|235B-A22B)": Facts(by_tensor=(4,), has_router_bias=False),
    r"Qwen3\.5-(35B-A3B|122B-A10B)": Facts(by_tensor=(2,), has_router_bias=False),
}
MULTIMODAL_NAME = re.compile(
    r"(?<![a-z])(VLM?|Omni|Vision|Audio|LLaVA|InternVL|MiniCPM-[oV]|GLM-\d(\.\d)?V)(?![a-z])", re.IGNORECASE
)


def facts_of(name: object) -> Facts:
    """From its config.json if that is on this machine, and otherwise from its name."""
    if not isinstance(name, str) or not name:
        return Facts()
    if _has_config(name):
        return _from_config(name)
    own_name = name.rstrip("/").rpartition("/")[2]
    if MULTIMODAL_NAME.search(own_name):
        return Facts(is_multimodal=True)
    for pattern, facts in BY_NAME.items():
        if re.search(pattern, own_name, re.IGNORECASE):
            return facts
    return Facts()


def _has_config(name: str) -> bool:
    if os.path.isfile(os.path.expanduser(f"{name}/config.json")):  # noqa: PTH111, PTH113 (pathlib raises on odd names)
        return True
    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:  # a path
        return False


def _from_config(name: str) -> Facts:
    from nemo_rl_mg.models.configs import config_of  # which imports PyTorch

    config = config_of(Model(name=os.path.expanduser(name)))  # noqa: PTH111
    if not config.family.is_tested and {"vision_config", "audio_config", "thinker_config"} & config.whole.keys():
        return Facts(is_multimodal=True)
    shape = config.shape
    return Facts(
        is_from_config=True,
        layers=shape.layers,
        experts=shape.experts,
        has_router_bias=shape.has_router_bias,
        has_grouped_experts_only=config.family.has_grouped_experts_only and shape.experts > 0,
        by_tensor=tuple(shape.by_tensor.values()),
        by_tensor_and_context=tuple(shape.by_tensor_and_context.values()),
        by_expert_tensor=tuple(shape.by_expert_tensor.values()),
        by_engine_tensor=(shape.by_tensor.get("num_attention_heads", 0),),
    )
