"""The weights and the optimizer's state, in Megatron's distributed format, which any layout can read."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from nemo_rl_mg.compat.megatron_saving import snapshot
from nemo_rl_mg.compat.torch_checkpoints import running_no_code
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.policy.optimizer import Optimizer


class Saver:
    """Writes from a copy on the host, while training goes on."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._group, self._thread = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, folder: Path) -> None:
        write = snapshot(_sharded(self._model, self._optimizer, is_loading=False), folder, self._group)
        steps = max([0, *(int(group.get("step", 0)) for part in self._optimizer.parts for group in part.param_groups)])
        self._writing = self._thread.submit(self._write, write, folder, self._optimizer.updates, steps)

    def finish(self, wait: bool) -> None:
        """Raises the writer's error, if it has had one."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, write: Callable[[], object], folder: Path, updates: int, adam_steps: int) -> None:
        try:
            write()
        except dist.checkpoint.CheckpointException as error:
            cause, free = next(iter(error.failures.values()))[0], shutil.disk_usage(folder).free
            raise RunError(f"Writing {folder} failed, with {free / 2**30:.1f} GiB free on its disk: {cause}") from None
        rank, size = dist.get_rank(), dist.get_world_size()
        names = [file.name for file in folder.glob(f"__{rank}_*.distcp")] + [".metadata", "metadata.json"] * (rank == 0)
        shares: list[Any] = [None] * size
        dist.all_gather_object(shares, {name: manifest.checksum(folder / name) for name in names}, self._group)
        if rank == 0:
            checksums = {name: checksum for share in shares for name, checksum in share.items()}
            manifest.write(folder, checksums, updates=updates, adam_steps=adam_steps)


@torch.no_grad()
def load(folder: Path, model: Model, optimizer: Optimizer | None) -> None:
    with running_no_code():
        loaded = dist_checkpointing.load(_sharded(model, optimizer, is_loading=True), str(folder))
    for index, chunk in enumerate(model.chunks):
        own = chunk.state_dict(keep_vars=True)
        for name, tensor in loaded["model"][index].items():
            own[name].copy_(tensor)
    if optimizer is not None:
        counts = manifest.read(folder)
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
    weights = {
        index: {name: part for name, part in chunk if isinstance(part, kinds)} for index, chunk in enumerate(chunks)
    }
    state = {}
    for index, part in enumerate(optimizer.parts if optimizer else []):
        if not part.optimizer.state:  # it has not stepped yet
            part.load_state_dict(part.state_dict())
            for moments in part.optimizer.state.values():
                for moment in moments.values():
                    moment.zero_()
        state[index] = part.sharded_param_state_fully_reshardable(weights, is_loading, metadata)
    return {"model": weights, "optimizer": state}
