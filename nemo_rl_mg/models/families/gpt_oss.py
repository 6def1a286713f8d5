"""gpt-oss: attention with sinks and windows, and clamped experts with biases.

It stores a layer's experts in stacks of [inputs, outputs], in which the outputs of gate and up take turns.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import Config, Family, Weights
from nemo_rl_mg.models.shape import Shape, sizes, transformer_shape
from nemo_rl_mg.models.stacks import whole

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


def shape(config: Config) -> Shape:
    return replace(
        transformer_shape(config),
        runs_on_cpu_vllm=False,  # in float32
        by_tensor=sizes(config, "num_attention_heads", "num_key_value_heads"),
        by_expert_tensor={"the slices that Megatron can cut of an expert with biases": 1},
    )


def transposed(expert: Tensor) -> Tensor:
    return expert.t()


def even_outputs(expert: Tensor) -> Tensor:
    return expert.t()[0::2]


def odd_outputs(expert: Tensor) -> Tensor:
    return expert.t()[1::2]


def mappings() -> list[Any]:
    from megatron.bridge.models.conversion.param_mapping import ColumnParallelMapping

    from nemo_rl_mg.models.mappings import ATTENTION, expert_mappings

    experts = "model.layers.*.mlp.experts", "gate_proj", "up_proj", "down_proj"
    sinks = ColumnParallelMapping(f"{ATTENTION}.core_attention.softmax_offset", "model.layers.*.self_attn.sinks")
    return [sinks, *expert_mappings(*experts), *expert_mappings(*experts, kind="bias")]


def megatron_options(config: "PreTrainedConfig") -> dict[str, Any]:
    return {
        # The bridge takes the published models' values of these for granted.
        "activation_func_clamp_value": config.swiglu_limit,
        "window_attn_skip_freq": [int(kind == "sliding_attention") for kind in config.layer_types],
        "bias_dropout_fusion": False,  # which grouped experts with biases refuse
    }


def load_into_vllm(model: Any, weights: Weights) -> Weights:
    """vLLM's model takes gate and up only as one tensor. Its experts' own loader can fill every other row."""
    for name, tensor in weights:
        match = EXPERT.fullmatch(name)
        if match is None:
            yield name, tensor
            continue
        layer, expert, projection, kind = match.groups()
        mlp = getattr(model.model.layers[int(layer)], "mlp", None)
        if mlp is None:  # the layer is of another pipeline stage
            continue
        experts = mlp.experts.routed_experts
        matrix = "w2" if projection == "down" else "w13"
        place = getattr(experts, f"{matrix}_{kind}")
        if place.is_meta and not tensor.is_meta:  # vLLM is collecting the layer's tensors, to repack them
            raise InputError("generation.vllm: gpt-oss needs moe_backend=triton, and no quantization.")
        if projection != "down":
            place = place[:, 0::2] if projection == "gate" else place[:, 1::2]
        experts.weight_loader(place, tensor.t(), f"{matrix}_{kind}", f"gpt_oss_{matrix}", int(expert))


FAMILY = Family(
    {"gpt_oss": "gpt_oss"},
    shape,
    allows={"swiglu_alpha": (1.702,), "attention_bias": (True,)},
    has_windows=True,
    stacks={
        "gate_up_proj": {"gate_proj.weight": even_outputs, "up_proj.weight": odd_outputs},
        "gate_up_proj_bias": {"gate_proj.bias": even_outputs, "up_proj.bias": odd_outputs},
        "down_proj": {"down_proj.weight": transposed},
        "down_proj_bias": {"down_proj.bias": whole},
    },
    has_transposed_stacks=True,
    mappings=mappings,
    megatron=megatron_options,
    has_plain_attention=False,
    vllm_allows={"swiglu_limit": (7.0,), "rope_type": ("yarn",), "attention_factor": ()},
    vllm_has_windows_by_layer=True,
    load_into_vllm=load_into_vllm,
)
