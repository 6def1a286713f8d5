"""The weights and the optimizer's state, in Megatron's distributed format, which any layout can read."""

import json
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy.optimizer import Optimizer

COUNTS = "counts.json"


def save(folder: Path, model: Model, optimizer: Optimizer) -> None:
    dist_checkpointing.save(_sharded(model, optimizer, is_loading=False), str(folder))
    steps = torch.tensor(max([0, *(group.get("step", 0) for group in optimizer.megatron.param_groups)]))
    if torch.distributed.get_rank() == 0:
        (folder / COUNTS).write_text(json.dumps({"updates": optimizer.updates, "adam_steps": int(steps)}))


@torch.no_grad()
def load(folder: Path, model: Model, optimizer: Optimizer | None) -> None:
    loaded = dist_checkpointing.load(_sharded(model, optimizer, is_loading=True), str(folder))
    for index, chunk in enumerate(model.chunks):
        own = chunk.state_dict(keep_vars=True)
        for name, tensor in loaded["model"][index].items():
            own[name].copy_(tensor)
    if optimizer is not None:
        counts = json.loads((folder / COUNTS).read_bytes())
        optimizer.updates = counts["updates"]
        for index, part in enumerate(optimizer.parts):
            part.load_parameter_state_from_fully_reshardable(loaded["optimizer"][index])
            for group in part.param_groups:
                group["step"] = counts["adam_steps"]


def _sharded(model: Model, optimizer: Optimizer | None, is_loading: bool) -> dict[str, Any]:
    """Tensors alone. Megatron would add objects that belong to one layout, or to Transformer Engine."""
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
        "distrib_optim_sharding_type": "fully_reshardable",
    }
    chunks = [chunk.sharded_state_dict(metadata=metadata).items() for chunk in model.chunks]
    kinds = ShardedTensor | ShardedTensorFactory
    weights = {index: {name: part for name, part in chunk if isinstance(part, kinds)} for index, chunk in enumerate(chunks)}
    state = {}
    for index, part in enumerate(optimizer.parts if optimizer else []):
        if not part.optimizer.state:  # it has not stepped yet
            part.load_state_dict(part.state_dict())
            for moments in part.optimizer.state.values():
                for moment in moments.values():
                    moment.zero_()
        state[index] = part.sharded_param_state_fully_reshardable(weights, is_loading, metadata)
    return {"model": weights, "optimizer": state}
