"""GLM-5, which has DeepSeek-V3.2's layers. Its indexer's RoPE pairs neighbours, and not the two halves of a head."""

from dataclasses import replace
from functools import partial

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import Config, deepseek_v3, deepseek_v32
from nemo_rl_mg.models.shape import Shape


def shape(config: Config) -> Shape:
    if "shared" in config["indexer_types"]:
        raise InputError(
            "model.name: some of its layers reuse another's indexer (indexer_types), which can't be trained."
        )
    return deepseek_v3.shape(config)


FAMILY = replace(
    deepseek_v32.FAMILY,
    model_types={"glm_moe_dsa": "glm_moe_dsa"},
    shape=shape,
    allows=deepseek_v32.FAMILY.allows | {"indexer_rope_interleave": (True,)},
    attention_parts=partial(deepseek_v32.attention_parts, is_interleaved=True),
)
