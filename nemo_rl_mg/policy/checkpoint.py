"""The weights and the optimizer's state, in Megatron's distributed format, which any layout can read."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from nemo_rl_mg.compat.megatron_saving import snapshot
from nemo_rl_mg.compat.torch_checkpoints import running_no_code
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.policy.optimizer import Optimizer


class Saver:
    """Writes from a copy on the host, while training goes on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._group, self._thread = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, folder: Path) -> None:
        write = snapshot(self._optimizer.to_save(is_loading=False), folder, self._group)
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
def load(folder: Path, optimizer: Optimizer) -> None:
    optimizer.restore(read(folder, optimizer.to_save(is_loading=True)))
    counts = manifest.read(folder)
    optimizer.updates = counts["updates"]
    for part in optimizer.parts:
        for group in part.param_groups:
            group["step"] = counts["adam_steps"]


def read(folder: Path, wanted: dict[Any, Any]) -> dict[Any, Any]:
    with running_no_code():
        return dict(dist_checkpointing.load(wanted, str(folder)))
