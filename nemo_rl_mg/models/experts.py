"""Exports experts many at a time. The bridge makes several collective calls for each one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_mg.kernels.ranks import Ranks

NUMBERED = re.compile(r"(?<=\.experts\.)\d+(?=\.)")

Read = Callable[[Tensor], Tensor]  # what to export in a parameter's place, in the same shape


def stored_names(task: Any) -> list[str]:
    """Of one of the bridge's tasks. A gated projection has two, in the order of its rows."""
    names = task.mapping.hf_param
    return [names] if isinstance(names, str) else [names["gate"], names["up"]] if "gate" in names else [*names.values()]


def is_expert(task: Any) -> bool:
    return bool(NUMBERED.search(stored_names(task)[0]))


class Experts:
    def __init__(self, tasks: list[Any], block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._stages = parallel_state.get_pipeline_model_parallel_group()
        self._peers = Ranks(parallel_state.get_expert_model_parallel_group())
        self._slices = Ranks(parallel_state.get_expert_tensor_parallel_group())
        # This rank's experts, in order, for each projection of each layer.
        self._local: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
        held = [task for task in tasks if task.param_weight is not None]
        for task in sorted(held, key=lambda task: int(NUMBERED.findall(stored_names(task)[0])[0])):
            self._local[tuple(NUMBERED.sub("{}", name) for name in stored_names(task))].append(task.param_weight)
        stages: list[Any] = [None] * self._stages.size()
        kinds = {names: (len(weights), weights[0].shape, weights[0].dtype) for names, weights in self._local.items()}
        dist.all_gather_object(stages, kinds, self._stages)
        self._everywhere: list[Any] = [
            (stage, names, *kind) for stage, kinds in enumerate(stages) for names, kind in kinds.items()
        ]

    def export(self, device: torch.device, read: Read) -> Iterator[tuple[str, Tensor]]:
        peers, slices = self._peers.size, self._slices.size
        for stage, names, count, (rows, columns), dtype in self._everywhere:
            splits_columns = "down_proj" in names[0]
            whole = (rows, columns * slices) if splits_columns else (rows * slices // len(names), columns)
            step = max(1, self._block_bytes // (peers * slices * rows * columns * dtype.itemsize))
            for start in range(0, count, step):
                places = range(start, min(start + step, count))
                block: Any = [
                    read(weight).detach().unflatten(0, (len(names), -1))
                    for weight in self._local[names][start : places.stop]
                ]
                if not block:
                    block = torch.empty(peers * len(places), len(names), *whole, dtype=dtype, device=device)
                elif peers * slices * self._stages.size() > 1:
                    block = self._peers.gather(self._slices.gather(torch.stack(block), 3 if splits_columns else 2), 0)
                if self._stages.size() > 1:
                    dist.broadcast(block, group=self._stages, group_src=stage)
                numbers = (peer * count + place for peer in range(peers) for place in places)
                for number, parts in zip(numbers, block, strict=True):
                    yield from zip((name.format(number) for name in names), parts, strict=True)
