"""Scores most of a step's samples while dedicated engines finish the last ones, when the trainer would be idle."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch, Field, Stretches
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.rollout.samples import Sample, to_batch
from nemo_rl_mg.trainer.models import Models

# Of a step's groups. Lengths have a heavy tail, so the others take much of the time, and one pass serves all these.
EARLY_SHARE = 0.75


@dataclass(frozen=True)
class EarlyScores:
    groups: Tensor  # of each sequence that was scored
    fields: dict[str, Field]


def scores_early(recipe: ResolvedRecipe) -> bool:
    """With a staleness the trainer already works while the engines do, and beside colocated engines it can't."""
    if recipe.generation.is_colocated or recipe.train.max_staleness:
        return False
    if recipe.train.score_early == "auto":
        return recipe.cluster.device == "cuda"  # on a CPU, the engines and the trainer share the cores
    return recipe.train.score_early


def score_ended(models: Models, samples: list[Sample], version: int) -> EarlyScores | None:
    """`samples` are whole groups, in the step's order."""
    usable = [sample for sample in samples if sample.reward is not None or not models.policy.recipe.has_rewards]
    if not usable:
        return None
    batch = to_batch(usable, version)
    return EarlyScores(batch.groups, models.fields(batch))


def score_the_rest(models: Models, batch: Batch, early: EarlyScores | None) -> Batch:
    """The step's whole batch, with the fields of `Models.fields`."""
    if early is None:
        return batch.with_token_fields(**models.fields(batch))
    is_early = torch.isin(batch.groups, early.groups)
    if is_early.all():
        return batch.with_token_fields(**early.fields)
    late = models.fields(batch.select(~is_early))
    fields = {name: _interleave(batch, is_early, early.fields[name], late[name]) for name in late}
    return batch.with_token_fields(**fields)


def _interleave(batch: Batch, is_early: Tensor, early: Field, late: Field) -> Field:
    if isinstance(early, Stretches):
        assert isinstance(late, Stretches)
        sources = {True: iter(early.by_sequence), False: iter(late.by_sequence)}
        return Stretches.of([next(sources[one]) for one in is_early.tolist()], early.dtype.type)
    assert isinstance(late, Tensor)
    is_early_token = batch.spread(is_early)
    values = early.new_empty(batch.response_tokens)
    values[is_early_token] = early
    values[~is_early_token] = late
    return values
