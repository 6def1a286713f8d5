"""NCCL's groups, carried by gloo. They take only tensors on this process's own GPU."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from nemo_rl_mg.compat.megatron_cpu import GATHER_AT_ONCE, gather_each_type, gather_uneven
from nemo_rl_mg.compat.simulated_gpu.memory import require_gpu

_nccl_groups: set[str] = set()  # by name


def check(operator: Any, arguments: tuple[Any, ...], tensors: list[Tensor]) -> None:
    """For each collective."""
    boxed = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    if operator is not torch.ops.c10d.barrier.default and _is_nccl(dist.ProcessGroup.unbox(boxed)):
        require_gpu("NCCL", tensors)
        if not all(tensor.is_contiguous() for tensor in tensors) and "gather" not in str(operator):
            raise ValueError(f"Tensors must be contiguous, for NCCL's {operator}.")


def _is_nccl(group: Any) -> bool:
    group = group or dist.group.WORLD
    return isinstance(group, dist.ProcessGroup) and group.group_name in _nccl_groups


class _StandaloneGroup:
    """What `ProcessGroupNCCL(store, rank, size)` gives."""

    Options = dist.ProcessGroupNCCL.Options

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size)  # type: ignore[call-arg]
        self._batch: list[Any] | None = None

    def broadcast(self, tensors: list[Tensor]) -> Any:
        require_gpu("NCCL", tensors)
        return self._gloo.broadcast(tensors)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> None:
        self._add_to_batch(self._gloo.send, tensors, peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> None:
        self._add_to_batch(self._gloo.recv, tensors, peer)

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> Any:
        works, self._batch = self._batch, None
        for work in works or []:
            work.wait()
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: True)

    def abort(self) -> None:
        self._gloo.abort()

    def _add_to_batch(self, transfer: Callable[..., Any], tensors: list[Tensor], peer: int) -> None:
        require_gpu("NCCL", tensors)
        if self._batch is None:
            raise RuntimeError("Outside a batch, NCCL runs a rank's transfers in turn, and two ranks may deadlock.")
        self._batch.append(transfer(tensors, peer, 0))


def _waited_for_once(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL lets a send or a receive be waited for again. gloo would wait for another."""

    def start(*arguments: Any, **options: Any) -> Any:
        return SimpleNamespace(wait=cache(transfer(*arguments, **options).wait))

    return start


def patches() -> dict[Any, dict[str, Any]]:
    real_init, real_new, real_backend = dist.init_process_group, dist.new_group, dist.get_backend
    real_object_device: Callable[..., str] = distributed_c10d._get_object_coll_device

    def init_process_group(backend: str, *arguments: Any, **options: Any) -> None:
        real_init("gloo", *arguments, **options)
        _nccl_groups.clear()
        if backend == "nccl":
            _nccl_groups.add(dist.group.WORLD.group_name)  # type: ignore[union-attr]

    def new_group(
        ranks: Any = None, timeout: Any = None, backend: Any = None, pg_options: Any = None, **more: Any
    ) -> Any:
        group = real_new(ranks, timeout, "gloo", **more)
        is_nccl = _is_nccl(None) if backend is None else "nccl" in backend
        if is_nccl and isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a number
            _nccl_groups.add(group.group_name)
        return group

    transfers = {name: _waited_for_once(getattr(dist, name)) for name in ("isend", "irecv")}
    return {
        dist.ProcessGroup: {GATHER_AT_ONCE: gather_each_type},
        dist: transfers
        | {
            "init_process_group": init_process_group,
            "new_group": new_group,
            "get_backend": lambda group=None: "nccl" if _is_nccl(group) else real_backend(group),
            "all_gather": gather_uneven,
            "ProcessGroupNCCL": _StandaloneGroup,
        },
        distributed_c10d: transfers
        | {
            "_get_object_coll_device": lambda group=None: "cuda" if _is_nccl(group) else real_object_device(group),
        },
    }
