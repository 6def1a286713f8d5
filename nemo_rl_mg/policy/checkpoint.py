"""The weights and the optimizer's state, in Megatron's distributed format, which any layout can read."""

import shutil
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from nemo_rl_mg.compat.megatron_saving import snapshot
from nemo_rl_mg.compat.torch_checkpoints import running_no_code
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.policy import manifest
from nemo_rl_mg.policy.optimizer import Optimizer, StateDict

# The two norms inside latent attention are modules in the portable spec, and parts of the next linear layer in
# Transformer Engine's. A checkpoint has the names of the spec that wrote it. Every other weight has one name.
SYNONYMS = [
    ("q_layernorm.weight", "linear_q_up_proj.layer_norm_weight"),
    ("kv_layernorm.weight", "linear_kv_up_proj.layer_norm_weight"),
]


class Saver:
    """Writes from a copy on the host, while training goes on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # The thread has a process group of its own, so that its collectives can't mix with those of training.
        self._group = dist.new_group(backend="gloo")
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, folder: Path) -> None:
        write = snapshot(self._optimizer.to_save(is_loading=False), folder, self._group)
        self._writing = self._thread.submit(
            self._write, write, folder, self._optimizer.updates, self._optimizer.adam_steps()
        )

    def finish(self, wait: bool) -> None:
        """Raises the writer's error, if it has had one."""
        writing = self._writing
        if writing is None:
            return
        if wait or writing.done():
            self._writing = None  # first, so that an error is raised only once
            writing.result()

    def _write(self, write: Callable[[], object], folder: Path, updates: int, adam_steps: int) -> None:
        try:
            write()
        except dist.checkpoint.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            free = shutil.disk_usage(folder).free
            raise RunError(f"Writing {folder} failed, with {free / 2**30:.1f} GiB free on its disk: {cause}") from None
        checksums = self._gather_checksums(folder)
        if dist.get_rank() == 0:
            manifest.write(folder, checksums, updates=updates, adam_steps=adam_steps)

    def _gather_checksums(self, folder: Path) -> dict[str, str]:
        """Of every file. Each rank reads those that it wrote."""
        rank = dist.get_rank()
        names = [file.name for file in folder.glob(f"__{rank}_*.distcp")]
        if rank == 0:
            names += [".metadata", "metadata.json"]
        own = {name: manifest.checksum(folder / name) for name in names}

        by_rank: list[dict[str, str]] = [{} for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, own, self._group)
        checksums: dict[str, str] = {}
        for of_rank in by_rank:
            checksums |= of_rank
        return checksums


@torch.no_grad()
def load(folder: Path, optimizer: Optimizer) -> None:
    wanted = optimizer.to_save(is_loading=True)
    optimizer.restore(read(folder, wanted))
    counts = manifest.read(folder)
    optimizer.updates = counts["updates"]
    optimizer.set_adam_steps(counts["adam_steps"])


def read(folder: Path, wanted: StateDict) -> StateDict:
    """`wanted` says which part of each tensor this rank takes. The result has the same keys."""
    with running_no_code():
        stored_keys = dist_checkpointing.load_tensors_metadata(str(folder))
        for tensor in nested_values(wanted):
            if isinstance(tensor, ShardedTensor):
                tensor.key = _as_stored(tensor.key, stored_keys)
        return dict(dist_checkpointing.load(wanted, str(folder)))


def _as_stored(key: str, stored_keys: Container[str]) -> str:
    """The other layer spec's key for this tensor, if the checkpoint has that, and else this one."""
    for portable, transformer_engine in SYNONYMS:
        for synonym in (key.replace(portable, transformer_engine), key.replace(transformer_engine, portable)):
            if synonym in stored_keys:
                return synonym
    return key
