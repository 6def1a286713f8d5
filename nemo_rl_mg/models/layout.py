"""Which parallel layouts a model and a cluster allow."""

import itertools
import math
from collections.abc import Iterator

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.shape import Shape

SIZES = ("tensor", "pipeline", "context", "expert", "expert_tensor", "virtual_pipeline")


def check_layout(recipe: Recipe, shape: Shape) -> None:
    """Refuse an impossible layout, with the reason and the nearest valid one."""
    asked = recipe.parallel
    reason = next(_objections(asked, recipe.trainer_ranks, shape), None)
    if reason is None:
        return
    layouts = valid_layouts(asked, recipe.trainer_ranks, shape)
    nearest = min(layouts, key=lambda layout: _distance(asked, layout))
    changes = size_overrides(asked, nearest)
    if nearest.layers_per_stage != asked.layers_per_stage:
        changes.append("parallel.layers_per_stage=null")
    raise InputError(f"{reason}. The nearest valid layout has {' '.join(changes)}.")


def describe(recipe: Recipe) -> str:
    """Such as "8 ranks, tensor 2, data 4"."""
    ranks = recipe.trainer_ranks
    words = [f"{ranks} ranks" if ranks > 1 else f"{ranks} rank"]
    sizes = {name: getattr(recipe.parallel, name) for name in SIZES}
    sizes["data"] = recipe.data_parallel
    words += [f"{name} {size}" for name, size in sizes.items() if size > 1]
    if recipe.parallel.fully_sharded:
        words.append("fully sharded")
    return ", ".join(words)


def size_overrides(asked: Parallel, layout: Parallel) -> list[str]:
    """What a user would type to get this layout's sizes."""
    changed = [name for name in SIZES if getattr(layout, name) != getattr(asked, name)]
    return [f"parallel.{name}={getattr(layout, name)}" for name in changed]


def valid_layouts(asked: Parallel, ranks: int, shape: Shape) -> Iterator[Parallel]:
    """Each keeps the `layers_per_stage` that was asked for if it can, and has no more virtual stages."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    pairs = [(a, b) for a, b in itertools.product(divisors, divisors) if ranks % (a * b) == 0]
    most_virtual_stages = min(asked.virtual_pipeline, shape.layers)
    for (tensor, context), (expert, expert_tensor), pipeline in itertools.product(pairs, pairs, divisors):
        # `_objections` would refuse these too, but making a layout of each is slow.
        if ranks % (tensor * context * pipeline) or ranks % (expert * expert_tensor * pipeline):
            continue
        for virtual_pipeline in range(1, most_virtual_stages + 1):
            layout = asked.replace(
                tensor=tensor,
                pipeline=pipeline,
                context=context,
                expert=expert,
                expert_tensor=expert_tensor,
                virtual_pipeline=virtual_pipeline,
            )
            with_even_stages = layout.replace(layers_per_stage=None)
            if not any(_objections(layout, ranks, shape)):
                yield layout
            elif not any(_objections(with_even_stages, ranks, shape)):
                yield with_even_stages


def layers_per_stage(parallel: Parallel, layers: int) -> list[int]:
    """Spare layers go to the early stages, since the last one also holds the output layer.

    10 layers in 4 stages are [3, 3, 2, 2].
    """
    if parallel.layers_per_stage:
        return parallel.layers_per_stage
    stages = parallel.pipeline * parallel.virtual_pipeline
    each, spare = divmod(layers, stages)
    return [each + 1 if stage < spare else each for stage in range(stages)]


def _distance(asked: Parallel, layout: Parallel) -> tuple[float, int]:
    """Doubling a size is as far as halving it. Of two layouts that are as far, the one that splits less is nearer."""
    log_ratios = [abs(math.log(getattr(layout, name) / getattr(asked, name))) for name in SIZES]
    distance = round(sum(log_ratios), 6)  # so that no rounding error breaks a tie
    return distance, sum(getattr(layout, name) for name in SIZES)


def _objections(parallel: Parallel, ranks: int, shape: Shape) -> Iterator[str]:
    """Each reason why the layout is impossible."""
    if not shape.experts and parallel.expert * parallel.expert_tensor > 1:
        yield "parallel.expert and parallel.expert_tensor must be 1 for a model without experts"

    trainer_ranks = {"the number of trainer ranks": ranks}
    yield from _unless_it_divides(parallel, ["tensor", "pipeline", "context"], trainer_ranks)
    yield from _unless_it_divides(parallel, ["expert", "expert_tensor", "pipeline"], trainer_ranks)
    yield from _unless_it_divides(parallel, ["tensor"], shape.by_tensor)
    yield from _unless_it_divides(parallel, ["tensor", "context"], shape.by_tensor_and_context)
    yield from _unless_it_divides(parallel, ["expert"], {"the number of experts": shape.experts})
    yield from _unless_it_divides(parallel, ["expert_tensor"], shape.by_expert_tensor)

    if parallel.fully_sharded and parallel.pipeline > 1:
        yield "parallel.fully_sharded does not go with pipeline parallelism"
    if parallel.virtual_pipeline > 1 and parallel.pipeline == 1:
        yield "parallel.virtual_pipeline needs parallel.pipeline above 1"
    stages = parallel.pipeline * parallel.virtual_pipeline
    if stages > shape.layers:
        yield f"parallel.pipeline × parallel.virtual_pipeline is {stages}, but the model has {shape.layers} layers"
    counts = parallel.layers_per_stage
    if counts is not None and (len(counts) != stages or sum(counts) != shape.layers):
        yield f"parallel.layers_per_stage must be {stages} numbers that add up to the model's {shape.layers} layers"


def _unless_it_divides(parallel: Parallel, keys: list[str], totals: dict[str, int]) -> Iterator[str]:
    """An objection for each total that the product of these sizes does not divide."""
    size = math.prod(getattr(parallel, key) for key in keys)
    for name, total in totals.items():
        if total % size:
            product = " × ".join(f"parallel.{key}" for key in keys)
            yield f"{product} is {size}, which does not divide {name}, {total}"
