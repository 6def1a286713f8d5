"""vLLM's sampling rule, for the `transformers` engine. There are B rows, and V tokens in the vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.inference.requests import KEPT_MARGIN

BLOCK = 256


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor, records: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """[B, V], and a random number for each row -> ids [B], their log-probs, and the kept sets if it `records` them."""
    if not logits.sum().isfinite():
        raise FloatingPointError("The model's logits are not finite.")
    if sampling.temperature == 0:
        greedy_logprobs, greedy_ids = logits.log_softmax(1).max(1)
        return greedy_ids, greedy_logprobs, None

    # In vLLM's order, so top-p is a share of what top-k has left.
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = _apply_top_k(logits, sampling.top_k)
    if sampling.top_p < 1:
        logits = _apply_top_p(logits, sampling.top_p)
    logprobs = logits.log_softmax(1)

    ids = _draw(logprobs, uniforms)
    kept_sets = None
    if records and sampling.top_k:
        kept_sets = _kept_sets(logprobs, sampling.top_k)
    return ids[:, 0], logprobs.gather(1, ids)[:, 0], kept_sets


def _apply_top_k(logits: Tensor, top_k: int) -> Tensor:
    """Tokens that tie with the k-th stay too."""
    kth_logit = logits.topk(top_k).values[:, -1:]
    return logits.masked_fill(logits < kth_logit, -torch.inf)


def _apply_top_p(logits: Tensor, top_p: float) -> Tensor:
    """Drops the unlikeliest tokens while they hold at most 1 − `top_p` together.

    With 0.8, the probabilities [0.05, 0.1, 0.25, 0.6] add up to [0.05, 0.15, 0.4, 1], so the first two go.
    """
    probabilities = logits.softmax(1)
    # All tokens up to this floor go, however many they are, so they need no sort.
    floor = 0.99 * (1 - top_p) / logits.shape[1]
    count = int((probabilities > floor).sum(1).max())
    ids = logits.topk(count, sorted=False).indices.sort().values  # among equal logits, a lower id goes first
    rising_logits, order = logits.gather(1, ids).sort(stable=True)
    rising_ids = ids.gather(1, order)

    below_them = probabilities.scatter(1, ids, 0).sum(1, keepdim=True)
    is_dropped = below_them + probabilities.gather(1, rising_ids).cumsum(1) <= 1 - top_p
    is_dropped[:, -1] = False  # the likeliest stays, however the sum is rounded
    return torch.full_like(logits, -torch.inf).scatter_(
        1, rising_ids, rising_logits.masked_fill(is_dropped, -torch.inf)
    )


def _draw(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """[B, V] and [B] -> ids [B, 1], by the inverse of the cumulative distribution.

    It finds a block of ids and then an id in it, because a running sum of the whole vocabulary is slow.
    """
    padding = -logprobs.shape[1] % BLOCK
    blocks = F.pad(logprobs, (0, padding), value=-torch.inf).exp_().unflatten(1, (-1, BLOCK))
    block, uniforms_within = _invert(blocks.sum(2), uniforms[:, None])
    column, _ = _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], uniforms_within)
    return block * BLOCK + column


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N] and [B, 1] -> the column that each uniform falls in, and how far into it, from 0 to below 1."""
    bounds = F.pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    points = uniforms * bounds[:, -1:]
    # From the right, so that a uniform of 0 can't choose a column that has no weight.
    column = torch.searchsorted(bounds, points, right=True) - 1
    start, end = bounds.gather(1, column), bounds.gather(1, column + 1)
    return column, ((points - start) / (end - start)).clamp(max=1 - 1e-12)


def _kept_sets(logprobs: Tensor, top_k: int) -> Tensor:
    """[B, V] -> [B, width]: the ids that could be drawn, and then −1. A set that leaves no column free is all −1."""
    width = min(top_k + KEPT_MARGIN, logprobs.shape[1])
    top_logprobs, top_ids = logprobs.topk(width)
    is_filtered_out = top_logprobs.isinf()
    may_be_cut_short = top_logprobs[:, -1:].isfinite()
    return top_ids.masked_fill(is_filtered_out | may_be_cut_short, -1).int()
