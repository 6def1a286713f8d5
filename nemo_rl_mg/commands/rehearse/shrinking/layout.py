"""A recipe's parallel sizes, on a few ranks."""

from typing import NamedTuple

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.models.layout import SIZES

# Where there are too few devices for two ranks of every kind, these go back to 1, one entry after another.
GIVEN_UP_IN_ORDER = (("expert_tensor",), ("context",), ("pipeline", "virtual_pipeline"), ("expert",), ("tensor",))


class SmallLayout(NamedTuple):
    parallel: Parallel
    ranks: int


def small_layout(recipe: Recipe, most_ranks: int) -> SmallLayout:
    """Each size above 1 becomes 2, and so does data parallelism, as far as `most_ranks` allows."""
    sizes = {size: min(getattr(recipe.parallel, size), 2) for size in SIZES}
    parallel = recipe.parallel.replace(**sizes, layers_per_stage=None)
    for given_up in GIVEN_UP_IN_ORDER:
        if _fewest_ranks(parallel) > most_ranks:
            parallel = parallel.replace(**dict.fromkeys(given_up, 1))

    ranks = _fewest_ranks(parallel)
    two_replicas = 2 * _model_parallel_ranks(parallel)
    if recipe.data_parallel > 1 and two_replicas <= most_ranks:
        ranks = max(ranks, two_replicas)
    return SmallLayout(parallel, ranks)


def lost_parallelism(recipe: Recipe, parallel: Parallel, ranks: int) -> list[str]:
    """The kinds that the recipe has, and `parallel` on so many ranks has not."""
    lost = []
    if recipe.data_parallel > 1 and ranks == _model_parallel_ranks(parallel):
        lost.append("data parallelism")
    for size in SIZES:
        if getattr(recipe.parallel, size) > 1 and getattr(parallel, size) == 1:
            lost.append(f"parallel.{size}")
    return lost


def _model_parallel_ranks(parallel: Parallel) -> int:
    return parallel.tensor * parallel.pipeline * parallel.context


def _fewest_ranks(parallel: Parallel) -> int:
    """The experts and the other layers each share the same ranks of a stage, in their own way.

    With tensor 2, expert 2, expert_tensor 2 and pipeline 2, a stage takes max(2, 2 × 2) ranks, and so both take 8.
    """
    dense_ranks = parallel.tensor * parallel.context
    expert_ranks = parallel.expert * parallel.expert_tensor
    return parallel.pipeline * max(dense_ranks, expert_ranks)
