"""The plain tensors of a text model, among those of a folder or of a `transformers` model.

One model is stored in many ways: under a prefix, beside a vision tower, or with its experts stacked. The trainer and
the weight sync know only its plain tensors, and a `View` says where one of them lies.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import Family
from nemo_rl_mg.models.stacks import Take, whole

STACK = re.compile(r"(?P<experts>.+\.experts)\.(?P<stack>\w+)(\.weight)?")
BASE_MODEL_RENAMES = {r"^(embed_tokens|layers|norm)\.": r"model.\1."}  # `AutoModel` saves them without a prefix


class View(NamedTuple):
    """The plain tensor is `stored[source]`, or else `take(stored[source][expert])`."""

    source: str
    shape: tuple[int, ...]
    expert: int | None = None
    take: Take = whole


def plain_views(shapes: Mapping[str, Sequence[int]], family: Family) -> dict[str, View]:
    """By their plain names. `shapes` are by the stored ones."""
    views: dict[str, View] = {}
    for source, shape in shapes.items():
        if source.startswith(family.towers):
            continue
        for name, view in _views_of(source, tuple(shape), family):
            if name in views:
                raise InputError(f"model.name: it has the weight {name} twice, in {views[name].source} and {source}.")
            views[name] = view
    return views


def renamed(name: str, family: Family) -> str:
    renames = BASE_MODEL_RENAMES | family.renames if family.is_tested else {}
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_draft(name: str, layers: int) -> bool:
    """Whether a plain tensor is of a multi-token prediction layer. Some families number those on from the others."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return name.startswith("mtp.") or (layer is not None and int(layer[1]) >= layers)


def _views_of(source: str, shape: tuple[int, ...], family: Family) -> Iterator[tuple[str, View]]:
    name = renamed(source, family)
    match = STACK.fullmatch(name)
    if match is None or match["stack"] not in family.stacks:
        yield name, View(source, shape)
        return
    experts, *expert_shape = shape
    for ending, take in family.stacks[match["stack"]].items():
        plain_shape = tuple(take(torch.empty(expert_shape, device="meta")).shape)
        for expert in range(experts):
            yield f"{match['experts']}.{expert}.{ending}", View(source, plain_shape, expert, take)
