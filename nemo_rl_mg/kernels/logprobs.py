"""The output layer, the sampling filter and the log-softmax as one operator, which keeps no logits.

This file cuts the tokens into chunks. `chunk` has the forward pass of one, and `backward` its gradient.
"""

import math
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.kernels.backward import add_gradients
from nemo_rl_mg.kernels.checks import check_ids, check_sampling, check_shapes
from nemo_rl_mg.kernels.choice import passes_for
from nemo_rl_mg.kernels.chunk import Chunk, Request
from nemo_rl_mg.kernels.logits import new_buffer
from nemo_rl_mg.kernels.memory import new_large, send
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.scores import Scores

CHUNK_BYTES = 160 << 20  # of logits at a time


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    group: torch.distributed.ProcessGroup | None = None,
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    unfiltered: bool = False,
    entropy: bool = False,
    top_logprobs: int = 0,
    top_ids: Tensor | None = None,
    kept_ids: Tensor | None = None,
    float32: bool = False,
) -> Scores:
    """Score `targets` [T] as sampling from hidden [T, H] @ weight.T would. `weight` is this rank's [V / TP, H].

    Rows from `vocab_size` on are padding. With `sequence_parallel`, `hidden` is this rank's T / TP tokens.
    `unfiltered`, `entropy` and `top_logprobs` ask for those fields of the result. `float32` multiplies in float32.
    With `top_ids` [T, k], `top_logprobs` are of those, and not of the likeliest.
    `kept_ids` [T, K], padded with −1, replaces the filter for each token that has any. Left on the host, it
    spares a GPU every wait, since the host then knows the sets' sizes.
    """
    ranks = Ranks(group)
    weight_rows = len(weight) * ranks.size
    if vocab_size is None:
        vocab_size = weight_rows
    check_sampling(temperature, top_k, top_p)
    hidden = ranks.share(hidden, sequence_parallel)
    check_shapes(hidden, weight, targets, {"kept_ids": kept_ids, "top_ids": top_ids})
    if top_ids is not None:
        top_logprobs = top_ids.shape[1]
    check_ids(targets, top_ids, top_logprobs, vocab_size, weight_rows)

    if float32:
        hidden = hidden.float()
        weight = weight.float()
    if top_k is not None and not 0 < top_k < vocab_size:
        top_k = None  # it would keep every token
    request = Request(
        scale=1 / temperature,
        top_k=top_k,
        top_p=top_p,
        unfiltered=unfiltered,
        entropy=entropy,
        top_logprobs=top_logprobs,
        vocab_size=vocab_size,
        first_id=len(weight) * ranks.rank,
        ranks=ranks,
        passes=passes_for(weight.device),
    )

    def score(rows: Tensor | slice, rows_kept_ids: Tensor | None) -> Scores:
        rows_top_ids = None if top_ids is None else top_ids[rows].long()
        fields = _TokenLogprobs.apply(hidden[rows], weight, targets[rows].long(), rows_kept_ids, rows_top_ids, request)
        return Scores(*fields)

    all_rows = slice(None)
    if kept_ids is None:
        return score(all_rows, None)
    kept_ids = _without_repeats(kept_ids)
    is_recorded = (kept_ids >= 0).any(1)
    if is_recorded.all():
        return score(all_rows, kept_ids)

    # Score the two kinds of token apart, and put them back in order:
    #     is_recorded      F T F T
    #     recorded_first   1 3 0 2
    #     original_order   2 0 3 1
    recorded_first = (~is_recorded).argsort(stable=True)
    original_order = send(recorded_first.argsort(), hidden.device)
    recorded_rows, filtered_rows = send(recorded_first, hidden.device).tensor_split([int(is_recorded.sum())])
    recorded = score(recorded_rows, kept_ids[is_recorded])
    filtered = score(filtered_rows, None)
    return recorded.map(lambda *parts: torch.cat(parts)[original_order], filtered)


def _without_repeats(ids: Tensor) -> Tensor:
    """[T, K]: a repeated id becomes padding, or it would count twice. 7 2 7 gives 2 7 −1."""
    ids = ids.long().sort(1).values
    repeats_previous = ids.diff() == 0
    ids[:, 1:].masked_fill_(repeats_previous, -1)
    return ids


class _TokenLogprobs(torch.autograd.Function):
    """Its outputs are the fields of `Scores`. Either every token has `kept_ids`, or none does."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        kept_ids: Tensor | None,
        top_ids: Tensor | None,
        request: Request,
    ) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)  # a score that the loss doesn't use gets None, and its work is skipped
        ctx.save_for_backward(hidden, weight)

        logits_bytes = len(hidden) * len(weight) * weight.element_size()
        chunk_count = max(1, math.ceil(logits_bytes / CHUNK_BYTES))
        ctx.chunk_tokens = max(1, math.ceil(len(hidden) / chunk_count))
        ctx.unpadded_rows = slice(max(0, request.vocab_size - request.first_id))
        weight = weight[ctx.unpadded_rows]
        needs_logits = kept_ids is None or request.needs_full_softmax
        buffer = new_buffer(ctx.chunk_tokens if needs_logits else 0, weight)

        ctx.chunks = []
        scores = []
        for start in range(0, len(hidden), ctx.chunk_tokens):
            rows = slice(start, start + ctx.chunk_tokens)
            chunk = Chunk(request, len(weight))
            ctx.chunks.append(chunk)
            scores.append(
                chunk.forward(hidden[rows], weight, targets[rows], _take(kept_ids, rows), _take(top_ids, rows), buffer)
            )
        if not scores:
            return tuple(_no_scores(hidden, request))
        first, *others = scores
        return tuple(first.map(lambda *parts: torch.cat(parts), *others))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad_scores = Scores(*gradients)
        if grad_scores.logprobs is None:
            grad_scores = grad_scores._replace(logprobs=hidden.new_zeros(len(hidden), dtype=torch.float32))
        grad_hidden = torch.zeros_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = new_large(weight, *weight.shape).zero_() if ctx.needs_input_grad[1] else None

        weight = weight[ctx.unpadded_rows]
        needs_logits = any(chunk.is_dense or chunk.request.needs_full_softmax for chunk in ctx.chunks)
        buffer = new_buffer(ctx.chunk_tokens if needs_logits else 0, weight)
        for index, chunk in enumerate(ctx.chunks):
            rows = slice(index * ctx.chunk_tokens, (index + 1) * ctx.chunk_tokens)
            add_gradients(
                chunk,
                hidden[rows],
                weight,
                grad_scores=grad_scores.map(itemgetter(rows)),
                grad_hidden=_take(grad_hidden, rows),
                grad_weight=_take(grad_weight, ctx.unpadded_rows),
                buffer=buffer,
            )
        return grad_hidden, grad_weight, None, None, None, None


def _take(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def _no_scores(hidden: Tensor, request: Request) -> Scores:
    """For no tokens, with the fields that were asked for."""
    k = request.top_logprobs
    return Scores(
        logprobs=hidden.new_zeros(0, dtype=torch.float32),
        outside=hidden.new_zeros(0, dtype=torch.bool),
        unfiltered=hidden.new_zeros(0, dtype=torch.float32) if request.unfiltered else None,
        entropy=hidden.new_zeros(0, dtype=torch.float32) if request.entropy else None,
        top_logprobs=hidden.new_zeros(0, k, dtype=torch.float32) if k else None,
        top_ids=hidden.new_zeros(0, k, dtype=torch.long) if k else None,
    )
