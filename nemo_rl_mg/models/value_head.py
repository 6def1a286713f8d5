"""What makes a language model a critic."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import MegatronModule


class ValueHead(nn.Module):
    """Whole on every tensor-parallel rank. It starts at 0, in every layout."""

    def __init__(self, config: "TransformerConfig") -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.weight = nn.Parameter(torch.zeros(1, config.hidden_size, dtype=config.params_dtype))
        self.bias = nn.Parameter(torch.zeros(1, dtype=config.params_dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        """[T, H] -> [T], in float32"""
        return hidden.float() @ self.weight[0].float() + self.bias.float()


def replace_output_layer(chunk: "MegatronModule") -> None:
    chunk.share_embeddings_and_output_weights = False
    if chunk.post_process:
        chunk.output_layer = ValueHead(chunk.config)
