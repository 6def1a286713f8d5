"""How far the trainer's old policy is from what the generator sampled: weights that correct it, and metrics.

A metric leaves the loss as a value for each of the R response tokens, and reaches `summarise` as their mean over all
micro-batches and ranks. So a metric that is no such mean travels as ingredients that are.
"""

import math

import torch
from torch import Tensor

from nemo_rl_mg.algorithms.divergence import bounded_exp, k3
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import Algorithm

LEAST_VARIANCE_PRODUCT = 1e-24  # below it, the probabilities are constant but for rounding


def correct(old_logprobs: Tensor, batch: Batch, algorithm: Algorithm) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """[R] each: importance weights, whether the token's sequence is an outlier, and metrics for `summarise`."""
    if "generator_logprobs" not in batch:
        return torch.ones_like(old_logprobs), torch.zeros_like(old_logprobs, dtype=torch.bool), {}
    generator_logprobs = batch["generator_logprobs"]
    log_ratios = old_logprobs - generator_logprobs
    errors = bounded_exp(log_ratios.abs())  # the larger probability over the smaller
    is_outlier = _in_outlier_sequence(errors, batch, algorithm)
    weights, is_out_of_bounds = importance_weights(log_ratios, batch, algorithm)

    # Each sequence adds up to 1, so that a sum over tokens counts sequences. With the lengths 1 and 3, of which the
    # second is an outlier, "sequences" is [1, ⅓, ⅓, ⅓] and "outliers" is [0, ⅓, ⅓, ⅓]. Their means are as 2 to 1.
    share_of_sequence = batch.spread(1 / batch.response_lengths.double())
    metrics = {
        "token_mult_prob_error": errors,
        "gen_kl_error": k3(-log_ratios),
        "importance_outside_share": is_out_of_bounds,
        "outliers": torch.where(is_outlier, share_of_sequence, 0),
        "sequences": share_of_sequence,
    }
    metrics |= _correlation_moments(old_logprobs, generator_logprobs)
    return weights, is_outlier, metrics


def _in_outlier_sequence(errors: Tensor, batch: Batch, algorithm: Algorithm) -> Tensor:
    """[R] -> [R]: whether the mean error of the sequence's fresh tokens is above `outlier_error`.

    A mean is above a limit when the differences from that limit add up to more than 0. That needs no count of the
    fresh tokens, which may be 0. With a limit of 2, the errors [1, 1, 5] give −1 − 1 + 3: an outlier.
    """
    limit = math.inf if algorithm.outlier_error is None else algorithm.outlier_error
    is_fresh = batch["lags"] == 0  # a stale token differs for a good reason
    excess = torch.where(is_fresh, errors - limit, 0)
    return batch.spread(batch.sum_by_sequence(excess) > 0)


def importance_weights(log_ratios: Tensor, batch: Batch, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """[R], of the old policy over the generator -> the weights [R], and which of them were outside the bounds."""
    if algorithm.importance == "none" or algorithm.old_policy == "generator":
        return torch.ones_like(log_ratios), torch.zeros_like(log_ratios)
    if algorithm.importance_level == "sequence":
        log_ratios = batch.spread(batch.sum_by_sequence(log_ratios))
    elif algorithm.importance_level == "geometric":
        log_ratios = batch.spread(batch.mean_by_sequence(log_ratios))
    weights = bounded_exp(log_ratios)
    truncated = weights.clamp(algorithm.importance_min, algorithm.importance_max)
    is_out_of_bounds = truncated != weights
    if algorithm.importance == "truncate":
        return truncated, is_out_of_bounds
    is_in_bounds = ~is_out_of_bounds
    return weights * is_in_bounds, is_out_of_bounds  # a product, so that a NaN is not hidden


def _correlation_moments(old_logprobs: Tensor, generator_logprobs: Tensor) -> dict[str, Tensor]:
    """[R] each, of the trainer's probability p and the generator's q. In float64, since a variance is a difference."""
    p = old_logprobs.double().exp()
    q = generator_logprobs.double().exp()
    return {"p": p, "q": q, "pp": p * p, "qq": q * q, "pq": p * q}


def _pearson_correlation(p: float, q: float, pp: float, qq: float, pq: float) -> float:
    """From the means of `_correlation_moments`.

    For p = [0.2, 0.6] and q = [0.5, 0.3], they are p 0.4, q 0.4, pp 0.2, qq 0.17 and pq 0.14. So the variances are
    0.04 and 0.01, the covariance is −0.02, and the correlation is −0.02 / √0.0004 = −1.
    """
    p_variance = pp - p * p
    q_variance = qq - q * q
    covariance = pq - p * q
    variance_product = p_variance * q_variance
    if variance_product > LEAST_VARIANCE_PRODUCT:
        return min(1.0, covariance / math.sqrt(variance_product))
    return 1.0


def summarise(means: dict[str, float]) -> dict[str, float]:
    """Replace the means that are only ingredients with what they make."""
    if "outliers" not in means:  # nothing was sampled
        return means
    summary = dict(means)
    moments = {name: summary.pop(name) for name in ("p", "q", "pp", "qq", "pq")}
    summary["probability_correlation"] = _pearson_correlation(**moments)
    outlier_share = summary.pop("outliers") / summary.pop("sequences")
    summary["outlier_share"] = round(outlier_share, 9)  # or rounding could lift it over `max_outlier_share`
    return summary
