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
        # Neighbours of one size, such as a group's truncated samples, go in one call.
        runs = [(len([*run]), q // size, k) for (q, k), run in itertools.groupby(zip(queries, keys, strict=True))]
        parts = [x.split([run[0] * run[side] for run in runs]) for x, side in ((query, 1), (key, 2), (value, 2))]
        outputs = []
        for (count, asking, seen), *tensors in zip(runs, *parts, strict=True):
            visible = None
            if asking < seen:
                positions = context_indices([0, seen], size, rank)[-asking:].to(key.device)
                visible = positions[:, None] >= torch.arange(seen, device=key.device)
            q, k, v = (x.unflatten(0, (count, -1)).permute(0, 2, 3, 1, 4).flatten(0, 1) for x in tensors)
            output = F.scaled_dot_product_attention(
                q, k, v, visible, is_causal=visible is None, scale=self.scale, enable_gqa=True
            )
            outputs.append(output.unflatten(0, (count, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1))
        return torch.cat(outputs)
