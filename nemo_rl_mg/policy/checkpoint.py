"""The weights and the optimizer's state, in Megatron's distributed format, which any layout can read.

Each rank copies, writes and reads only its own share.
"""

import shutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from torch import Tensor

from nemo_rl_mg.compat.torch_checkpoints import running_no_code
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.policy import chunk_writer, manifest
from nemo_rl_mg.policy.chunk_reader import ChunkReader
from nemo_rl_mg.policy.chunk_writer import Chunk, Written
from nemo_rl_mg.policy.optimizer import Optimizer, StateDict


class Saver:
    """Writes from a copy on the host, while training goes on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # The thread has a process group of its own, so that its collectives can't mix with those of training.
        self._group = dist.new_group(backend="gloo")
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, folder: Path) -> None:
        share = self._optimizer.checkpoint_share()
        apply_factories(share)
        copies = chunk_writer.snapshot(nested_values(share))
        counts = {"updates": self._optimizer.updates, "adam_steps": self._optimizer.adam_steps()}
        self._writing = self._thread.submit(self._write, folder, copies, counts)

    def finish(self, wait: bool) -> None:
        """Raises the writer's error, if it has had one."""
        writing = self._writing
        if writing is None:
            return
        if wait or writing.done():
            self._writing = None  # first, so that an error is raised only once
            writing.result()

    def _write(self, folder: Path, copies: deque[tuple[Chunk, Tensor]], counts: dict[str, int]) -> None:
        rank = dist.get_rank()

        def write_own_file() -> tuple[Written, str]:
            folder.mkdir(parents=True, exist_ok=True)
            written = chunk_writer.write_chunks(folder, rank, copies)
            return written, manifest.checksum(folder / written.file)

        own = self._on_all_ranks(folder, write_own_file)
        by_rank = [own] * dist.get_world_size()
        dist.gather_object(own, by_rank if rank == 0 else None, group=self._group, group_dst=0)

        def write_index_and_manifest() -> None:
            if rank == 0:
                chunk_writer.write_index(folder, [written for written, _ in by_rank])
                checksums = {written.file: checksum for written, checksum in by_rank}
                checksums |= {name: manifest.checksum(folder / name) for name in chunk_writer.INDEX_FILES}
                manifest.write(folder, checksums, **counts)

        self._on_all_ranks(folder, write_index_and_manifest)

    def _on_all_ranks[Result](self, folder: Path, write: Callable[[], Result]) -> Result:
        """If it fails on one rank, it does on all. The others would otherwise wait for that one."""
        problem = None
        try:
            result = write()
        except Exception as error:
            # When `torch.save` can't write, the system's error is only the context of the one that it raises.
            problem = str(error.__context__ or error)
        problems: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(problems, problem, self._group)
        for problem in problems:
            if problem is not None:
                free = shutil.disk_usage(folder if folder.exists() else folder.parent).free
                raise RunError(f"Writing {folder} failed, with {free / 2**30:.1f} GiB free on its disk: {problem}")
        return result


@torch.no_grad()
def load(folder: Path, optimizer: Optimizer) -> None:
    optimizer.finish_load(read(folder, optimizer.checkpoint_share()))
    counts = manifest.read(folder)
    optimizer.updates = counts["updates"]
    optimizer.set_adam_steps(counts["adam_steps"])


def read(folder: Path, wanted: StateDict) -> StateDict:
    """`wanted` says which part of each tensor this rank takes. The result has the same keys. It takes no collective."""
    with running_no_code():
        # Megatron's check would send every rank's list of tensors to every rank. The reader has its own.
        return dict(dist_checkpointing.load(wanted, str(folder), ChunkReader(), validate_access_integrity=False))
