"""Estimates of a KL divergence, from the log-probs of a few tokens."""

import torch
from torch import Tensor

from nemo_rl_mg.config.algorithm import Algorithm

LARGEST_LOG_RATIO = 40.0  # keeps an exponential, and its square, finite in float32
LEAST_REMAINDER = 1e-6  # a smaller one is lost in the rounding of a sum of probabilities


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()


def k1(log_ratio: Tensor) -> Tensor:
    return log_ratio


def k2(log_ratio: Tensor) -> Tensor:
    return log_ratio**2 / 2


def k3(log_ratio: Tensor) -> Tensor:
    """exp(−d) + d − 1. `expm1` keeps the digits of a small d."""
    return (-log_ratio).clamp(max=LARGEST_LOG_RATIO).expm1() + log_ratio


# Each estimates KL(p, q) from log p − log q, at a token that was sampled from p.
ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3}


def estimate_kl(logprobs: Tensor, reference: Tensor, algorithm: Algorithm) -> Tensor:
    """[R] each -> [R]"""
    log_ratio = logprobs - reference
    if algorithm.kl_input_clamp:
        log_ratio = log_ratio.clamp(-algorithm.kl_input_clamp, algorithm.kl_input_clamp)
    estimate = ESTIMATORS[algorithm.kl_estimator](log_ratio)
    if algorithm.kl_gradient == "score_function":
        one_with_gradient = (log_ratio - log_ratio.detach()).exp()  # 1, with the log-prob's gradient
        estimate = estimate * one_with_gradient
    if algorithm.kl_output_clamp:
        estimate = estimate.clamp(-algorithm.kl_output_clamp, algorithm.kl_output_clamp)
    return estimate


def top_k_kl(p: Tensor, q: Tensor) -> Tensor:
    """[R, k] log-probs of the same tokens -> [R]. The others count as one, so it is at most the whole KL(p, q)."""
    p = _with_remainder(p)
    q = _with_remainder(q)
    return (p.exp() * (p - q)).sum(1)


def _with_remainder(logprobs: Tensor) -> Tensor:
    """[R, k] -> [R, k + 1]. The last column stands for all the other tokens."""
    remainder = 1 - logprobs.exp().sum(1, keepdim=True)
    log_remainder = remainder.clamp(min=LEAST_REMAINDER).log()
    return torch.cat([logprobs, log_remainder], 1)
