"""From a batch's rewards to an advantage for each response token.

As in `Batch`, there are S sequences and R response tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg import plugins
from nemo_rl_mg.algorithms.divergence import estimate_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.errors import InputError

EPSILON = 1e-6
RELATIVE_ROUNDING = 1e-6  # about ten steps of float32, in which many rewards are computed
LARGEST_ROUNDING = 1e-3  # so that very large rewards may still differ by 1


def with_advantages(batch: Batch, recipe: ResolvedRecipe) -> Batch:
    """With a critic's `values`, it also adds the `returns` that the critic learns."""
    if recipe.algorithm.advantage == "none":
        return batch
    return batch.with_token_fields(**_estimate(batch.by_episode(), recipe))


def _estimate(batch: Batch, recipe: ResolvedRecipe) -> dict[str, Tensor]:
    """[R] each. Each sequence of this batch is a whole episode."""
    algorithm = recipe.algorithm
    fields = {}
    rewards = batch["rewards"].double() - overlong_penalties(batch, recipe)

    # An estimator by token pays the KL penalty at each token. One by sequence pays its sum, out of the reward.
    if algorithm.kl_in_reward:
        kl = estimate_kl(batch["old_unfiltered"], batch["reference_logprobs"], algorithm)
        kl_penalties = algorithm.kl_coef * kl
        sequence_rewards = rewards - batch.sum_by_sequence(kl_penalties.double())
    else:
        kl_penalties = torch.zeros(())
        sequence_rewards = rewards

    if algorithm.advantage == "group":
        by_sequence = group_advantages(sequence_rewards, batch.groups, algorithm)
        advantages = batch.spread(by_sequence.float())
    elif algorithm.advantage == "return":
        token_rewards = at_last_token(rewards, batch) - kl_penalties
        returns = discounted_sums(token_rewards, batch, algorithm.discount)
        advantages = whiten(returns)
    elif algorithm.advantage == "gae":
        token_rewards = at_last_token(rewards, batch) - kl_penalties
        advantages = generalised_advantages(token_rewards, batch, algorithm)
        # Before whitening, since the critic learns in the rewards' own scale.
        fields["returns"] = advantages.float() + batch["values"]
        advantages = whiten(advantages)
    else:
        penalised = batch.with_sequence_fields(rewards=sequence_rewards.float())
        advantages = _custom_advantages(algorithm.advantage, penalised)
    return fields | {"advantages": advantages.float()}


def overlong_penalties(batch: Batch, recipe: ResolvedRecipe) -> Tensor | float:
    """[S]: DAPO's soft overlong punishment.

    With `max_new_tokens` 10 and a share of 0.2, the buffer is 2 tokens: lengths 8, 9 and 10 pay 0, half and all of it.
    """
    if not recipe.algorithm.overlong_share:
        return 0.0
    if "used_share" in batch:  # an agent's limit is for each call, and a data source may have its own
        used_share = batch["used_share"]
    else:
        used_share = batch.response_lengths.double() / recipe.generation.max_new_tokens
    buffer_used = (1 - (1 - used_share) / recipe.algorithm.overlong_share).clamp(0, 1)
    return recipe.algorithm.overlong_penalty * buffer_used


def group_advantages(rewards: Tensor, groups: Tensor, algorithm: Algorithm) -> Tensor:
    """[S] -> [S]: GRPO's advantage, or RLOO's with `leave_one_out`."""
    mean, std = group_baselines(rewards, groups, algorithm.leave_one_out)
    centred = rewards - mean
    noise = rounding(_group_maxima(rewards.abs(), groups))
    agrees = std <= noise
    centred = centred.where(~agrees | (centred.abs() > noise), 0)
    if not algorithm.divide_by_std:
        return centred
    # Left out of a group whose others all agree, a sample has no deviation but may differ from the mean.
    # Dividing by EPSILON would multiply that difference by a million.
    return centred / torch.where(agrees, 1, std + EPSILON)


def rounding(largest: Tensor) -> Tensor:
    """How far rewards up to this size may differ and still count as equal, as 0.1 + 0.6 and 0.7 do."""
    return (RELATIVE_ROUNDING * largest).clamp(max=LARGEST_ROUNDING)


def are_equal(rewards: Sequence[float]) -> bool:
    """But for rounding."""
    if not rewards:
        return True
    values = torch.tensor(rewards, dtype=torch.float64)
    return bool(values.max() - values.min() <= rounding(values.abs().max()))


def _group_maxima(values: Tensor, groups: Tensor) -> Tensor:
    """[S] -> [S], of values that are not negative."""
    names, group_of_sample = groups.unique(return_inverse=True)
    maxima = values.new_zeros(len(names)).scatter_reduce_(0, group_of_sample, values, "amax")
    return maxima[group_of_sample]


def group_baselines(rewards: Tensor, groups: Tensor, leave_one_out: bool) -> tuple[Tensor, Tensor]:
    """[S] each: the mean and Bessel-corrected standard deviation. A sample with no others is its own baseline.

    Rewards are measured from their group's median, so that equal ones give a deviation of exactly 0.
    A group with the rewards 1, 0 and 3 has the median 1, and so the offsets 0, −1 and 2:

                          count   sum   sum of squares   mean      variance
        all three           3      1          5          1 + 1/3   (5 − 1 × 1/3) / 2
        without the 3       2     −1          1          1 − 1/2   (1 − 1 × 1/2) / 1
    """
    _, group_of_sample, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    median = _group_medians(rewards, group_of_sample, group_sizes)[group_of_sample]
    offsets = rewards - median

    own_moments = torch.stack([torch.ones_like(offsets), offsets, offsets**2])
    moments_by_group = own_moments.new_zeros(3, len(group_sizes))
    moments_by_group.index_add_(1, group_of_sample, own_moments)
    moments = moments_by_group[:, group_of_sample]
    if leave_one_out:
        moments = moments - own_moments
    count, offset_sum, square_sum = moments

    mean_offset = offset_sum / count.clamp(min=1)
    squared_deviations = (square_sum - offset_sum * mean_offset).clamp(min=0)  # rounding may take it below 0
    variance = squared_deviations / (count - 1).clamp(min=1)
    return median + mean_offset, variance.sqrt()


def _group_medians(rewards: Tensor, group_of_sample: Tensor, group_sizes: Tensor) -> Tensor:
    """[S] -> [groups]. Of two middle rewards it takes the higher, so that a median is always one of the rewards.

    rewards           1  0  5  3  0
    group_of_sample   0  0  1  0  1
    sorted_rewards    0  1  3 | 0  5    the groups start at 0 and 3, and their middles are at 1 and 4
    """
    by_reward = rewards.argsort()
    then_by_group = group_of_sample[by_reward].argsort(stable=True)  # stable, so that each group stays sorted
    sorted_rewards = rewards[by_reward[then_by_group]]
    group_starts = group_sizes.cumsum(0) - group_sizes
    return sorted_rewards[group_starts + group_sizes // 2]


def generalised_advantages(rewards: Tensor, batch: Batch, algorithm: Algorithm) -> Tensor:
    """[R] -> [R]: GAE. A response's end has the value 0, even where it was cut off.

    Two responses with the values [a, b, c] and [d, e] have the next values [b, c, 0] and [e, 0].
    """
    values = batch["values"].double()
    sequences = batch.sequence_of_token
    has_next = sequences[1:] == sequences[:-1]
    next_values = F.pad(values[1:] * has_next, (0, 1))
    td_errors = rewards + algorithm.discount * next_values - values
    return discounted_sums(td_errors, batch, algorithm.discount * algorithm.gae_lambda)


def at_last_token(values: Tensor, batch: Batch) -> Tensor:
    """[S] -> [R], with zeros on the other tokens."""
    last_tokens = batch.response_lengths.cumsum(0) - 1
    # An empty response points at the last token of the one before it, and must add nothing there.
    has_tokens = batch.response_lengths > 0
    return values.new_zeros(batch.response_tokens).index_add_(0, last_tokens, values * has_tokens)


def discounted_sums(values: Tensor, batch: Batch, discount: float) -> Tensor:
    """[R] -> [R]: each token's value and the later ones of its sequence.

    Each round doubles how far the sums reach, so 32,768 tokens take 15 rounds. For [a, b, c, d] and a discount of g:

        reach 1   a                     b                c         d
        reach 2   a + gb                b + gc           c + gd    d
        reach 4   a + gb + g²(c + gd)   b + gc + g²d     c + gd    d
    """
    sums = values.clone()
    sequences = batch.sequence_of_token
    reach = 1
    while reach < batch.response_lengths.max():
        later_sums = discount**reach * sums[reach:]
        is_same_sequence = sequences[reach:] == sequences[:-reach]
        later_sums *= is_same_sequence
        sums[:-reach] += later_sums
        reach *= 2
    return sums


def whiten(values: Tensor) -> Tensor:
    """To a mean of 0 and a standard deviation of 1. Values that differ only by rounding all give 0."""
    offsets = values - values.median()  # which keeps the digits in which large values differ
    if offsets.abs().max() <= rounding(values.abs().max()):
        return torch.zeros_like(values)
    return (offsets - offsets.mean()) / (offsets.std() + EPSILON)


def _custom_advantages(reference: str, batch: Batch) -> Tensor:
    """[R], from the user's function, which may give [S] or [R]."""
    estimator = plugins.load(reference, "algorithm.advantage")
    advantages = torch.as_tensor(estimator(batch))
    is_by_token = advantages.shape == batch.sequence_of_token.shape
    is_by_sequence = advantages.shape == batch.lengths.shape
    if not (is_by_token or is_by_sequence) or not advantages.isfinite().all():
        raise InputError(
            f"algorithm.advantage must give a finite value for each of the {len(batch)} sequences or the "
            f"{batch.response_tokens} response tokens. It gave {advantages}."
        )
    return advantages if is_by_token else batch.spread(advantages)
