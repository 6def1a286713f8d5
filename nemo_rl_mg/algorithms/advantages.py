"""From a batch's rewards to an advantage for each response token."""

import torch
from torch import Tensor

from nemo_rl_mg import plugins
from nemo_rl_mg.algorithms.divergence import estimate_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.errors import InputError

EPSILON = 1e-6


def with_advantages(batch: Batch, recipe: Recipe) -> Batch:
    """With a critic's `values`, it also adds the `returns` that the critic learns."""
    algorithm = recipe.algorithm
    if algorithm.advantage == "none":
        return batch
    rewards = batch["rewards"].double() - overlong_penalties(batch, recipe)
    costs, totals = torch.zeros(()), rewards
    if algorithm.kl_in_reward:
        costs = algorithm.kl_coef * estimate_kl(batch["old_unfiltered"], batch["reference_logprobs"], algorithm)
        totals = rewards - batch.sum_by_sequence(costs.double())

    if algorithm.advantage == "group":
        mean, std = group_baselines(totals, batch.groups, algorithm.leave_one_out)
        scale = (std + EPSILON).where(std > 0, 1) if algorithm.divide_by_std else 1
        advantages = batch.spread(((totals - mean) / scale).float())
    elif algorithm.advantage == "return":
        advantages = whiten(discounted_sums(at_last_token(rewards, batch) - costs, batch, algorithm.discount))
    elif algorithm.advantage == "gae":
        advantages = generalised_advantages(at_last_token(rewards, batch) - costs, batch, algorithm)
        batch, advantages = batch.with_token_fields(returns=advantages.float() + batch["values"]), whiten(advantages)
    else:
        advantages = _from_user(algorithm.advantage, batch.with_sequence_fields(rewards=totals.float()))
    return batch.with_token_fields(advantages=advantages.float())


def overlong_penalties(batch: Batch, recipe: Recipe) -> Tensor | float:
    longest = recipe.generation.max_new_tokens
    if not (buffer := recipe.algorithm.overlong_share * longest):
        return 0.0
    return recipe.algorithm.overlong_penalty * (1 - (longest - batch.response_lengths.double()) / buffer).clamp(0, 1)


def group_baselines(rewards: Tensor, groups: Tensor, leave_one_out: bool) -> tuple[Tensor, Tensor]:
    """[S] each: the mean and Bessel-corrected standard deviation. A sample with no others is its own baseline.

    Rewards are measured from their group's median, so that equal ones give a deviation of exactly 0.
    """
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
    by_reward = rewards.argsort()
    ordered = rewards[by_reward[group[by_reward].argsort(stable=True)]]
    median = ordered[sizes.cumsum(0) - sizes + sizes // 2][group]
    offsets = rewards - median
    moments = torch.stack([torch.ones_like(offsets), offsets, offsets**2])
    totals = moments.new_zeros(3, len(sizes)).index_add_(1, group, moments)[:, group]
    count, total, squares = totals - moments if leave_one_out else totals
    mean = total / count.clamp(min=1)
    variance = (squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)
    return median + mean, variance.sqrt()


def generalised_advantages(rewards: Tensor, batch: Batch, algorithm: Algorithm) -> Tensor:
    """[R] -> [R]. A response's end has the value 0, even where it was cut off."""
    values, sequences = batch["values"].double(), batch.sequence_of_token
    following = torch.nn.functional.pad(values[1:] * (sequences[1:] == sequences[:-1]), (0, 1))
    errors = rewards + algorithm.discount * following - values
    return discounted_sums(errors, batch, algorithm.discount * algorithm.gae_lambda)


def at_last_token(values: Tensor, batch: Batch) -> Tensor:
    """[S] -> [R], with zeros on the other tokens."""
    ends = batch.response_lengths.cumsum(0) - 1
    return values.new_zeros(batch.response_tokens).index_add_(0, ends, values * (batch.response_lengths > 0))


def discounted_sums(values: Tensor, batch: Batch, discount: float) -> Tensor:
    """[R] -> [R]: each token's value and the later ones of its sequence. Each round doubles how far the sums reach."""
    sums, sequences, reach = values.clone(), batch.sequence_of_token, 1
    while reach < batch.response_lengths.max():
        sums[:-reach] += discount**reach * sums[reach:] * (sequences[reach:] == sequences[:-reach])
        reach *= 2
    return sums


def whiten(values: Tensor) -> Tensor:
    offsets = values - values.median()
    return (offsets - offsets.mean()) / (offsets.std().nan_to_num() + EPSILON)


def _from_user(reference: str, batch: Batch) -> Tensor:
    values = torch.as_tensor(plugins.load(reference, "algorithm.advantage")(batch))
    if values.shape not in (batch.lengths.shape, batch.sequence_of_token.shape) or not values.isfinite().all():
        raise InputError(
            f"algorithm.advantage must give a finite value for each of the {len(batch)} sequences or the "
            f"{batch.response_tokens} response tokens. It gave {values}."
        )
    return values if values.shape == batch.sequence_of_token.shape else batch.spread(values)
