"""Causal attention, with any window and sinks. Megatron's own refuses packed sequences and context parallelism.

In bfloat16 on a GPU, one call of torch's flash attention takes all the sequences, in memory linear in their length.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from nemo_rl_mg.models.context import context_indices
from nemo_rl_mg.models.portable.sinks import FlashWithSinks
from nemo_rl_mg.models.portable.tree_attention import TreeAttention, blocks_of
from nemo_rl_mg.models.prefix_tree import NO_PARENT, PrefixTree, tree_in

FLASH_HEAD_MULTIPLE = 8
FLASH_LARGEST_HEAD = 256
NO_WINDOW = -1  # to the kernel
QUERIES_IN_A_BLOCK = 512  # without the kernel, where there is a window

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class Spans:
    """Runs of queries, each with the keys that it sees. A span's queries are the last of its tokens."""

    query_lengths: Lengths
    key_lengths: Lengths
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # in a tree or under context parallelism: the spans' keys, among those of all ranks


class Softmax(NamedTuple):
    scale: float
    window: int | None  # how many tokens before its own a query sees
    sinks: Tensor | None  # [heads]


class Attention(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        softmax_scale: float | None,
        layer_number: int,
        **_: object,
    ) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp
        self.tp_group = pg_collection.tp
        self.softmax_scale = softmax_scale
        # How many tokens before its own a query sees, if not all.
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window: int | None = config.window_size[0] if has_window else None
        # The sinks, by Transformer Engine's name for them.
        self.softmax_offset: nn.Parameter | None = None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))
            set_tensor_model_parallel_attributes(self.softmax_offset, is_parallel=True, dim=0, stride=1)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any = None, **_: Any
    ) -> Tensor:
        """Packed: [T, heads, D] -> [T, heads, D]. Padded on the right: [T, B, heads, D] -> [T, B, heads × D]."""
        tree = tree_in(packed_seq_params)
        # A window needs so few of a prefix's keys that they are copied. So are all, where no kernel gives log-sums.
        if tree is not None and self.window is None and (query.is_cpu or _has_flash_kernel(query)):
            return self._attend_tree(query, key, value, tree)
        spans = self._spans_of(query, packed_seq_params)
        is_packed = packed_seq_params is not None
        rows = query.shape[1]
        if not is_packed:
            query, key, value = map(end_to_end, (query, key, value))
        output = self._attend(query, self._keys_of_spans(key, spans), self._keys_of_spans(value, spans), spans)
        return output if is_packed else in_rows(output, rows)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[tuple[int, int, int], ...] = (), metadata: Any = None
    ) -> ShardedStateDict:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},  # the axis that the tensor-parallel ranks split
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )

    def _attend_tree(self, query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree) -> Tensor:
        scale = self._scale(query)
        value_dim = value.shape[2]
        if self.cp_group.size() > 1:
            in_order = tree.once(
                "in order", lambda: tree.on_device(_gathered_places((len(tree),), self.cp_group.size()))
            )
            key, value = (
                gather_from_sequence_parallel_region(x, group=self.cp_group).index_select(0, in_order)
                for x in (key, value)
            )
        blocks = tree.once("blocks", lambda: blocks_of(tree, self._own_pieces(len(tree))))
        query, key, value = (x.contiguous() for x in _with_equal_heads(query, key, value))
        output: Tensor = TreeAttention.apply(query, key, value, self.softmax_offset, blocks, scale)
        return output[..., :value_dim].contiguous()

    def _own_pieces(self, tokens: int) -> list[range]:
        """Of one sequence, as `context_indices` cuts it."""
        if self.cp_group.size() == 1:
            return [range(tokens)]
        length = tokens // (2 * self.cp_group.size())
        start = self.cp_group.rank() * length
        return [range(start, start + length), range(tokens - start - length, tokens - start)]

    def _spans_of(self, query: Tensor, packed_seq_params: Any) -> Spans:
        tree = tree_in(packed_seq_params)
        if tree is not None:
            make = partial(_tree_spans, tree, self._own_pieces(len(tree)), self.cp_group.size(), self.window)
            return tree.once(("spans", self.window), make)
        # The lengths are each sequence's, on all context-parallel ranks together.
        if packed_seq_params is not None:
            lengths = packed_seq_params.lengths
        else:  # each row is one sequence. No real token sees the padding, which comes after it.
            local_length, rows = query.shape[:2]
            lengths = (local_length * self.cp_group.size(),) * rows
        return _spans(lengths, self.cp_group.size(), self.cp_group.rank(), query.device)

    def _keys_of_spans(self, keys: Tensor, spans: Spans) -> Tensor:
        """Or their values."""
        if spans.key_index is None:
            return keys
        return gather_from_sequence_parallel_region(keys, group=self.cp_group).index_select(0, spans.key_index)

    def _scale(self, query: Tensor) -> float:
        return self.softmax_scale or query.shape[2] ** -0.5

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        softmax = Softmax(self._scale(query), self.window, self.softmax_offset)
        if _has_flash_kernel(query):
            return _flash(query, key, value, spans, softmax)
        return _span_by_span(query, key, value, spans, softmax)


def end_to_end(x: Tensor) -> Tensor:
    """[T, B, ...] -> [B × T, ...]"""
    return x.transpose(0, 1).flatten(0, 1)


def in_rows(output: Tensor, rows: int) -> Tensor:
    """[B × T, heads, D] -> [T, B, heads × D]"""
    return output.flatten(1).unflatten(0, (rows, -1)).transpose(0, 1).contiguous()


@lru_cache(maxsize=16)  # every layer asks the same of each micro-batch under way
def _spans(lengths: Lengths, cp_size: int, cp_rank: int, device: torch.device) -> Spans:
    """On one rank, a span is a sequence. On several, it is one of a rank's two pieces of a sequence."""
    query_lengths = key_lengths = lengths
    key_index = None
    if cp_size > 1:
        query_lengths, keys_of_spans = _context_parallel_spans(lengths, cp_size, cp_rank)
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
    pieces = 2 * cp_size
    query_lengths = []
    keys_of_spans = []
    for places in _gathered_places(lengths, cp_size).split(lengths):
        piece_length = len(places) // pieces
        for piece in (cp_rank, pieces - 1 - cp_rank):
            piece_end = (piece + 1) * piece_length
            query_lengths.append(piece_length)
            keys_of_spans.append(places[:piece_end])
    return tuple(query_lengths), keys_of_spans


def _gathered_places(lengths: Lengths, cp_size: int) -> Tensor:
    """Where each of these sequences' tokens is, among those gathered from all ranks."""
    bounds = [0, *itertools.accumulate(lengths)]
    return torch.cat([context_indices(bounds, cp_size, rank) for rank in range(cp_size)]).argsort()


def _tree_spans(tree: PrefixTree, pieces: list[range], cp_size: int, window: int | None) -> Spans:
    """A span is one of this rank's segments. Its keys are those above it, as far back as the window, and its own."""
    segments = tree.segments(cuts=[bound for piece in pieces for bound in (piece.start, piece.stop)])
    query_lengths = []
    keys_of_spans = []
    for segment in segments:
        if not any(segment.start in piece for piece in pieces):
            continue
        path = [segment]
        while path[-1].parent != NO_PARENT:
            path.append(segments[path[-1].parent])
        keys = torch.cat([torch.arange(above.start, above.end) for above in reversed(path)])
        query_lengths.append(segment.end - segment.start)
        keys_of_spans.append(keys if window is None else keys[-(window + query_lengths[-1]) :])
    key_lengths = tuple(len(keys) for keys in keys_of_spans)
    key_index = tree.on_device(_gathered_places((len(tree),), cp_size)[torch.cat(keys_of_spans)])
    return Spans(
        tuple(query_lengths), key_lengths, tree.bounds_of(query_lengths), tree.bounds_of(key_lengths), key_index
    )


def _has_flash_kernel(query: Tensor) -> bool:
    return not query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= FLASH_LARGEST_HEAD


def _cu_seqlens(lengths: Lengths, device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def _flash(query: Tensor, key: Tensor, value: Tensor, spans: Spans, softmax: Softmax) -> Tensor:
    value_dim = value.shape[2]
    query, key, value = _with_equal_heads(query, key, value)
    sizes = spans.cu_seqlens_q, spans.cu_seqlens_k, max(spans.query_lengths), max(spans.key_lengths)
    window = (NO_WINDOW if softmax.window is None else softmax.window, 0)
    output: Any
    if softmax.sinks is None:
        output = varlen_attn(query, key, value, *sizes, scale=softmax.scale, window_size=window, enable_gqa=True)
    else:
        is_causal = softmax.window is None  # with a window, its end at the query makes it so
        output = FlashWithSinks.apply(query, key, value, softmax.sinks, *sizes, is_causal, softmax.scale, list(window))
    return output[..., :value_dim].contiguous()


def _with_equal_heads(*tensors: Tensor) -> list[Tensor]:
    """A kernel has one size for all heads, but latent attention's values are narrower. Zeros change nothing."""
    widest = max(x.shape[2] for x in tensors)
    head_dim = math.ceil(widest / FLASH_HEAD_MULTIPLE) * FLASH_HEAD_MULTIPLE
    return [F.pad(x, (0, head_dim - x.shape[2])) if x.shape[2] < head_dim else x for x in tensors]


def _span_by_span(query: Tensor, key: Tensor, value: Tensor, spans: Spans, softmax: Softmax) -> Tensor:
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
    return torch.cat([_equal_spans(count, q, k, v, softmax) for count, q, k, v in batches])


def _equal_spans(count: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
    """`count` spans of one size, end to end, as one batch."""
    query, key, value = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (query, key, value))
    if softmax.window is None:
        return _last_tokens(query, key, value, softmax).transpose(1, 2).flatten(0, 1)

    # A block of queries needs only the keys from its first one's window to its last one.
    outputs = []
    start = key.shape[2] - query.shape[2]
    for block in query.split(QUERIES_IN_A_BLOCK, 2):
        seen = slice(max(0, start - softmax.window), start + block.shape[2])
        outputs.append(_last_tokens(block, key[:, :, seen], value[:, :, seen], softmax))
        start += block.shape[2]
    return torch.cat(outputs, 2).transpose(1, 2).flatten(0, 1)


def _last_tokens(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
    """All are [spans, heads, tokens, D], and the queries are of the last of the keys' tokens."""
    query_length = query.shape[2]
    earlier_tokens = key.shape[2] - query_length
    attend = partial(F.scaled_dot_product_attention, scale=softmax.scale, enable_gqa=True)
    if earlier_tokens == 0 and softmax.window is None and softmax.sinks is None:
        return attend(query, key, value, is_causal=True)  # which takes the queries for the first tokens

    visible = torch.ones(query_length, key.shape[2], dtype=torch.bool, device=key.device).tril(earlier_tokens)
    if softmax.window is not None:
        visible = visible.triu(earlier_tokens - softmax.window)
    if softmax.sinks is None:
        return attend(query, key, value, visible)

    # A sink is one more key and value, both zero, whose score comes from the mask.
    heads = len(softmax.sinks)
    of_keys = torch.where(visible, 0.0, -torch.inf).to(query.dtype).expand(heads, -1, -1)
    of_sinks = softmax.sinks[:, None, None].expand(-1, query_length, 1)
    key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
    return attend(query, key, value, torch.cat([of_keys, of_sinks], 2)[None])
