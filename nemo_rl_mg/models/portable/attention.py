"""Causal attention. Megatron's own refuses packed sequences and context parallelism.

In bfloat16 on a GPU, one call of torch's flash attention takes all the sequences, in memory linear in their length.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from nemo_rl_mg.models.context import context_indices

FLASH_HEAD_MULTIPLE, FLASH_LARGEST_HEAD = 8, 256
CAUSAL_WINDOW = (-1, 0)


@dataclass(frozen=True)
class Spans:
    """Runs of queries, each with the keys that it sees. A span's queries are the last of its tokens."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    query_bounds: Tensor
    key_bounds: Tensor
    key_index: Tensor | None  # under context parallelism: the spans' keys, among those gathered from all ranks


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, pg_collection: Any, softmax_scale: float | None, **_: object) -> None:
        super().__init__()
        self.group, self.scale = pg_collection.cp, softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any = None, **_: object
    ) -> Tensor:
        """Packed: [T, heads, D] -> [T, heads, D]. Padded on the right: [T, B, heads, D] -> [T, B, heads × D]."""
        if packed_seq_params is not None:
            return self._attend(query, key, value, *packed_seq_params.lengths)
        length, rows = query.shape[:2]
        lengths = (length * self.group.size(),) * rows
        query, key, value = (x.transpose(0, 1).flatten(0, 1) for x in (query, key, value))
        return self._attend(query, key, value, lengths, lengths).view(rows, length, -1).transpose(0, 1).contiguous()

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, queries: tuple[int, ...], keys: tuple[int, ...]
    ) -> Tensor:
        """Each sequence has so many queries and keys, on all ranks together."""
        spans = _spans(queries, keys, self.group.size(), self.group.rank(), query.device)
        if spans.key_index is not None:
            key = gather_from_sequence_parallel_region(key, group=self.group).index_select(0, spans.key_index)
            value = gather_from_sequence_parallel_region(value, group=self.group).index_select(0, spans.key_index)
        scale = self.scale or query.shape[2] ** -0.5
        has_flash = not query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= FLASH_LARGEST_HEAD
        return (_flash if has_flash else _span_by_span)(query, key, value, spans, scale)


@lru_cache(maxsize=16)  # every layer asks the same of each micro-batch under way
def _spans(queries: tuple[int, ...], keys: tuple[int, ...], ranks: int, rank: int, device: torch.device) -> Spans:
    """On one rank, a span is a sequence. On several, it is one of a rank's two pieces of a sequence.

    With 2 ranks, the first has tokens 0, 1, 6 and 7 of 8. Its spans are 2 queries on 2 keys, and 2 queries on 8.
    """
    key_index = None
    if ranks > 1:
        bounds = [0, *itertools.accumulate(keys)]
        gathered_at = torch.cat([context_indices(bounds, ranks, other) for other in range(ranks)]).argsort()
        pieces, seen = [], []
        for sequence in gathered_at.split(keys):
            piece = len(sequence) // (2 * ranks)
            pieces += [piece, piece]
            seen += [sequence[: (rank + 1) * piece], sequence[: (2 * ranks - rank) * piece]]
        queries, keys, key_index = tuple(pieces), tuple(map(len, seen)), torch.cat(seen).to(device)

    def bounds_of(lengths: tuple[int, ...]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)

    return Spans(queries, keys, bounds_of(queries), bounds_of(keys), key_index)


def _flash(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    value_size = value.shape[2]
    # The kernel has one size for all heads, but latent attention's values are narrower. Zeros change nothing.
    size = max(query.shape[2], value_size)
    size += -size % FLASH_HEAD_MULTIPLE
    query, key, value = (x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in (query, key, value))
    sizes = spans.query_bounds, spans.key_bounds, max(spans.queries), max(spans.keys)
    output: Any = varlen_attn(query, key, value, *sizes, scale=scale, window_size=CAUSAL_WINDOW, enable_gqa=True)
    return output[..., :value_size].contiguous()


def _span_by_span(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """Neighbours of one size, such as a group's truncated samples, go in one call."""
    runs = [(len([*run]), *sizes) for sizes, run in itertools.groupby(zip(spans.queries, spans.keys, strict=True))]
    query_sizes = [count * asking for count, asking, _ in runs]
    key_sizes = [count * seen for count, _, seen in runs]
    parts = zip(runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    outputs = []
    for (count, asking, seen), *tensors in parts:
        visible = None
        if asking < seen:
            visible = torch.ones(asking, seen, dtype=torch.bool, device=key.device).tril(seen - asking)
        q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in tensors)
        output = F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
