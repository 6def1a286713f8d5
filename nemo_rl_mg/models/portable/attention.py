"""Causal attention. Megatron's own refuses packed sequences and context parallelism.

In bfloat16 on a GPU, one call of torch's flash attention takes all the sequences, in memory linear in their length.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from nemo_rl_mg.models.context import context_indices

FLASH_HEAD_MULTIPLE = 8
FLASH_LARGEST_HEAD = 256
CAUSAL_WINDOW = (-1, 0)

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class Spans:
    """Runs of queries, each with the keys that it sees. A span's queries are the last of its tokens."""

    query_lengths: Lengths
    key_lengths: Lengths
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # under context parallelism: the spans' keys, among those gathered from all ranks


class Attention(nn.Module):
    def __init__(
        self, config: TransformerConfig, pg_collection: ProcessGroupCollection, softmax_scale: float | None, **_: object
    ) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp
        self.softmax_scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any = None, **_: object
    ) -> Tensor:
        """Packed: [T, heads, D] -> [T, heads, D]. Padded on the right: [T, B, heads, D] -> [T, B, heads × D]."""
        if packed_seq_params is not None:
            query_lengths, key_lengths = packed_seq_params.lengths
            return self._attend(query, key, value, query_lengths, key_lengths)

        # The rows are packed end to end, each as one sequence. No real token sees the padding, which comes after it.
        local_length, rows = query.shape[:2]
        lengths = (local_length * self.cp_group.size(),) * rows
        query, key, value = (x.transpose(0, 1).flatten(0, 1) for x in (query, key, value))
        output = self._attend(query, key, value, lengths, lengths)
        return output.view(rows, local_length, -1).transpose(0, 1).contiguous()

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, query_lengths: Lengths, key_lengths: Lengths
    ) -> Tensor:
        """The lengths are each sequence's, on all context-parallel ranks together."""
        spans = _spans(query_lengths, key_lengths, self.cp_group.size(), self.cp_group.rank(), query.device)
        if spans.key_index is not None:
            key = gather_from_sequence_parallel_region(key, group=self.cp_group).index_select(0, spans.key_index)
            value = gather_from_sequence_parallel_region(value, group=self.cp_group).index_select(0, spans.key_index)
        head_dim = query.shape[2]
        scale = self.softmax_scale or head_dim**-0.5
        if not query.is_cpu and query.dtype == torch.bfloat16 and head_dim <= FLASH_LARGEST_HEAD:
            return _flash(query, key, value, spans, scale)
        return _span_by_span(query, key, value, spans, scale)


@lru_cache(maxsize=16)  # every layer asks the same of each micro-batch under way
def _spans(query_lengths: Lengths, key_lengths: Lengths, cp_size: int, cp_rank: int, device: torch.device) -> Spans:
    """On one rank, a span is a sequence. On several, it is one of a rank's two pieces of a sequence."""
    key_index = None
    if cp_size > 1:
        query_lengths, keys_of_spans = _context_parallel_spans(key_lengths, cp_size, cp_rank)
        key_lengths = tuple(len(keys) for keys in keys_of_spans)
        key_index = torch.cat(keys_of_spans).to(device)
    cu_seqlens_q = _cu_seqlens(query_lengths, device)
    cu_seqlens_k = _cu_seqlens(key_lengths, device)
    return Spans(query_lengths, key_lengths, cu_seqlens_q, cu_seqlens_k, key_index)


def _context_parallel_spans(lengths: Lengths, cp_size: int, cp_rank: int) -> tuple[Lengths, list[Tensor]]:
    """Each span's number of queries, and where its keys are among those gathered from all ranks.

    With 2 ranks and a sequence of 8, the gathered keys are those of the tokens 0, 1, 6, 7, 2, 3, 4, 5. Rank 0 has the
    queries of 0 and 1, which see the keys at [0, 1], and of 6 and 7, which see those at [0, 1, 4, 5, 6, 7, 2, 3].
    """
    bounds = [0, *itertools.accumulate(lengths)]
    gathered_tokens = torch.cat([context_indices(bounds, cp_size, rank) for rank in range(cp_size)])
    place_of_token = gathered_tokens.argsort()
    pieces = 2 * cp_size
    query_lengths = []
    keys_of_spans = []
    for places in place_of_token.split(lengths):
        piece_length = len(places) // pieces
        for piece in (cp_rank, pieces - 1 - cp_rank):
            piece_end = (piece + 1) * piece_length
            query_lengths.append(piece_length)
            keys_of_spans.append(places[:piece_end])
    return tuple(query_lengths), keys_of_spans


def _cu_seqlens(lengths: Lengths, device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def _flash(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    value_dim = value.shape[2]
    # The kernel has one size for all heads, but latent attention's values are narrower. Zeros change nothing.
    widest = max(query.shape[2], value_dim)
    head_dim = math.ceil(widest / FLASH_HEAD_MULTIPLE) * FLASH_HEAD_MULTIPLE
    query, key, value = (_pad_heads(x, head_dim) for x in (query, key, value))
    output: Any = varlen_attn(
        query,
        key,
        value,
        spans.cu_seqlens_q,
        spans.cu_seqlens_k,
        max(spans.query_lengths),
        max(spans.key_lengths),
        scale=scale,
        window_size=CAUSAL_WINDOW,
        enable_gqa=True,
    )
    return output[..., :value_dim].contiguous()


def _pad_heads(x: Tensor, head_dim: int) -> Tensor:
    missing = head_dim - x.shape[2]
    return F.pad(x, (0, missing)) if missing else x


def _span_by_span(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """Neighbours of one size, such as a group's truncated samples, go in one call."""
    span_counts = []
    query_sizes = []
    key_sizes = []
    span_sizes = zip(spans.query_lengths, spans.key_lengths, strict=True)
    for (query_length, key_length), neighbours in itertools.groupby(span_sizes):
        count = len(list(neighbours))
        span_counts.append(count)
        query_sizes.append(count * query_length)
        key_sizes.append(count * key_length)

    batches = zip(span_counts, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    return torch.cat([_equal_spans(count, q, k, v, scale) for count, q, k, v in batches])


def _equal_spans(count: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """`count` spans of one size, end to end, as one batch."""
    query_length = len(query) // count
    key_length = len(key) // count
    visible = None
    if query_length < key_length:  # `is_causal` would take the queries for the first tokens, and not the last
        visible = torch.ones(query_length, key_length, dtype=torch.bool, device=key.device)
        visible = visible.tril(key_length - query_length)
    query, key, value = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).flatten(0, 1)
