"""RoPE scaling, with the frequencies that `transformers` works out.

Megatron's own takes only some of the parameters of Llama 3's scaling, and its YaRN ignores a partial rotation.
"""

from typing import TYPE_CHECKING, Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class _LatentRope(RotaryEmbedding):
    """Latent attention takes the factor with the table."""

    factor = 1.0

    def _get_emb_and_scale(self, max_seq_len: int, offset: int) -> tuple[Tensor, float]:
        return self.get_emb(max_seq_len, offset), self.factor

    def forward(self, max_seq_len: int, offset: int = 0, packed_seq: bool = False, cp_group: Any = None) -> Any:
        return self._get_cached_emb(max_seq_len, offset, packed_seq, cp_group)


def rope_options(config: Any) -> dict[str, Any]:
    """Undoes the scaling that the bridge has asked for. `config` is its model config or provider."""
    if config.position_embedding_type not in ("rope", "yarn"):
        return {}
    return {"position_embedding_type": "rope", "seq_len_interpolation_factor": None}


def scale_rope(chunk: nn.Module, config: "PreTrainedConfig") -> None:
    if _rope_type(config) == "default":
        return
    frequencies, factor = rope_frequencies(config)
    for module in list(chunk.modules()):
        if isinstance(module, Attention):
            module._yarn_concentration_factor = factor  # of the rotated queries and keys
        rope = getattr(module, "rotary_pos_emb", None)
        if isinstance(rope, YarnRotaryEmbedding):
            module.rotary_pos_emb = rope = _LatentRope(rope.dim, rotary_percent=1.0, cp_group=rope.cp_group)
            rope.factor = factor
        if isinstance(rope, RotaryEmbedding):
            rope.inv_freq = frequencies.to(rope.inv_freq.device)


def rope_frequencies(config: "PreTrainedConfig") -> tuple[Tensor, float]:
    """Radians a token, for each pair of a head's rotated values, and the factor by which those values grow."""
    parameters: Any = config.rope_parameters
    if _rope_type(config) != "default":
        return ROPE_INIT_FUNCTIONS[_rope_type(config)](config, "cpu")
    rotated = int(config.head_dim * parameters.get("partial_rotary_factor", 1.0))
    return 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2, device="cpu") / rotated), 1.0


def _rope_type(config: "PreTrainedConfig") -> str:
    parameters = getattr(config, "rope_parameters", None) or {}
    return str(parameters.get("rope_type", "default"))
