"""Changes that would make a recipe fit."""

from collections.abc import Iterator

from nemo_rl_mg.config import Recipe, load_recipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import shape_of
from nemo_rl_mg.models.layout import size_overrides, valid_layouts
from nemo_rl_mg.resolve.memory.plan import Plan, make_plan
from nemo_rl_mg.resolve.recipe import resolve

Overrides = list[str]

# Each costs more time than the one before.
SAVINGS: list[Overrides] = [
    [],
    ["model.recompute_activations=true"],
    ["model.recompute_activations=true", "optimizer.on_host=true"],
]


def layouts_that_fit(recipe: Recipe) -> list[Overrides]:
    """For each of the savings, the layout that splits the model least. `recipe` is not yet resolved."""
    engine = _engine_that_fits(recipe)
    if engine is None:
        return []
    layouts = list(_layouts(recipe))
    suggested_layouts = []
    suggestions = []
    for savings in SAVINGS:
        layout = _first_that_fits(recipe, layouts, savings + engine)
        if layout is not None and layout not in suggested_layouts:  # or it fits with fewer savings too
            suggested_layouts.append(layout)
            suggestions.append(layout + savings + engine)
    return suggestions


def _engine_that_fits(recipe: Recipe) -> Overrides | None:
    """The recipe's own engine, or else the smallest on one node, with room for a sequence."""
    candidates: list[Overrides] = [[]]
    tensor_parallel = 1
    while tensor_parallel <= recipe.cluster.devices_per_node:
        candidates.append([f"generation.tensor_parallel={tensor_parallel}"])
        tensor_parallel *= 2
    for overrides in candidates:
        plan = _plan_if_valid(recipe, overrides)
        if plan is not None and plan.sequences > 0:
            return overrides
    return None


def _first_that_fits(recipe: Recipe, layouts: list[Overrides], other_changes: Overrides) -> Overrides | None:
    for layout in layouts:
        plan = _plan_if_valid(recipe, layout + other_changes)
        if plan is not None and plan.fits:
            return layout
    return None


def _layouts(recipe: Recipe) -> Iterator[Overrides]:
    """Those worth suggesting, from the one that splits the model least."""
    asked = recipe.parallel
    plain = asked.replace(virtual_pipeline=1, layers_per_stage=None, fully_sharded=False)
    for layout in sorted(valid_layouts(plain, recipe.trainer_ranks, shape_of(recipe)), key=_cost):
        is_usual = layout.expert_tensor == 1 and layout.context in (1, asked.context)
        if not is_usual or layout.tensor > recipe.cluster.devices_per_node:
            continue
        overrides = size_overrides(asked, layout)
        if asked.layers_per_stage:
            overrides.append("parallel.layers_per_stage=null")
        if asked.fully_sharded and layout.tensor * layout.pipeline > 1:
            overrides.append("parallel.fully_sharded=false")
        yield overrides


def _cost(layout: Parallel) -> tuple[int, ...]:
    return layout.context, layout.tensor * layout.pipeline, layout.pipeline, layout.expert


def _plan_if_valid(recipe: Recipe, overrides: Overrides) -> Plan | None:
    try:
        changed = load_recipe(recipe, overrides)
        return make_plan(resolve(changed, here=False))
    except InputError:
        return None
