"""A plan as text, and as JSON."""

import json
from typing import Any

from nemo_rl_mg.commands.plan.layouts import layouts_that_fit
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.models.layout import describe
from nemo_rl_mg.resolve.memory.model import ASSUMED_PROMPT_TOKENS
from nemo_rl_mg.resolve.memory.plan import GIB, Phases, Plan, make_plan
from nemo_rl_mg.resolve.recipe import resolve


def answer(recipe: Recipe, as_json: bool) -> str:
    plan = make_plan(resolve(recipe, here=False))
    layouts = [] if plan.fits else layouts_that_fit(recipe)
    return json.dumps(_as_data(plan, layouts)) if as_json else _as_text(plan, layouts)


def _as_data(plan: Plan, layouts: list[list[str]]) -> dict[str, Any]:
    """Sizes are in bytes."""
    names = {name for place in plan.devices + plan.hosts for parts in place.values() for name in parts}
    return {
        "parameters": plan.parameters,
        "fits": plan.fits,
        "peak_bytes": plan.peak,
        "device_memory_gib": plan.recipe.cluster.device_memory_gib,
        "engine_sequences": plan.sequences,
        "layouts_that_fit": layouts,
        "estimated": sorted(names - set(plan.exact)),
        "devices": plan.devices,
        "hosts": plan.hosts,
    }


def _as_text(plan: Plan, layouts: list[list[str]]) -> str:
    recipe, ranks = plan.recipe, plan.recipe.trainer_ranks
    lines = [
        f"{recipe.model.name}: {plan.parameters:,} parameters in {recipe.model.dtype}",
        f"{recipe.devices} {recipe.cluster.device} devices. The trainer has {describe(recipe)}.",
        *_table("Device", plan.devices[:ranks], plan.exact),
        *_table("Device", plan.devices[ranks:], plan.exact, first=ranks),
        *_table("Host", plan.hosts, ()),
        "",
        "Each is the fullest of its kind. ~ marks an estimate.",
    ]
    if plan.sequences and recipe.generates:
        lines.append(f"An engine's cache holds {plan.sequences:,} sequences of {plan.sequence_tokens:,} tokens.")
    if recipe.data.max_prompt_tokens is None:
        lines.append(f"Prompts are taken to have up to {ASSUMED_PROMPT_TOKENS:,} tokens. Set data.max_prompt_tokens.")
    lines.append(plan.verdict())
    if not plan.fits:
        lines.append("It would with any of:" if layouts else "No layout would. It needs more devices, or fewer tokens.")
    return "\n".join([*lines, *(f"  {' '.join(overrides)}" for overrides in layouts)])


def _table(kind: str, places: list[Phases], exact: tuple[str, ...], first: int = 0) -> list[str]:
    if not places:
        return []
    index, phases = max(enumerate(places, first), key=lambda item: sorted(p.total() for p in item[1].values())[::-1])
    names = dict.fromkeys(name for parts in reversed(phases.values()) for name in +parts)
    rows = {"~" * (name not in exact) + name.replace("_", " "): [p[name] for p in phases.values()] for name in names}
    rows["~total"] = [parts.total() for parts in phases.values()]
    cells = {name: [f"{size / GIB:.2f}" if size else "-" for size in sizes] for name, sizes in rows.items()}
    header = {f"{kind} {index}, GiB": list(phases)}
    return ["", *(f"{name:18}" + "".join(f"{cell:>10}" for cell in row) for name, row in (header | cells).items())]
