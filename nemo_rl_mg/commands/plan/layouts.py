"""Changes that would make a recipe fit."""

from collections.abc import Iterator
from typing import Any

from nemo_rl_mg.config import Recipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import shape_of
from nemo_rl_mg.models.layout import SIZES, valid_layouts
from nemo_rl_mg.resolve.memory.plan import Plan, make_plan
from nemo_rl_mg.resolve.recipe import resolve

# Each costs more time than the one before.
SAVINGS = ["model.recompute_activations=true", "optimizer.on_host=true"]


def layouts_that_fit(recipe: Recipe) -> list[list[str]]:
    """Overrides: for each of the savings, the layout that splits the model least. `recipe` is not yet resolved."""
    engines = (
        [f"generation.tensor_parallel={2**power}"] for power in range(recipe.cluster.devices_per_node.bit_length())
    )
    engine = next((one for one in ([], *engines) if (plan := _try(recipe, one)) and plan.sequences), None)
    if engine is None:
        return []
    layouts, found = list(_layouts(recipe)), dict[tuple[str, ...], list[str]]()
    for savings in (SAVINGS[:count] for count in range(len(SAVINGS) + 1)):
        for layout in layouts:
            if (plan := _try(recipe, [*layout, *savings, *engine])) and plan.fits:
                found.setdefault(tuple(layout), [*layout, *savings, *engine])
                break
    return list(found.values())


def _layouts(recipe: Recipe) -> Iterator[list[str]]:
    def cost(layout: Any) -> tuple[int, ...]:
        return layout.context, layout.tensor * layout.pipeline, layout.pipeline, layout.expert

    asked = recipe.parallel
    layouts = valid_layouts(
        asked.replace(virtual_pipeline=1, layers_per_stage=None, fully_sharded=False),
        recipe.trainer_ranks,
        shape_of(recipe),
    )
    for layout in sorted(layouts, key=cost):
        is_plain = layout.expert_tensor == 1 and layout.context in (1, asked.context)
        if is_plain and layout.tensor <= recipe.cluster.devices_per_node:
            changed = [size for size in SIZES if getattr(layout, size) != getattr(asked, size)]
            even = ["parallel.layers_per_stage=null"] * bool(asked.layers_per_stage)
            whole = ["parallel.fully_sharded=false"] * (asked.fully_sharded and layout.tensor * layout.pipeline > 1)
            yield [f"parallel.{size}={getattr(layout, size)}" for size in changed] + even + whole


def _try(recipe: Recipe, overrides: list[str]) -> Plan | None:
    try:
        return make_plan(resolve(load_recipe(recipe, overrides), here=False))
    except InputError:
        return None
