"""The plan of a sync, from what the trainer's ranks hold and what the ranks of one replica need."""

from collections import defaultdict
from collections.abc import Sequence

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.models.names import is_draft
from nemo_rl_mg.resharding.plan import Chain, Need, Plan, make_plan
from nemo_rl_mg.resharding.slices import Box, Holdings, TensorInfo, all_tensors


def synced_tensors(recipe: ResolvedRecipe, holdings: Sequence[Holdings]) -> dict[str, TensorInfo]:
    """A draft layer may be trained for the export alone."""
    layers = shape_of(recipe).layers
    tensors = all_tensors(holdings)
    return {name: info for name, info in tensors.items() if recipe.drafts_by_mtp or not is_draft(name, layers)}


def plan_sync(
    recipe: ResolvedRecipe, holdings: Sequence[Holdings], tensors: dict[str, TensorInfo], needs: Sequence[list[Need]]
) -> Plan:
    """The plan's ranks are the cluster's devices, so a colocated engine's is also the trainer rank's beside it."""
    _check_all_is_needed(tensors, needs)
    first_device = recipe.devices - recipe.generator_devices
    chains = []
    for rank, of_rank in enumerate(needs):
        in_each_replica = range(first_device + rank, recipe.devices, recipe.generation.replica_devices)
        chains.append(Chain(list(in_each_replica), of_rank))
    return make_plan(holdings, chains, recipe.generation.bucket_bytes)


def _check_all_is_needed(tensors: dict[str, TensorInfo], needs: Sequence[list[Need]]) -> None:
    """vLLM's loaders pass over some names that they don't know, and cut a tensor that is too large."""
    boxes: dict[str, set[Box]] = defaultdict(set)
    for of_rank in needs:
        for need in of_rank:
            for name, box in need:
                boxes[name].add(box)
    for name, info in tensors.items():
        needed = sum(box.size for box in boxes[name])
        if needed < Box.whole(info.shape).size:
            what = f"all of {name}, of the shape {list(info.shape)}" if needed else name
            raise RunError(f"The engine has no place for {what}.")
