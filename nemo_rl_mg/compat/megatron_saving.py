"""Megatron saves in the background only with nvidia-resiliency-ext. This is its plain save, in two halves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed import ProcessGroup, checkpoint


class _Snapshot(strategies.TorchDistSaveShardedStrategy):
    """Keeps, on the host, what Megatron's strategy would write."""

    def save(self, sharded: dict[str, Any], folder: Path) -> None:
        for part in nested_values(sharded):
            if isinstance(part, ShardedTensor) and is_main_replica(part.replica_id):
                part.data = part.data.detach().to("cpu", copy=True)
        by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(sharded, keep_only_main_replica=True)
        self.state = strategies.mcore_to_pyt_state_dict(by_key, is_loading=False)


def snapshot(sharded: dict[str, Any], folder: Path, group: ProcessGroup | None) -> Callable[[], object]:
    """Copy this rank's share to the host. Returns what writes it, which uses no process group but this one."""
    strategy = _Snapshot()
    dist_checkpointing.save(sharded, str(folder), strategy)
    planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    writer = checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead would open the first GPU
    return lambda: checkpoint.save(strategy.state, storage_writer=writer, planner=planner, process_group=group)
