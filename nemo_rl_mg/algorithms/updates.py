"""A step's batch, as the mini-batches of its updates."""

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.algorithm import SURROGATES


def minibatches(batch: Batch, recipe: ResolvedRecipe, keep_idle: bool = False) -> list[Batch]:
    """A sample is idle if it adds nothing to the gradient, as when its whole group got the same reward."""
    drops_idle = _only_advantages_matter(recipe) and not keep_idle
    result = []
    for minibatch in batch.split_groups(recipe.train.updates_per_step):
        # Each token's weight in the mean is set first, so leaving samples out changes no denominator.
        minibatch = minibatch.with_token_fields(loss_weights=loss_weights(minibatch.by_episode(), recipe))
        if drops_idle:
            minibatch = _without_idle(minibatch)
        result.append(minibatch)
    return result


def needs_old_pass(recipe: ResolvedRecipe) -> bool:
    """Whether the old policy's log-probs take a forward pass. A step's only update sees the old policy for itself."""
    if not recipe.generates:
        return False
    return recipe.train.updates_per_step > 1 or not recipe.train.skip_idle_work


def loss_weights(batch: Batch, recipe: ResolvedRecipe) -> Tensor:
    """[R]: the update's loss is the sum of each token's loss times this, however micro-batches and ranks share them.

    With responses of 1 and 4 tokens, and `max_new_tokens` 10, a token of each weighs:

        token_mean      1/5    1/5
        sequence_mean   1/2    1/8
        fixed_length    1/20   1/20
    """
    algorithm = recipe.algorithm
    is_counted = batch["finished"] if algorithm.mask_truncated else torch.ones(len(batch), dtype=torch.bool)
    sequences = is_counted.sum()
    if algorithm.aggregation == "token_mean":
        denominator = batch.response_lengths[is_counted].sum()
    elif algorithm.aggregation == "sequence_mean":
        denominator = batch.response_lengths * sequences
    else:
        denominator = recipe.generation.max_new_tokens * sequences
    numerator = torch.where(is_counted, 1, 0)
    return batch.spread(numerator / denominator.clamp(min=1))


def _only_advantages_matter(recipe: ResolvedRecipe) -> bool:
    algorithm = recipe.algorithm
    other_coefficients = (algorithm.kl_in_loss, algorithm.entropy_coef, recipe.model.router_aux_loss_coef)
    return recipe.train.skip_idle_work and algorithm.loss in SURROGATES and not any(other_coefficients)


def _without_idle(batch: Batch) -> Batch:
    weighted_advantages = batch["advantages"] * batch["loss_weights"]
    has_gradient = batch.sum_by_sequence(weighted_advantages.abs()) != 0
    if has_gradient.any():
        return batch.select(has_gradient)
    # One group stays even if all are idle, so that the mismatch is still watched.
    return batch.select(batch.groups == batch.groups[0])
