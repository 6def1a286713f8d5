"""A step's batch, as the mini-batches of its updates."""

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.algorithm import SURROGATES


def minibatches(batch: Batch, recipe: Recipe, keep_idle: bool = False) -> list[Batch]:
    """Each token's weight in the mean is set first, so leaving samples out changes no denominator."""
    parts = batch.split_groups(recipe.train.updates_per_step)
    parts = [part.with_token_fields(loss_weights=loss_weights(part, recipe)) for part in parts]
    return [*map(_without_idle, parts)] if _only_advantages_matter(recipe) and not keep_idle else parts


def needs_old_pass(recipe: Recipe) -> bool:
    """A step's only update sees the old policy for itself."""
    return recipe.generates and (recipe.train.updates_per_step > 1 or not recipe.train.skip_idle_work)


def loss_weights(batch: Batch, recipe: Recipe) -> Tensor:
    counts = batch["finished"] if recipe.algorithm.mask_truncated else torch.ones(len(batch), dtype=torch.bool)
    lengths, sequences = batch.response_lengths, counts.sum()
    denominators = {
        "token_mean": lengths[counts].sum(),
        "sequence_mean": lengths * sequences,
        "fixed_length": recipe.generation.max_new_tokens * sequences,
    }
    return batch.spread(counts / denominators[recipe.algorithm.aggregation].clamp(min=1))


def _only_advantages_matter(recipe: Recipe) -> bool:
    algorithm = recipe.algorithm
    other_terms = algorithm.kl_in_loss or algorithm.entropy_coef or recipe.model.router_aux_loss_coef
    return recipe.train.skip_idle_work and algorithm.loss in SURROGATES and not other_terms


def _without_idle(batch: Batch) -> Batch:
    """One group stays even if all are idle, so that the mismatch is still watched."""
    matters = batch.sum_by_sequence((batch["advantages"] * batch["loss_weights"]).abs()) != 0
    return batch.select(matters if matters.any() else batch.groups == batch.groups[0])
