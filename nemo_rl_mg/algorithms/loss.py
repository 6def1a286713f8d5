"""The one policy loss that every algorithm sets up in its own way, and the critic's."""

import torch
from torch import Tensor

from nemo_rl_mg import plugins
from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.algorithms.divergence import bounded_exp, estimate_kl, top_k_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import IMITATIONS, SURROGATES, Algorithm
from nemo_rl_mg.scores import Scores


def policy_loss(algorithm: Algorithm, scores: Scores, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """[R], and metrics of the same shape. Without `old_logprobs`, this pass is the old policy's."""
    old = batch["old_logprobs"] if "old_logprobs" in batch else scores.logprobs.detach()
    weights, is_outlier, metrics = mismatch.correct(old, batch, algorithm)
    if algorithm.old_policy == "generator" and "generator_logprobs" in batch:
        old = batch["generator_logprobs"]
    if algorithm.loss in SURROGATES:
        loss, metrics["clipped_share"] = surrogate(algorithm, scores.logprobs, old, batch)
    elif algorithm.loss in IMITATIONS:
        loss = imitation(algorithm, scores, batch)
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


def imitation(algorithm: Algorithm, scores: Scores, batch: Batch) -> Tensor:
    """Of the batch's own tokens, or of a teacher's distribution."""
    if algorithm.loss == "likelihood":
        return -scores.logprobs
    assert scores.top_logprobs is not None
    pair = scores.top_logprobs, batch["teacher_logprobs"]
    return top_k_kl(*pair) if algorithm.distill_kl == "reverse" else top_k_kl(*reversed(pair))


def value_loss(algorithm: Algorithm, scores: Scores, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    bound, old = algorithm.value_clip or torch.inf, batch["values"]
    plain, clipped = (
        (one - batch["returns"]) ** 2 for one in (scores.values, scores.values.clamp(old - bound, old + bound))
    )
    return clipped.where(clipped > plain, plain) / 2, {"clipped_share": clipped > plain}
