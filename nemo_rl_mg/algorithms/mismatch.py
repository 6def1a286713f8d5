"""How far the trainer's old policy is from what the generator sampled: weights that correct it, and metrics."""

import math

import torch
from torch import Tensor

from nemo_rl_mg.algorithms.divergence import bounded_exp, k3
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import Algorithm

MOMENTS = ("p", "q", "pp", "qq", "pq")


def correct(old: Tensor, batch: Batch, algorithm: Algorithm) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """[R] each: importance weights, whether the token's sequence is an outlier, and metrics for `summarise`."""
    if "generator_logprobs" not in batch:
        return torch.ones_like(old), torch.zeros_like(old, dtype=torch.bool), {}
    sampled = batch["generator_logprobs"]
    gaps = old - sampled
    errors = bounded_exp(gaps.abs())
    is_fresh = batch["lags"] == 0  # a stale token differs for a good reason
    excess = batch.sum_by_sequence((errors - (algorithm.outlier_error or math.inf)).where(is_fresh, 0))
    is_outlier = batch.spread(excess > 0)
    weights, is_outside = importance_weights(gaps, batch, algorithm)
    p, q, share = old.double().exp(), sampled.double().exp(), batch.spread(1 / batch.response_lengths.double())
    metrics = {
        "token_mult_prob_error": errors,
        "gen_kl_error": k3(-gaps),
        "importance_outside_share": is_outside,
        "outliers": is_outlier * share,
        "sequences": share,
    }
    return weights, is_outlier, metrics | dict(zip(MOMENTS, (p, q, p * p, q * q, p * q), strict=True))


def importance_weights(gaps: Tensor, batch: Batch, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """The weights, and which of them were outside the bounds."""
    if algorithm.importance == "none" or algorithm.old_policy == "generator":
        return torch.ones_like(gaps), torch.zeros_like(gaps)
    if algorithm.importance_level != "token":
        gather = batch.sum_by_sequence if algorithm.importance_level == "sequence" else batch.mean_by_sequence
        gaps = batch.spread(gather(gaps))
    weights = bounded_exp(gaps)
    clamped = weights.clamp(algorithm.importance_min, algorithm.importance_max)
    return clamped if algorithm.importance == "truncate" else weights * (clamped == weights), clamped != weights


def summarise(means: dict[str, float]) -> dict[str, float]:
    """Replace the means that are only ingredients with what they make."""
    if "outliers" not in means:
        return means
    means = dict(means)
    p, q, pp, qq, pq = (means.pop(name) for name in MOMENTS)
    spread = (pp - p * p) * (qq - q * q)
    means["probability_correlation"] = min(1.0, (pq - p * q) / math.sqrt(spread)) if spread > 1e-24 else 1.0
    means["outlier_share"] = round(means.pop("outliers") / means.pop("sequences"), 9)
    return means
