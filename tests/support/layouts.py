"""The table of families and layouts that are held to the oracle. docs/tested-layouts.md is generated from it."""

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
    "PP2, recompute": "pipeline=2 model.recompute_activations=true",
    "TP2 CP2, padded": "tensor=2 context=2 train.packing=false",
    "EP2": "data=2 expert=2",
    "ETP2": "tensor=2 expert_tensor=2",
    "DP2 ETP2": "data=2 expert_tensor=2",
    "TP2 CP2 PP2 EP2": "tensor=2 context=2 pipeline=2 expert=2",
}
MOE = ("qwen3_moe", "nemotron_h_moe", "deepseek_v3", "qwen3_next")
TABLE = [
    (family, layout) for family in MODELS for layout in LAYOUTS if family in MOE or "expert" not in LAYOUTS[layout]
]

# Every family and every layout at least once, and each kind of layer under TP, CP and PP.
QUICK = {
    "llama": ["one rank", "PP3, uneven", "TP2 CP2, padded"],
    "qwen2": ["TP2", "DP2, no overlap"],
    "qwen3": ["CP2", "PP2, virtual 2"],
    "qwen3_moe": ["prompts not shared", "EP2", "ETP2", "DP2 ETP2", "PP2, recompute"],
    "nemotron_h": ["padded", "PP2, virtual 2", "DP2"],
    "nemotron_h_moe": ["TP2 CP2 PP2 EP2"],
    "deepseek_v3": ["TP2", "CP2"],
    "qwen3_next": ["TP2", "CP2"],
}
