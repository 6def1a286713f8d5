"""GLM-4.7-Flash, which has DeepSeek-V3's layers."""

from dataclasses import replace

from nemo_rl_mg.models.families import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, model_types={"glm4_moe_lite": "glm4_moe_lite"})
