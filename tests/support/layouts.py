"""The table of families and layouts that are held to the oracle. docs/tested-layouts.md is generated from it."""

import pytest

from tests.support.models import MODELS

BFLOAT16_LOGPROBS, BFLOAT16_GRADIENTS = 0.05, 0.15  # the mean absolute error, and each tensor's relative error

LAYOUTS = {
    "one rank": "",
    "padded": "train.packing=false",
    "prompts not shared": "train.share_prompts=false",
    "TP2": "tensor=2",
    "PP3, uneven": "pipeline=3",
    "PP2, virtual 2": "pipeline=2 virtual_pipeline=2",
    "CP2": "context=2",
    "DP2": "data=2",
    "DP2, no overlap": "data=2 overlap_communication=false",
    "DP2, fully sharded": "data=2 fully_sharded=true",
    "TP2 DP2, fully sharded": "tensor=2 data=2 fully_sharded=true",
    "PP2, recompute": "pipeline=2 model.recompute_activations=true",
    "TP2 CP2, padded": "tensor=2 context=2 train.packing=false",
    "EP2": "data=2 expert=2",
    "ETP2": "tensor=2 expert_tensor=2",
    "DP2 ETP2": "data=2 expert_tensor=2",
    "TP2 CP2 EP2 ETP2, fully sharded": "tensor=2 context=2 expert=2 expert_tensor=2 fully_sharded=true",
    "TP2 CP2 PP2 EP2": "tensor=2 context=2 pipeline=2 expert=2",
}
MOE = [family for family, (_, options) in MODELS.items() if "num_experts_per_tok" in options]
RECURRENT = ("nemotron_h", "nemotron_h_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_3")
SPARSE = ("deepseek_v32", "glm_moe_dsa")
TABLE = [
    (family, layout)
    for family in MODELS
    for layout, sizes in LAYOUTS.items()
    if (family in MOE or "expert" not in sizes) and (family != "gpt_oss" or "expert_tensor" not in sizes)
]

# Every family and every layout at least once, and each kind of layer under TP, CP and PP.
QUICK = {
    "llama": ["one rank", "PP3, uneven", "TP2 CP2, padded"],
    "qwen2": ["TP2", "DP2, no overlap", "TP2 DP2, fully sharded"],
    "qwen3": ["CP2", "PP2, virtual 2"],
    "qwen3_moe": ["prompts not shared", "EP2", "ETP2", "DP2 ETP2", "PP2, recompute"],
    "nemotron_h": ["padded", "PP2, virtual 2", "DP2"],
    "nemotron_h_moe": ["TP2 CP2 PP2 EP2", "TP2 CP2 EP2 ETP2, fully sharded"],
    "deepseek_v3": ["TP2", "CP2"],
    "qwen3_next": ["TP2", "CP2"],
    "mistral": ["padded"],
    "qwen3_5": ["TP2"],
    "qwen3_5_moe": ["EP2"],
    "nemotron_3": ["TP2"],
    "glm4_moe": ["one rank"],
    "glm4_moe_lite": ["one rank"],
    "gpt_oss": ["TP2 CP2 PP2 EP2"],
    "kimi_k25": ["one rank"],
    "minimax_m2": ["TP2"],
    "deepseek_v32": ["TP2"],
    "glm_moe_dsa": ["CP2"],
}

# Each cell of the table is a test on each of these: a device, a layer spec and a dtype.
MACHINES = {
    "CPU, float32": ("cpu", "portable", "float32"),
    "CPU, bfloat16": ("cpu", "portable", "bfloat16"),
    "simulated, portable, float32": ("cuda", "portable", "float32"),
    "simulated, portable, bfloat16": ("cuda", "portable", "bfloat16"),
    "simulated, Transformer Engine, float32": ("cuda", "transformer_engine", "float32"),
    "simulated, Transformer Engine, bfloat16": ("cuda", "transformer_engine", "bfloat16"),
}
QUICK_ON = {
    "CPU, float32": QUICK,
    "CPU, bfloat16": {"llama": ["TP2"], "qwen3_moe": ["EP2"], "nemotron_h": ["CP2", "DP2, fully sharded"]},
    "simulated, portable, float32": {"nemotron_h_moe": ["one rank"], "qwen3_next": ["CP2"]},
    "simulated, portable, bfloat16": {
        "llama": ["TP2 CP2, padded"],
        "qwen3_moe": ["EP2"],
        "nemotron_h": ["DP2, fully sharded"],
        "nemotron_h_moe": ["CP2"],
        "deepseek_v3": ["PP2, recompute"],
        "gpt_oss": ["one rank"],
    },
    "simulated, Transformer Engine, float32": {
        "llama": ["one rank"],
        "qwen3_moe": ["EP2"],
        "nemotron_h_moe": ["TP2"],
        "deepseek_v3": ["one rank"],
        "qwen3_next": ["one rank"],
    },
    "simulated, Transformer Engine, bfloat16": {
        "qwen2": ["padded"],
        "qwen3": ["PP2, virtual 2"],
        "qwen3_moe": ["DP2, fully sharded"],
        "nemotron_h": ["CP2"],
    },
}


def applies(machine, family, layout):
    """The CPU takes the whole table. A simulated GPU is slower, and leaves out what would run no other lines."""
    device, layer_spec, dtype = MACHINES[machine]
    if (family, layout) not in TABLE:
        return False
    if device == "cpu" or is_quick(machine, family, layout):
        return True
    if family in SPARSE and layer_spec == "transformer_engine":
        return False
    if family in (
        "qwen2",
        "qwen3",
        "mistral",
        "qwen3_5",
        "glm4_moe_lite",
        "kimi_k25",
    ):  # the others have their kinds of layer
        return layout == "TP2"
    if family in SPARSE:
        return layout in ("TP2", "CP2")
    if family in ("qwen3_5_moe", "nemotron_3", "glm4_moe", "gpt_oss", "minimax_m2"):  # which add a little to those
        return layout in (("TP2",) if dtype == "float32" else ("CP2", "EP2"))
    if (layer_spec, dtype) == ("portable", "float32"):  # only the scans differ from the CPU's
        return family in RECURRENT and layout in ("one rank", "padded", "TP2", "CP2")
    if layout.startswith("TP2") and "fully sharded" in layout:  # of four ranks
        return dtype == "bfloat16" and family in ("qwen3_moe", "nemotron_h_moe")
    if layer_spec == "portable":
        return layout not in ("prompts not shared", "PP3, uneven", "DP2", "DP2, no overlap", "ETP2", "TP2 CP2, padded")
    if dtype == "float32":  # Transformer Engine has no float32 attention for context parallelism
        return layout in ("one rank", "TP2", "ETP2") or (family == "llama" and layout in ("padded", "PP3, uneven"))
    is_largest = family == "nemotron_h_moe" and layout == "TP2 CP2 PP2 EP2"
    return is_largest or layout in ("CP2", "EP2", "PP2, recompute", "DP2, fully sharded")


def is_quick(machine, family, layout):
    return layout in QUICK_ON[machine].get(family, [])


def cases(machine):
    return [
        pytest.param(family, layout, marks=[] if is_quick(machine, family, layout) else pytest.mark.slow)
        for family, layout in TABLE
        if applies(machine, family, layout)
    ]
