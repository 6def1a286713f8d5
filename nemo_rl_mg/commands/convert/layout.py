"""Turns the source's parallel sizes into ones that can be placed here.

A layout never changes the result, so a size that only our rules forbid is changed, with a note. One that needs more
devices than the source has is refused. Every number divides 0, which therefore stands for no limit in a `gcd`.
"""

import math
from typing import NamedTuple, TypeGuard

from nemo_rl_mg.commands.convert.model_facts import Facts, facts_of
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.models.generator_layout import NOT_WITH_STAGES


class Devices(NamedTuple):
    total: int
    group_limit: int  # a tensor-parallel group stays on one node if its size divides this


def fit(source: Source) -> None:
    nodes = source.ours["cluster.nodes"]
    per_node = source.ours["cluster.devices_per_node"]
    if not (_is_size(nodes) and _is_size(per_node)):
        return  # the schema refuses that
    total = nodes * per_node
    dedicated = source.ours.get("generation.dedicated_devices", 0)
    if dedicated >= total:
        source.refuse(source.origins["generation.dedicated_devices"], "that leaves no device to train on")
        return
    ranks = total - dedicated
    trainer = Devices(ranks, per_node if ranks > per_node else 0)
    # Dedicated devices come after the trainer's, so they may start in the middle of a node.
    generator = Devices(dedicated or total, math.gcd(per_node, ranks) if nodes > 1 else 0)

    facts = facts_of(source.ours.get("model.name"))
    _fit_trainer(source, "", trainer, facts)
    for role in ("critic", "teacher"):
        if f"{role}.parallel.tensor" in source.ours:
            _fit_trainer(source, f"{role}.", trainer, facts_of(source.ours.get(f"{role}.model.name")))
    if source.ours.get("algorithm.name") != "sft":
        _fit_engine(source, generator, facts)
    if not facts.is_from_config:
        source.notes.append(
            "The model's config.json is not on this machine, so the layout was not held to it. If `plan` objects, "
            "convert again: it will have fetched that file."
        )


def _fit_trainer(source: Source, role: str, devices: Devices, facts: Facts) -> None:
    """`role` is what its keys start with."""
    names = ("tensor", "pipeline", "context", "expert", "expert_tensor", "virtual_pipeline")
    asked = {name: _size(source, f"{role}parallel.{name}") for name in names}
    pipeline = asked["pipeline"]
    expert = 1 if facts.experts == 0 else asked["expert"]
    needed = math.lcm(asked["tensor"] * asked["context"], expert) * pipeline
    if devices.total % needed:
        _refuse_devices(source, f"the {role.rstrip('.') or 'trainer'}'s layout", needed, devices.total)
        return

    lora = source.ours.get(f"{role}model.lora") or {}
    tensor = math.gcd(
        asked["tensor"], devices.group_limit, lora.get("rank", 0), *facts.by_tensor, *facts.by_tensor_and_context
    )
    # Context parallelism takes the ranks that this frees, so that each still has as many activations.
    context = asked["context"] * asked["tensor"] // tensor
    context = math.gcd(context, *(total // tensor for total in facts.by_tensor_and_context))
    expert = math.gcd(expert, facts.experts or 0)
    if facts.experts == 0 or "experts" in lora.get("targets", ()):
        expert_tensor = 1
    else:
        spare_ranks = devices.total // (pipeline * expert)
        expert_tensor = math.gcd(asked["expert_tensor"], spare_ranks, devices.group_limit, *facts.by_expert_tensor)
    virtual_pipeline = asked["virtual_pipeline"] if pipeline > 1 else 1
    if facts.layers:
        virtual_pipeline = min(virtual_pipeline, max(1, facts.layers // pipeline))

    sizes = {
        "tensor": tensor,
        "context": context,
        "expert": expert,
        "expert_tensor": expert_tensor,
        "virtual_pipeline": virtual_pipeline,
    }
    _change(source, f"{role}parallel", sizes)


def _fit_engine(source: Source, devices: Devices, facts: Facts) -> None:
    """An engine keeps its number of devices, and so its room. With nodes of 8, tensor 32 becomes 8 in 4 stages."""
    asked_tensor = _size(source, "generation.tensor_parallel")
    pipeline = _size(source, "generation.pipeline_parallel")
    data = _size(source, "generation.data_parallel")
    if facts.experts == 0:
        source.drop("generation.expert_parallel")
        data = 1
    needed = asked_tensor * pipeline * data
    if devices.total % needed:
        _refuse_devices(source, "an engine", needed, devices.total)
        return

    tensor = math.gcd(asked_tensor, devices.group_limit, *facts.by_engine_tensor)
    if source.ours.get("generation.expert_parallel"):
        data *= asked_tensor // tensor  # which leaves each device the same experts
    else:
        tensor = math.gcd(tensor, *facts.by_expert_tensor)
        pipeline *= asked_tensor // tensor
    _change(source, "generation", {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "data_parallel": data})
    if pipeline > 1:
        _without_what_stages_forbid(source)


def _without_what_stages_forbid(source: Source) -> None:
    """They only make generation faster."""
    for key in ("generation.speculation", *(f"generation.vllm.{option}" for option in NOT_WITH_STAGES)):
        if source.drop(key):
            source.notes.append(f"{key} is left out, since an engine in stages can't have it.")
    source.drop("generation.max_draft_tokens")


def _change(source: Source, section: str, sizes: dict[str, int]) -> None:
    changes = []
    for name, size in sizes.items():
        key = f"{section}.{name}"
        asked = _size(source, key)
        if size != asked:
            changes.append(f"{key} is {size}, not {asked}")
            source.set(key, size)
    if changes:
        source.notes.append(f"To fit the nodes and the model, {', and '.join(changes)}. That changes no result.")


def _refuse_devices(source: Source, what: str, needed: int, count: int) -> None:
    reason = f"{what} takes a multiple of {needed} devices, and has {count}. Give it more, or lower its parallel sizes"
    source.refuse(source.origins["cluster.nodes"], reason)


def _size(source: Source, key: str) -> int:
    """What is no size counts as 1 here. The schema refuses it later."""
    value = source.ours.get(key)
    return value if _is_size(value) else 1


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 1
