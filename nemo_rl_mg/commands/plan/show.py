"""A plan as text, and as JSON."""

import json
from typing import Any

from nemo_rl_mg.commands.plan.layouts import Overrides, layouts_that_fit
from nemo_rl_mg.commands.plan.rules import engine_objections, trainer_objections
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.models.layout import describe
from nemo_rl_mg.resolve.memory.phases import Phases
from nemo_rl_mg.resolve.memory.plan import Plan, make_plan
from nemo_rl_mg.resolve.memory.state import GIB
from nemo_rl_mg.resolve.memory.step import ASSUMED_PROMPT_TOKENS
from nemo_rl_mg.resolve.recipe import resolve


def answer(recipe: Recipe, as_json: bool) -> str:
    plan = make_plan(resolve(recipe, here=False))
    layouts = [] if plan.fits else layouts_that_fit(recipe, spares_hosts=not plan.fits_hosts)
    return json.dumps(_as_data(plan, layouts)) if as_json else _as_text(plan, layouts)


def _as_data(plan: Plan, layouts: list[Overrides]) -> dict[str, Any]:
    """Sizes are in bytes."""
    names: set[str] = set()
    for phases in plan.devices + plan.hosts:
        for parts in phases.values():
            names.update(parts)
    return {
        "parameters": plan.parameters,
        "fits": plan.fits,
        "peak_bytes": plan.peak,
        "device_memory_gib": plan.recipe.cluster.device_memory_gib,
        "host_peak_bytes": plan.host_peak,
        "host_memory_gib": plan.recipe.cluster.host_memory_gib,
        "sync_busiest_link_bytes": plan.sync_link_bytes,
        "checkpoint_bytes": plan.checkpoint_bytes,
        "engine_sequences": plan.sequences,
        "warnings": _warnings(plan),
        "layouts_that_fit": layouts,
        "estimated": sorted(names - set(plan.exact)),
        "estimated_modules": plan.estimated_modules,
        "devices": plan.devices,
        "hosts": plan.hosts,
    }


def _as_text(plan: Plan, layouts: list[Overrides]) -> str:
    recipe = plan.recipe
    ranks = recipe.trainer_ranks
    lines = [
        f"{recipe.model.name}: {plan.parameters:,} parameters in {recipe.model.dtype}",
        f"{recipe.devices} {recipe.cluster.device} devices. The trainer has {describe(recipe)}.",
        *_table("Device", plan.devices[:ranks], plan.exact),
        *_table("Device", plan.devices[ranks:], plan.exact, first=ranks),
        *_table("Host", plan.hosts, exact=()),
        "",
        "Each is the fullest of its kind. ~ marks an estimate.",
    ]
    if plan.sequences and recipe.generates:
        lines.append(f"An engine's cache holds {plan.sequences:,} sequences of {plan.sequence_tokens:,} tokens.")
    if plan.sync_link_bytes:
        lines.append(f"A weight sync is predicted to put {_size(plan.sync_link_bytes)} on its busiest link.")
    lines.append(f"A checkpoint takes {_size(plan.checkpoint_bytes)} on disk.")
    if recipe.data.max_prompt_tokens is None:
        lines.append(f"Prompts are taken to have up to {ASSUMED_PROMPT_TOKENS:,} tokens. Set data.max_prompt_tokens.")
    if plan.estimated_modules:
        names = ", ".join(plan.estimated_modules)
        lines.append(f"Activations and caches are guesses for these unknown kinds of module: {names}.")
    lines += [f"Warning: {warning}" for warning in _warnings(plan)]
    lines.append(plan.verdict())
    if not plan.fits:
        lines.append("It would with any of:" if layouts else _what_is_lacking(plan))
    for overrides in layouts:
        lines.append("  " + " ".join(overrides))
    return "\n".join(lines)


def _warnings(plan: Plan) -> list[str]:
    """Why the recipe would be slow, or would not train as it is."""
    recipe = plan.recipe
    warnings = list(trainer_objections(recipe))
    if plan.sequences:  # or the verdict says it
        warnings += engine_objections(recipe)
    return warnings


def _what_is_lacking(plan: Plan) -> str:
    lacking = "more nodes, or more memory on each" if plan.fits_devices else "more devices, or fewer tokens"
    return f"No layout would. Only those that are reasonable to run were tried. It needs {lacking}."


def _table(kind: str, places: list[Phases], exact: tuple[str, ...], first: int = 0) -> list[str]:
    """Of the fullest of these devices or hosts, which are numbered from `first`."""
    if not places:
        return []
    fullest = max(places, key=_totals_from_the_largest)
    number = first + places.index(fullest)
    lines = ["", _row(f"{kind} {number}, GiB", list(fullest))]
    for name in _part_names(fullest):
        label = name.replace("_", " ")
        if name not in exact:
            label = f"~{label}"
        lines.append(_row(label, [_in_gib(parts[name]) for parts in fullest.values()]))
    lines.append(_row("~total", [_in_gib(parts.total()) for parts in fullest.values()]))
    return lines


def _totals_from_the_largest(phases: Phases) -> list[int]:
    return sorted((parts.total() for parts in phases.values()), reverse=True)


def _part_names(phases: Phases) -> list[str]:
    """Of the parts that take any room. The last phase's come first, so that the trainer's head the table."""
    names = []
    for parts in reversed(phases.values()):
        for name, size in parts.items():
            if size > 0 and name not in names:
                names.append(name)
    return names


def _row(label: str, cells: list[str]) -> str:
    return f"{label:18}" + "".join(f"{cell:>10}" for cell in cells)


def _size(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _in_gib(size: int) -> str:
    return f"{size / GIB:.2f}" if size else "-"
