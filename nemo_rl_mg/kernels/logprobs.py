"""The output layer, the sampling filter and the log-softmax as one operator, which keeps no logits."""

import math
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels.choice import passes_for
from nemo_rl_mg.kernels.chunk import Chunk, Request
from nemo_rl_mg.kernels.logits import new_buffer
from nemo_rl_mg.kernels.memory import new_large
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.scores import Scores

CHUNK_BYTES = 160 << 20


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
    `kept_ids` [T, K], padded with −1, replaces the filter for each token that has any.
    """
    ranks = Ranks(group)
    vocab_size = len(weight) * ranks.size if vocab_size is None else vocab_size
    _check_sampling(temperature, top_k, top_p)
    hidden = ranks.share(hidden, sequence_parallel)
    _check_tensors(hidden, weight, targets, {"kept_ids": kept_ids, "top_ids": top_ids})
    top_logprobs = top_logprobs if top_ids is None else top_ids.shape[1]
    _check_ids(
        targets if top_ids is None else torch.cat([targets, top_ids.flatten()]),
        vocab_size,
        top_logprobs,
        len(weight) * ranks.size,
    )
    if float32:
        hidden, weight = hidden.float(), weight.float()
    top_k = top_k if top_k and 0 < top_k < vocab_size else None
    first_id, passes = len(weight) * ranks.rank, passes_for(weight.device)
    request = Request(
        1 / temperature, top_k, top_p, unfiltered, entropy, top_logprobs, vocab_size, first_id, ranks, passes
    )

    def score(rows: Tensor | slice, recorded: Tensor | None) -> Scores:
        given = None if top_ids is None else top_ids[rows].long()
        return Scores(*_Score.apply(hidden[rows], weight, targets[rows].long(), recorded, given, request))

    if kept_ids is None:
        return score(slice(None), None)
    kept_ids = kept_ids.long().sort(1).values
    kept_ids[:, 1:].masked_fill_(kept_ids.diff() == 0, -1)
    is_recorded = (kept_ids >= 0).any(1)
    if is_recorded.all():
        return score(slice(None), kept_ids)
    order = (~is_recorded).argsort(stable=True).argsort()
    recorded, filtered = score(is_recorded, kept_ids[is_recorded]), score(~is_recorded, None)
    return recorded.map(lambda *parts: torch.cat(parts)[order], filtered)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        recorded: Tensor | None,
        given: Tensor | None,
        request: Request,
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        count = max(1, math.ceil(len(hidden) * len(weight) * weight.element_size() / CHUNK_BYTES))
        ctx.step = max(1, math.ceil(len(hidden) / count))
        ctx.real_rows = max(0, request.vocab_size - request.first_id)
        weight = weight[: ctx.real_rows]
        buffer = new_buffer(ctx.step if recorded is None or request.normalises_all else 0, weight)
        ctx.chunks, scores = [], []
        for start in range(0, len(hidden), ctx.step):
            rows = slice(start, start + ctx.step)
            ctx.chunks.append(Chunk(request, len(weight)))
            kept, top = (None if ids is None else ids[rows] for ids in (recorded, given))
            scores.append(ctx.chunks[-1].forward(hidden[rows], weight, targets[rows], kept, top, buffer))
        return tuple(scores[0].map(lambda *parts: torch.cat(parts), *scores[1:]) if scores else _empty(hidden, request))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        hidden, weight = ctx.saved_tensors
        of = Scores(*gradients)
        if of.logprobs is None:
            of = of._replace(logprobs=hidden.new_zeros(len(hidden), dtype=torch.float32))
        to_hidden = torch.zeros_like(hidden) if ctx.needs_input_grad[0] else None
        to_weight = new_large(weight, *weight.shape).zero_() if ctx.needs_input_grad[1] else None
        real = slice(ctx.real_rows)
        multiplies = any(chunk.is_dense or chunk.request.normalises_all for chunk in ctx.chunks)
        buffer = new_buffer(ctx.step if multiplies else 0, weight[real])
        for index, chunk in enumerate(ctx.chunks):
            rows = slice(index * ctx.step, (index + 1) * ctx.step)
            totals = (None if to_hidden is None else to_hidden[rows], None if to_weight is None else to_weight[real])
            chunk.backward(hidden[rows], weight[real], of.map(lambda values, rows=rows: values[rows]), *totals, buffer)
        return to_hidden, to_weight, None, None, None, None


def _empty(hidden: Tensor, request: Request) -> Scores:
    def nothing(wanted: int, *shape: int, dtype: torch.dtype = torch.float32) -> Any:
        return hidden.new_zeros(0, *shape, dtype=dtype) if wanted else None

    top = request.top_logprobs
    optional = (
        nothing(request.unfiltered),
        nothing(request.entropy),
        nothing(top, top),
        nothing(top, top, dtype=torch.long),
    )
    return Scores(nothing(True), nothing(True, dtype=torch.bool), *optional)


def _check_sampling(temperature: float, top_k: int | None, top_p: float) -> None:
    if not 0 < temperature < math.inf:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    if top_k is not None and (type(top_k) is not int or top_k < -1):
        raise InputError(f"top_k must be a whole number of at least 1, or None, -1 or 0 for no limit, not {top_k}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")


def _check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor, tables: dict[str, Tensor | None]) -> None:
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = [list(tensor.shape) for tensor in (hidden, weight, targets)]
        raise InputError(f"hidden, weight and targets must be [T, H], [V / TP, H] and [T], not {shapes}.")
    for name, ids in tables.items():
        if ids is not None and (ids.ndim != 2 or len(ids) != len(targets)):
            raise InputError(f"{name} must be [{len(targets)}, K], not {list(ids.shape)}.")


def _check_ids(targets: Tensor, vocab_size: int, top: int, rows: int) -> None:
    if not 0 < vocab_size <= rows:
        raise InputError(f"vocab_size must be from 1 to the weight's {rows} rows, not {vocab_size}.")
    if not 0 <= top <= vocab_size:
        raise InputError(f"top_logprobs must be from 0 to the vocabulary's {vocab_size}, not {top}.")
    inside = ((targets >= 0) & (targets < vocab_size)).all()
    message = f"Every target must be an id from 0 to {vocab_size - 1}."
    if not targets.is_cpu:
        torch._assert_async(inside, message)  # reading it here would stall the device
    elif not inside:
        raise InputError(message)
