"""Attention over a prefix tree, which reads a shared prefix's keys where they are.

A segment's keys are seen causally by its own queries, and whole by all the queries below it, which are one stretch of
the line. Each such block is an ordinary call of a flash kernel, and a query's blocks are joined by their softmaxes'
log-sums. For the tree of `prefix_tree`, with the blocks of one level of segments under one digit:

            keys  a b c x z y
    queries a     \\
            b     \\ \\
            c     0 0 \\
            x     0 0 1 \\
            z     0 0 1   \\
            y     0 0       \\

The kernels' backward pass works from the joined output and log-sums, so each block gives its exact share of the
gradient, and no more is kept than for plain attention.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl_mg.models.prefix_tree import PrefixTree

Index = slice | Tensor


class Blocks(NamedTuple):
    """For one call of a kernel. On a CPU that is one block, and on a GPU all of a level, which share no query."""

    queries: Index  # among this rank's
    keys: Index  # in the whole line
    is_causal: bool
    sizes: tuple[Tensor, Tensor, int, int] | None = None  # on a GPU: the bounds of both, and the longest of both


def blocks_of(tree: PrefixTree, pieces: list[range]) -> list[Blocks]:
    """`pieces` are the stretches of the line whose queries this rank has, end to end. The causal blocks come first."""
    segments = tree.segments(cuts=[bound for piece in pieces for bound in (piece.start, piece.stop)])
    by_level: dict[int, list[tuple[slice, slice]]] = defaultdict(list)
    causal = []
    offset = 0
    for piece in pieces:
        shift = offset - piece.start
        for segment in segments:
            keys = slice(segment.start, segment.end)
            if segment.start in piece:
                causal.append((slice(segment.start + shift, segment.end + shift), keys))
            below = range(max(segment.end, piece.start), min(segment.subtree_end, piece.stop))
            if below:
                by_level[segment.level].append((slice(below.start + shift, below.stop + shift), keys))
        offset += len(piece)

    groups = [(causal, True), *((pairs, False) for pairs in by_level.values())]
    if tree.device.type == "cpu":
        return [Blocks(queries, keys, is_causal) for pairs, is_causal in groups for queries, keys in pairs]
    return [_as_one_call(tree, pairs, is_causal) for pairs, is_causal in groups]


def _as_one_call(tree: PrefixTree, pairs: list[tuple[slice, slice]], is_causal: bool) -> Blocks:
    queries, keys = zip(*pairs, strict=True)
    query_lengths = [stretch.stop - stretch.start for stretch in queries]
    key_lengths = [stretch.stop - stretch.start for stretch in keys]
    sizes = tree.bounds_of(query_lengths), tree.bounds_of(key_lengths), max(query_lengths), max(key_lengths)
    return Blocks(_joined(tree, queries), _joined(tree, keys), is_causal, sizes)


def _joined(tree: PrefixTree, stretches: tuple[slice, ...]) -> Index:
    """A slice, if they make one, since that needs no copy."""
    if all(first.stop == second.start for first, second in itertools.pairwise(stretches)):
        return slice(stretches[0].start, stretches[-1].stop)
    return tree.on_device(torch.cat([torch.arange(stretch.start, stretch.stop) for stretch in stretches]))


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[Blocks], scale: float
    ) -> Tensor:
        """query [T, heads, D], key and value [the line, key heads, D], sinks [heads] -> like query"""
        output = torch.empty_like(query, dtype=torch.float32)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        random_states = []
        for block in blocks:
            rows = block.queries
            part, part_log_sums, random_state = _forward(query[rows], key[block.keys], value[block.keys], block, scale)
            random_states.append(random_state)
            if block.is_causal:  # each query's first
                output[rows] = part.float()
                log_sums[rows] = part_log_sums
                continue
            joined = torch.logaddexp(log_sums[rows], part_log_sums)
            share_of_part = (part_log_sums - joined).exp()[..., None]
            output[rows] = output[rows].lerp(part.float(), share_of_part)
            log_sums[rows] = joined
        if sinks is not None:  # one more score in each softmax, with no value
            joined = torch.logaddexp(log_sums, sinks.float())
            output *= (log_sums - joined).exp()[..., None]
            log_sums = joined

        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        ctx.options = blocks, scale, random_states
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums = ctx.saved_tensors
        blocks, scale, random_states = ctx.options
        gradient = gradient.contiguous()
        sums = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value)]
        for block, random_state in zip(blocks, random_states, strict=True):
            rows, columns = block.queries, block.keys
            inputs = gradient[rows], query[rows], key[columns], value[columns], output[rows]
            parts = _backward(inputs, log_sums[rows], block, scale, random_state)
            for total, index, part in zip(sums, (rows, columns, columns), parts, strict=True):
                if isinstance(index, slice):
                    total[index].add_(part)
                else:  # both of a rank's pieces may read the same keys
                    total.index_add_(0, index, part.float())

        grad_sinks = None
        if sinks is not None:  # a larger sink shrinks the output, in proportion to its own share of the softmax
            sinks_share = (sinks.float() - log_sums).exp()
            grad_sinks = -(sinks_share * (gradient.float() * output).sum(2)).sum(0).to(sinks.dtype)
        return *(total.to(query.dtype) for total in sums), grad_sinks, None, None


def _forward(query: Tensor, key: Tensor, value: Tensor, block: Blocks, scale: float) -> tuple[Tensor, Tensor, Any]:
    """The output [T, heads, D], the log-sums [T, heads], and what the kernel's backward pass wants besides."""
    if block.sizes is None:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(query, key, value), is_causal=block.is_causal, scale=scale
        )
        return output[0].transpose(0, 1), log_sums[0].T, None
    output, log_sums, random_state = torch.ops.torch_attn._varlen_attn(
        query, key, value, *block.sizes, block.is_causal, scale, [-1, -1]
    )
    return output, log_sums.T, random_state


def _backward(
    inputs: tuple[Tensor, ...], log_sums: Tensor, block: Blocks, scale: float, random_state: Any
) -> list[Tensor]:
    """`inputs` are the gradient, queries, keys, values and output. Gives the gradients of the middle three."""
    if block.sizes is None:
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_heads_first(*inputs, log_sums), 0.0, block.is_causal, scale=scale
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]
    options = *block.sizes, block.is_causal, random_state, scale, [-1, -1]
    return list(torch.ops.torch_attn._varlen_attn_backward(*inputs, log_sums.T.contiguous(), *options))


def _heads_first(*tensors: Tensor) -> Iterator[Tensor]:
    """[T, heads, ...] -> [1, heads, T, ...]"""
    return (tensor.transpose(0, 1)[None] for tensor in tensors)
