"""Changes that would make a recipe fit, and be reasonable to run."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nemo_rl_mg.commands.plan.rules import engine_objections, trainer_objections
from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.config.schema import Generation, Parallel
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.models.layout import valid_layouts
from nemo_rl_mg.resolve.defaults import TOKENS_PER_MICROBATCH, fill_in
from nemo_rl_mg.resolve.memory.engine import EngineMemory
from nemo_rl_mg.resolve.memory.plan import could_fit, make_plan
from nemo_rl_mg.resolve.memory.step import Step
from nemo_rl_mg.resolve.recipe import resolve

Overrides = list[str]
Changes = dict[str, dict[str, Any]]  # by section, and then by key

SMALL_MICROBATCH_TOKENS = 2048

RECOMPUTE: Changes = {"model": {"recompute_activations": True}}
# Each costs more time than the one before.
SAVINGS: list[Changes] = [{}, RECOMPUTE, RECOMPUTE | {"optimizer": {"on_host": True}}]
# These spare the hosts instead, and take the room on the devices.
ON_DEVICE: Changes = {"optimizer": {"on_host": False}}
NEVER_OFFLOADED: Changes = ON_DEVICE | {"generation": {"offload": False}}
HOST_SAVINGS: list[Changes] = [ON_DEVICE, RECOMPUTE | ON_DEVICE, NEVER_OFFLOADED, RECOMPUTE | NEVER_OFFLOADED]


def layouts_that_fit(recipe: Recipe, spares_hosts: bool) -> list[Overrides]:
    """`recipe` is not yet resolved."""
    with _without_warnings():  # each candidate would repeat the recipe's own
        generation = _best_engine(recipe)
        if generation is None:
            return []
        with_engine = recipe.replace(generation=generation)
        ladder = SAVINGS + HOST_SAVINGS if spares_hosts else SAVINGS
        for start in _starting_points(with_engine):
            if found := _best_for_each(start, ladder):
                return [_overrides(recipe, changed) for changed in found]
        return []


def _starting_points(recipe: Recipe) -> Iterator[Recipe]:
    """Each is tried only if no layout fits from those before it."""
    yield recipe
    # Smaller micro-batches keep fewer activations, and there are more of them to fill a pipeline.
    resolved = resolve(recipe, here=False)
    fewest_tokens = max(Step(resolved).longest_sequence, SMALL_MICROBATCH_TOKENS)
    if fewest_tokens < resolved.train.tokens_per_microbatch:
        yield _changed(recipe, {"train": {"tokens_per_microbatch": fewest_tokens}})
    # Full sharding gathers every layer for every micro-batch, and rules out a pipeline.
    yield _changed(recipe, {"parallel": {"fully_sharded": not recipe.parallel.fully_sharded}})


def _best_for_each(recipe: Recipe, ladder: list[Changes]) -> list[Recipe]:
    """For each of these savings, the recipe with the best layout that fits."""
    layouts = _reasonable_layouts(recipe)
    tried = []
    found = []
    for savings in ladder:
        with_savings = _changed(recipe, savings)
        if with_savings in tried:  # the recipe has them already
            continue
        tried.append(with_savings)
        for index, layout in enumerate(layouts):
            candidate = with_savings.replace(parallel=layout)
            if _fits(candidate):
                found.append(candidate)
                layouts = layouts[:index]  # a further saving must buy a better layout
                break
    return found


def _best_engine(recipe: Recipe) -> Generation | None:
    """The recipe's own, if that is reasonable. Or else the smallest that is, and a pipeline only as the last resort."""
    if not any(engine_objections(resolve(recipe, here=False))):
        return recipe.generation
    reasonable = []
    for generation in _engines(recipe):
        resolved = _resolve_if_valid(recipe.replace(generation=generation))
        if resolved is not None and not any(engine_objections(resolved)):
            reasonable.append((generation, _engine_cost(resolved)))
    return min(reasonable, key=lambda pair: pair[1])[0] if reasonable else None


def _engine_cost(recipe: ResolvedRecipe) -> tuple[int, ...]:
    """Of two that span nodes and are as large, the better one decodes more of a step's samples at once.

    A wide tensor group copies key-value heads and latent caches. Narrow ones copy more weights, and may get no prompt.
    """
    generation = recipe.generation
    engines = recipe.generator_devices // generation.devices_per_dp_rank
    busy_engines = min(engines, recipe.train.prompts_per_step)
    at_once = min(busy_engines * EngineMemory(recipe).sequences, Step(recipe).samples)
    is_data_parallel = generation.data_parallel > 1
    size = generation.replica_devices
    return generation.pipeline_parallel, size, is_data_parallel, -at_once, -generation.tensor_parallel


def _engines(recipe: Recipe) -> Iterator[Generation]:
    """A tensor group on one node, alone or with others: as an MoE's data-parallel ranks, or as a pipeline's stages."""
    devices = recipe.generator_devices
    shape = shape_of(recipe)
    for tensor in _divisors(devices):
        if tensor > recipe.cluster.devices_per_node:
            break
        one_group = recipe.generation.replace(tensor_parallel=tensor, pipeline_parallel=1, data_parallel=1)
        yield one_group
        for groups in _divisors(devices // tensor)[1:]:
            if shape.experts:
                yield one_group.replace(data_parallel=groups, expert_parallel=True)
            if groups <= shape.layers:
                yield one_group.replace(pipeline_parallel=groups)


def _reasonable_layouts(recipe: Recipe) -> list[Parallel]:
    """The recipe's own comes first, and then those that split the model least."""
    asked = recipe.parallel
    plain = asked.replace(virtual_pipeline=1, layers_per_stage=None)
    candidates = valid_layouts(plain, recipe.trainer_ranks, shape_of(recipe))

    # Context parallelism saves nothing until a sequence is longer than a micro-batch.
    resolved = fill_in(recipe, here=False)
    microbatch_tokens = TOKENS_PER_MICROBATCH[resolved.cluster.device]
    most_context = max(asked.context, math.ceil(Step(resolved).longest_sequence / microbatch_tokens))
    per_node = recipe.cluster.devices_per_node
    usual = [
        layout
        for layout in candidates
        if layout.expert_tensor == 1 and layout.context <= most_context and layout.tensor <= per_node
    ]
    usual.sort(key=lambda layout: _cost(layout, per_node))

    layouts = []
    for layout in [asked, *usual]:
        candidate = _resolve_if_valid(recipe.replace(parallel=layout))
        if candidate is not None and layout not in layouts and not any(trainer_objections(candidate)):
            layouts.append(layout)
    return layouts


def _cost(layout: Parallel, devices_per_node: int) -> tuple[int, ...]:
    """Experts that are shared within a node count as no split, so the more of that the better."""
    expert_nodes = math.ceil(layout.expert / devices_per_node)
    splits = layout.tensor * layout.pipeline * layout.context * expert_nodes
    return splits, layout.context, expert_nodes, layout.pipeline, -layout.expert


def _fits(recipe: Recipe) -> bool:
    try:
        resolved = resolve(recipe, here=False)
        return could_fit(resolved) and make_plan(resolved).fits
    except InputError:  # a critic takes the policy's layout, which may not suit it
        return False


def _resolve_if_valid(recipe: Recipe) -> ResolvedRecipe | None:
    try:
        return resolve(recipe, here=False)
    except InputError:
        return None


def _changed(recipe: Recipe, changes: Changes) -> Recipe:
    return recipe.replace(**{name: getattr(recipe, name).replace(**keys) for name, keys in changes.items()})


def _overrides(recipe: Recipe, changed: Recipe) -> Overrides:
    """What a user would type to get from one to the other."""
    overrides = []
    for section in ("parallel", "model", "optimizer", "train", "generation"):
        before = dict(getattr(recipe, section))
        for key, value in getattr(changed, section):
            if value != before[key]:
                overrides.append(f"{section}.{key}={json.dumps(value)}")
    return overrides


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@contextmanager
def _without_warnings() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
