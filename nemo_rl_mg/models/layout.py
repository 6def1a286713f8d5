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
    asked, ranks = recipe.parallel, recipe.trainer_ranks
    reason = next(_objections(asked, ranks, shape), None)
    if reason is None:
        return

    def distance(other: Parallel) -> tuple[float, int]:
        steps = [abs(math.log(getattr(other, size) / getattr(asked, size))) for size in SIZES]
        return round(sum(steps), 6), sum(getattr(other, size) for size in SIZES)

    best = min(valid_layouts(asked, ranks, shape), key=distance)
    changes = [
        f"parallel.{size}={getattr(best, size)}" for size in SIZES if getattr(best, size) != getattr(asked, size)
    ]
    if best.layers_per_stage != asked.layers_per_stage:
        changes.append("parallel.layers_per_stage=null")
    raise InputError(f"{reason}. The nearest valid layout has {' '.join(changes)}.")


def check_generator_layout(recipe: Recipe, shape: Shape) -> None:
    generation, devices = recipe.generation, recipe.generator_devices
    if devices % generation.replica_devices:
        raise InputError(
            f"generation.tensor_parallel × generation.data_parallel is {generation.replica_devices}, which does not "
            f"divide the generator's {devices} devices."
        )
    if not shape.experts and (generation.data_parallel > 1 or generation.expert_parallel):
        raise InputError(
            "generation.data_parallel and expert_parallel are for MoE models. Spare devices make replicas."
        )
    per_node = recipe.cluster.devices_per_node
    for key, size, first in (
        ("parallel.tensor", recipe.parallel.tensor, 0),
        ("generation.tensor_parallel", generation.tensor_parallel, recipe.devices - devices),
    ):
        if recipe.cluster.nodes > 1 and (per_node % size or first % size):
            raise InputError(f"{key} is {size}, which would split a group between nodes of {per_node} devices.")
    if (heads := shape.by_tensor.get("num_attention_heads", 0)) % generation.tensor_parallel:
        raise InputError(f"generation.tensor_parallel must divide num_attention_heads, {heads}.")


def describe(recipe: Recipe) -> str:
    sizes = {size: getattr(recipe.parallel, size) for size in SIZES} | {"data": recipe.data_parallel}
    split = "".join(f", {name} {size}" for name, size in sizes.items() if size > 1)
    split += ", fully sharded" * recipe.parallel.fully_sharded
    return f"{recipe.trainer_ranks} rank{'s' * (recipe.trainer_ranks > 1)}{split}"


def valid_layouts(asked: Parallel, ranks: int, shape: Shape) -> Iterator[Parallel]:
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    pairs = [(a, b) for a in divisors for b in divisors if ranks % (a * b) == 0]
    for (tensor, context), (expert, expert_tensor), pipeline in itertools.product(pairs, pairs, divisors):
        if ranks % (tensor * context * pipeline) or ranks % (expert * expert_tensor * pipeline):
            continue
        for virtual in range(1, min(asked.virtual_pipeline, shape.layers) + 1):
            layout = asked.replace(
                **dict(zip(SIZES, (tensor, pipeline, context, expert, expert_tensor, virtual), strict=True))
            )
            for candidate in (layout, layout.replace(layers_per_stage=None)):
                if not any(_objections(candidate, ranks, shape)):
                    yield candidate
                    break


def layers_per_stage(parallel: Parallel, layers: int) -> list[int]:
    """Spare layers go to the early stages, since the last one also holds the output layer."""
    stages = parallel.pipeline * parallel.virtual_pipeline
    return parallel.layers_per_stage or [layers // stages + (stage < layers % stages) for stage in range(stages)]


def _objections(parallel: Parallel, ranks: int, shape: Shape) -> Iterator[str]:
    trainers = {"the number of trainer ranks": ranks}
    if not shape.experts and parallel.expert * parallel.expert_tensor > 1:
        yield "parallel.expert and parallel.expert_tensor must be 1 for a model without experts"
    for keys, totals in (
        (("tensor", "pipeline", "context"), trainers),
        (("expert", "expert_tensor", "pipeline"), trainers),
        (("tensor",), shape.by_tensor),
        (("tensor", "context"), shape.by_tensor_and_context),
        (("expert",), {"the number of experts": shape.experts}),
        (("expert_tensor",), shape.by_expert_tensor),
    ):
        size = math.prod(getattr(parallel, key) for key in keys)
        for name, total in totals.items():
            if total % size:
                product = " × ".join(f"parallel.{key}" for key in keys)
                yield f"{product} is {size}, which does not divide {name}, {total}"
    if parallel.fully_sharded and parallel.tensor * parallel.pipeline * parallel.expert_tensor > 1:
        yield "parallel.fully_sharded goes only with data, context and expert parallelism"
    stages, split = parallel.pipeline * parallel.virtual_pipeline, parallel.layers_per_stage
    if parallel.virtual_pipeline > 1 and parallel.pipeline == 1:
        yield "parallel.virtual_pipeline needs parallel.pipeline above 1"
    if stages > shape.layers:
        yield f"parallel.pipeline × parallel.virtual_pipeline is {stages}, but the model has {shape.layers} layers"
    if split is not None and (len(split) != stages or sum(split) != shape.layers):
        yield f"parallel.layers_per_stage must be {stages} numbers that add up to the model's {shape.layers} layers"
