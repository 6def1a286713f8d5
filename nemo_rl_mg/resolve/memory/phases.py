"""Where a trainer rank keeps each part of its memory in each phase of a step: on its device, or on its host."""

from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.resolve.memory.state import Parts

STATE = ("weights", "gradients", "optimizer")

Phases = dict[str, Parts]


def rank_phases(recipe: ResolvedRecipe, models: dict[Role, Parts], is_colocated: bool) -> tuple[Phases, Phases]:
    """What one rank has on its device, and on its host, given what it holds of each model.

    If a critic or a teacher is offloaded, it is on the device only in a phase of its own.
    """
    offload = recipe.generation.offload
    device = _on_device(models["policy"], offload=offload and is_colocated)
    host = _on_host(models["policy"], offload=offload and is_colocated)

    for role, held in models.items():
        if role == "policy":
            continue
        _add_model(host, role, _on_host(held, offload))
        own_device = _on_device(held, offload)
        if offload:
            peak = max(parts.total() for parts in own_device.values())
            device[role] = _only(device["train"], *STATE) + Parts({role: peak})
        else:
            _add_model(device, role, own_device)
    return _phases_that_run(recipe, device), _phases_that_run(recipe, host)


def _on_device(held: Parts, offload: bool) -> Phases:
    state = _only(held, *STATE)
    return {
        "generate": Parts() if offload else state,
        "sync": _only(held, "weights") if offload else state,
        "train": state + _only(held, "activations", "workspace"),
    }


def _on_host(held: Parts, offload: bool) -> Phases:
    always = _only(held, "reference") + Parts(optimizer=held["optimizer_on_host"])
    if offload:
        always += _only(held, "weights", "optimizer")  # their pinned buffers are kept
    gradients = held["optimizer_on_host"] // 3  # one value, for a master weight and two moments
    training = always + Parts(gradients=gradients)
    # A copy of the rank's share waits to be written, while training goes on.
    return {"generate": always, "sync": always, "train": training, "save": training + _only(held, "checkpoint")}


def _add_model(phases: Phases, role: Role, own: Phases) -> None:
    """All of its memory is one part, with its role for a name."""
    for phase, parts in own.items():
        phases[phase] = phases.get(phase, Parts()) + Parts({role: parts.total()})


def _phases_that_run(recipe: ResolvedRecipe, phases: Phases) -> Phases:
    """Each is a counter of its own, with no part that is 0."""
    skipped = () if recipe.generates else ("generate", "sync")
    return {phase: +parts for phase, parts in phases.items() if phase not in skipped}


def _only(parts: Parts, *names: str) -> Parts:
    return Parts({name: parts[name] for name in names})
