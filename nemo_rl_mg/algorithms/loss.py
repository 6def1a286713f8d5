"""The one policy loss that every algorithm sets up in its own way, and the critic's.

Each gives a value for each of the R response tokens. `updates.loss_weights` says how those make a mean.
"""

import torch
from torch import Tensor

from nemo_rl_mg import plugins
from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.algorithms.divergence import bounded_exp, estimate_kl, top_k_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import IMITATIONS, SURROGATES, Algorithm
from nemo_rl_mg.scores import CriticValues, Scores


def policy_loss(algorithm: Algorithm, scores: Scores, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """[R], and metrics of the same shape. Without `old_logprobs`, this pass is the old policy's."""
    old_logprobs = batch["old_logprobs"] if "old_logprobs" in batch else scores.logprobs.detach()
    # This comes first: it compares the trainer with the generator, whichever of them the ratio starts from.
    importance_weights, is_outlier, metrics = mismatch.correct(old_logprobs, batch, algorithm)
    if algorithm.old_policy == "generator" and "generator_logprobs" in batch:
        old_logprobs = batch["generator_logprobs"]

    if algorithm.loss in SURROGATES:
        loss, is_clipped = surrogate(algorithm, scores.logprobs, old_logprobs, batch)
        metrics["clipped_share"] = is_clipped
    elif algorithm.loss in IMITATIONS:
        loss = imitation(algorithm, scores, batch)
    else:
        custom_loss = plugins.load(algorithm.loss, "algorithm.loss")
        loss = custom_loss(scores, batch.with_token_fields(old_logprobs=old_logprobs))
    loss = loss * importance_weights
    metrics["outside_kept_set_share"] = scores.outside

    # The KL is between log-probs with temperature alone. Top-k and top-p would keep another set for each policy.
    if algorithm.kl_in_loss and scores.unfiltered is not None:
        kl = estimate_kl(scores.unfiltered, batch["reference_logprobs"], algorithm)
        loss = loss + algorithm.kl_coef * kl
    elif algorithm.kl_in_reward:  # the advantages have paid for it, so it is only reported
        kl = estimate_kl(batch["old_unfiltered"], batch["reference_logprobs"], algorithm)
    else:
        kl = torch.zeros_like(old_logprobs)
    metrics["kl_penalty"] = kl

    if scores.entropy is not None:
        metrics["entropy"] = scores.entropy
        loss = loss - algorithm.entropy_coef * scores.entropy
    return loss.masked_fill(is_outlier, 0), metrics


def surrogate(algorithm: Algorithm, logprobs: Tensor, old_logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """[R] each: the loss, and where clipping changed it."""
    advantages = batch["advantages"]
    log_ratio = logprobs - old_logprobs
    if algorithm.ratio == "sequence":
        log_ratio = batch.spread(batch.mean_by_sequence(log_ratio))
    ratio = bounded_exp(log_ratio)
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.loss == "cispo":
        return -advantages * clipped.detach() * logprobs, clipped != ratio
    # PPO takes whichever ratio gives the lower objective.
    chosen = torch.where(advantages * clipped < advantages * ratio, clipped, ratio)
    if algorithm.dual_clip:
        chosen = torch.where(advantages >= 0, chosen, chosen.clamp(max=algorithm.dual_clip))
    return -advantages * chosen, chosen != ratio


def imitation(algorithm: Algorithm, scores: Scores, batch: Batch) -> Tensor:
    """[R]: the loss for imitating the batch's own tokens, or a teacher's distribution."""
    if algorithm.loss == "likelihood":
        return -scores.logprobs
    assert scores.top_logprobs is not None
    student = scores.top_logprobs
    teacher = batch["teacher_logprobs"]
    if algorithm.distill_kl == "reverse":
        return top_k_kl(student, teacher)
    return top_k_kl(teacher, student)


def value_loss(algorithm: Algorithm, scores: CriticValues, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """[R]: PPO's clipped value loss, and metrics of the same shape."""
    clip = torch.inf if algorithm.value_clip is None else algorithm.value_clip
    old_values = batch["values"]
    clipped_values = scores.values.clamp(old_values - clip, old_values + clip)
    squared_error = (scores.values - batch["returns"]) ** 2
    clipped_squared_error = (clipped_values - batch["returns"]) ** 2
    is_clipped = clipped_squared_error > squared_error
    loss = torch.where(is_clipped, clipped_squared_error, squared_error) / 2
    return loss, {"clipped_share": is_clipped}
