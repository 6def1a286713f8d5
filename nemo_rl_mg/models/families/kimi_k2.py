"""Kimi K2, which is DeepSeek-V3 in other sizes, and K2.5, which adds a vision tower."""

from dataclasses import replace

from nemo_rl_mg.models.families import deepseek_v3

FAMILY = replace(
    deepseek_v3.FAMILY,
    model_types={"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"},
    renames={
        r"^language_model\.": "",
        r"^model\.language_model\.": "model.",
        r"^model\.blocks\.": "model.layers.",  # as `transformers` saves them
    },
    towers=("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
)
