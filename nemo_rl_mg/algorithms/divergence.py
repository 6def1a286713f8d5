"""Estimates of a KL divergence, from the log-probs of a few tokens."""

import torch
from torch import Tensor

from nemo_rl_mg.config.algorithm import Algorithm

LARGEST_LOG_RATIO = 40.0  # keeps an exponential, and its square, finite in float32
LEAST_REMAINDER = 1e-6  # a smaller one is lost in the rounding of a sum of probabilities


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()


def k3(difference: Tensor) -> Tensor:
    return (-difference).clamp(max=LARGEST_LOG_RATIO).expm1() + difference


ESTIMATORS = {"k1": lambda difference: difference, "k2": lambda difference: difference**2 / 2, "k3": k3}


def estimate_kl(logprobs: Tensor, reference: Tensor, algorithm: Algorithm) -> Tensor:
    difference = logprobs - reference
    if bound := algorithm.kl_input_clamp:
        difference = difference.clamp(-bound, bound)
    estimate = ESTIMATORS[algorithm.kl_estimator](difference)
    if algorithm.kl_gradient == "score_function":
        estimate = estimate * (difference - difference.detach()).exp()  # 1, with the log-prob's gradient
    if bound := algorithm.kl_output_clamp:
        estimate = estimate.clamp(-bound, bound)
    return estimate


def top_k_kl(p: Tensor, q: Tensor) -> Tensor:
    """[R, k] log-probs of the same tokens -> [R]. The others count as one, so it is at most the whole KL(p, q)."""
    rests = ((1 - one.exp().sum(1, keepdim=True)).clamp(min=LEAST_REMAINDER).log() for one in (p, q))
    p, q = (torch.cat(parts, 1) for parts in zip((p, q), rests, strict=True))
    return (p.exp() * (p - q)).sum(1)
