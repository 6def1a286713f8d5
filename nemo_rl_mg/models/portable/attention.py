"""Causal attention. Megatron's own refuses packed sequences and context parallelism."""

import itertools
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional as F

from nemo_rl_mg.models.context import context_indices


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, pg_collection: Any, softmax_scale: float | None, **_: object) -> None:
        super().__init__()
        self.group, self.scale = pg_collection.cp, softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any = None, **_: object
    ) -> Tensor:
        """Packed: [T, heads, D] -> [T, heads, D]. Padded on the right: [T, B, heads, D] -> [T, B, heads × D]."""
        size = self.group.size()
        if packed_seq_params is None:
            return self._attend(query, key, value, [len(query) * size], [len(key) * size]).flatten(2)
        return self._attend(query[:, None], key[:, None], value[:, None], *packed_seq_params.lengths)[:, 0]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, queries: list[int], keys: list[int]) -> Tensor:
        """Each sequence has so many queries and keys, on all ranks together. The queries are its last tokens."""
        size, rank = self.group.size(), self.group.rank()
        if size > 1:
            bounds = [0, *itertools.accumulate(keys)]
            order = torch.cat([context_indices(bounds, size, other) for other in range(size)]).argsort().to(key.device)
            key, value = (gather_from_sequence_parallel_region(x, group=self.group)[order] for x in (key, value))
        outputs = []
        for q, k, v in zip(query.split([n // size for n in queries]), key.split(keys), value.split(keys), strict=True):
            visible = None
            if len(q) < len(k):
                positions = context_indices([0, len(k)], size, rank)[-len(q) :].to(k.device)
                visible = positions[:, None] >= torch.arange(len(k), device=k.device)
            q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
            output = F.scaled_dot_product_attention(
                q, k, v, visible, is_causal=visible is None, scale=self.scale, enable_gqa=True
            )
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs)
