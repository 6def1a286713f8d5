"""The one policy loss that every RL algorithm sets up in its own way."""

import torch
from torch import Tensor

from nemo_rl_mg import plugins
from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.algorithms.divergence import bounded_exp, estimate_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import BUILT_IN, Algorithm
from nemo_rl_mg.scores import Scores


def policy_loss(algorithm: Algorithm, scores: Scores, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """[R], and metrics of the same shape. Without `old_logprobs`, this pass is the old policy's."""
    old = batch["old_logprobs"] if "old_logprobs" in batch else scores.logprobs.detach()
    weights, is_outlier, metrics = mismatch.correct(old, batch, algorithm)
    if algorithm.old_policy == "generator":
        old = batch["generator_logprobs"]
    if algorithm.loss in BUILT_IN["loss"]:
        loss, metrics["clipped_share"] = surrogate(algorithm, scores.logprobs, old, batch)
    else:
        loss = plugins.load(algorithm.loss, "algorithm.loss")(scores, batch.with_token_fields(old_logprobs=old))
    loss = loss * weights

    metrics |= {"outside_kept_set_share": scores.outside, "kl_penalty": torch.zeros_like(old)}
    if algorithm.kl_in_reward:
        metrics["kl_penalty"] = estimate_kl(batch["old_unfiltered"], batch["reference_logprobs"], algorithm)
    if algorithm.kl_in_loss and scores.unfiltered is not None:
        metrics["kl_penalty"] = estimate_kl(scores.unfiltered, batch["reference_logprobs"], algorithm)
        loss = loss + algorithm.kl_coef * metrics["kl_penalty"]
    if scores.entropy is not None:
        metrics["entropy"] = scores.entropy
        loss = loss - algorithm.entropy_coef * scores.entropy
    return loss.masked_fill(is_outlier, 0), metrics


def surrogate(algorithm: Algorithm, logprobs: Tensor, old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss, and where clipping changed it."""
    advantages, log_ratio = batch["advantages"], logprobs - old
    if algorithm.ratio == "sequence":
        log_ratio = batch.spread(batch.mean_by_sequence(log_ratio))
    ratio = bounded_exp(log_ratio)
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.loss == "cispo":
        return -advantages * clipped.detach() * logprobs, clipped != ratio
    chosen = clipped.where(advantages * clipped < advantages * ratio, ratio)
    if algorithm.dual_clip:
        chosen = chosen.where(advantages >= 0, chosen.clamp(max=algorithm.dual_clip))
    return -advantages * chosen, chosen != ratio
