"""vLLM's sampling rule, for the `transformers` engine."""

import torch
from torch import Tensor

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.inference.requests import KEPT_MARGIN


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor, records: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """[B, V], and a random number for each row -> ids [B], their log-probs, and the kept sets if it `records` them."""
    if not logits.sum().isfinite():
        raise FloatingPointError("The model's logits are not finite.")
    if sampling.temperature == 0:
        logprobs, ids = logits.log_softmax(1).max(1)
        return ids, logprobs, None
    logits = logits / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        rising, order = logits.sort(stable=True)
        is_dropped = rising.softmax(1).cumsum(1) <= 1 - sampling.top_p
        is_dropped[:, -1] = False
        logits = logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)
    table = logits.log_softmax(1)
    so_far = table.exp().cumsum(1, dtype=torch.float64)
    ids = torch.searchsorted(so_far, uniforms[:, None] * so_far[:, -1:], right=True)
    kept = None
    if records and sampling.top_k:
        values, kept = table.topk(min(sampling.top_k + KEPT_MARGIN, table.shape[1]))
        kept = kept.masked_fill(values.isinf() | values[:, -1:].isfinite(), -1).int()
    return ids[:, 0], table.gather(1, ids)[:, 0], kept
