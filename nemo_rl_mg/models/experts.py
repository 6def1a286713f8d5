"""Exports experts many at a time. The bridge makes several collective calls for each one."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_mg.kernels.ranks import Ranks

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")  # the 7 of model.layers.0.mlp.experts.7.up_proj.weight

Read = Callable[[Tensor], Tensor]  # what to export in a parameter's place, in the same shape
Templates = tuple[str, ...]  # a projection's Hugging Face names, with {} for the expert's number


def hf_names(task: WeightConversionTask) -> list[str]:
    """A parameter's names in the folder. A gated projection has two, in the order of its rows."""
    names = task.mapping.hf_param
    if isinstance(names, str):
        return [names]
    if "gate" in names:
        return [names["gate"], names["up"]]
    return list(names.values())


def is_expert(task: WeightConversionTask) -> bool:
    return bool(EXPERT_NUMBER.search(hf_names(task)[0]))


def _expert_number(task: WeightConversionTask) -> int:
    return int(EXPERT_NUMBER.findall(hf_names(task)[0])[0])


@dataclass(frozen=True)
class _Projection:
    """linear_fc1 or linear_fc2, of all the experts of one layer."""

    templates: Templates
    pipeline_rank: int
    local_experts: int  # on each expert-parallel rank
    shape: torch.Size  # of one expert's weight, on one expert-tensor-parallel rank
    dtype: torch.dtype

    @property
    def is_row_parallel(self) -> bool:
        """In Megatron's sense: the ranks split its inputs, which are the weight's columns."""
        return "down_proj" in self.templates[0]


class ExpertExporter:
    """Every rank must make it, and read each export to the end."""

    def __init__(self, tasks: list[WeightConversionTask], block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._pipeline_group = parallel_state.get_pipeline_model_parallel_group()
        self._expert_ranks = Ranks(parallel_state.get_expert_model_parallel_group())
        self._tensor_ranks = Ranks(parallel_state.get_expert_tensor_parallel_group())

        # This rank's experts, in order, for each projection of each layer.
        self._local_weights: dict[Templates, list[Tensor]] = defaultdict(list)
        local_tasks = [task for task in tasks if task.param_weight is not None]
        for task in sorted(local_tasks, key=_expert_number):
            templates = tuple(EXPERT_NUMBER.sub("{}", name) for name in hf_names(task))
            self._local_weights[templates].append(task.param_weight)
        self._projections = self._projections_of_all_stages()

    def export(self, device: torch.device, read: Read) -> Iterator[tuple[str, Tensor]]:
        """Each expert's whole tensors, by their names in the folder.

        A block has the same local experts of every expert-parallel rank. With 2 ranks of 4 experts, and room for 2 from
        each, the blocks are of the experts 0, 1, 4, 5 and then 2, 3, 6, 7.
        """
        ranks = self._expert_ranks.size * self._tensor_ranks.size
        for projection in self._projections:
            bytes_of_one_from_each = ranks * projection.shape.numel() * projection.dtype.itemsize
            step = max(1, self._block_bytes // bytes_of_one_from_each)
            for start in range(0, projection.local_experts, step):
                local_indices = range(start, min(start + step, projection.local_experts))
                block = self._gather_block(projection, local_indices, device, read)
                numbers = self._expert_numbers(projection, local_indices)
                for number, tensors in zip(numbers, block, strict=True):
                    for template, tensor in zip(projection.templates, tensors, strict=True):
                        yield template.format(number), tensor

    def _projections_of_all_stages(self) -> list[_Projection]:
        own = [
            _Projection(templates, self._pipeline_group.rank(), len(weights), weights[0].shape, weights[0].dtype)
            for templates, weights in self._local_weights.items()
        ]
        by_stage: list[list[_Projection]] = [[] for _ in range(self._pipeline_group.size())]
        dist.all_gather_object(by_stage, own, self._pipeline_group)
        return list(itertools.chain.from_iterable(by_stage))

    def _expert_numbers(self, projection: _Projection, local_indices: range) -> Iterator[int]:
        for expert_rank in range(self._expert_ranks.size):
            first_of_rank = expert_rank * projection.local_experts
            for index in local_indices:
                yield first_of_rank + index

    def _gather_block(
        self, projection: _Projection, local_indices: range, device: torch.device, read: Read
    ) -> Tensor | list[Tensor]:
        """[experts, templates, rows, columns], on every rank."""
        has_pipeline = self._pipeline_group.size() > 1
        if projection.pipeline_rank != self._pipeline_group.rank():
            block = self._empty_block(projection, len(local_indices), device)
        elif has_pipeline or self._expert_ranks.size * self._tensor_ranks.size > 1:
            split_dim = 3 if projection.is_row_parallel else 2
            block = torch.stack(self._read_local(projection, local_indices, read))
            block = self._tensor_ranks.gather(block, split_dim)
            block = self._expert_ranks.gather(block, 0)
        else:
            return self._read_local(projection, local_indices, read)  # nothing is sent, so nothing need be copied
        if has_pipeline:
            dist.broadcast(block, group=self._pipeline_group, group_src=projection.pipeline_rank)
        return block

    def _read_local(self, projection: _Projection, local_indices: range, read: Read) -> list[Tensor]:
        """[templates, rows, columns] for each. Gate and up must be apart before their slices are joined."""
        weights = self._local_weights[projection.templates]
        return [read(weights[index]).detach().unflatten(0, (len(projection.templates), -1)) for index in local_indices]

    def _empty_block(self, projection: _Projection, experts_per_rank: int, device: torch.device) -> Tensor:
        rows, columns = projection.shape
        if projection.is_row_parallel:
            columns *= self._tensor_ranks.size
        else:
            rows = rows * self._tensor_ranks.size // len(projection.templates)
        experts = self._expert_ranks.size * experts_per_rank
        return torch.empty(experts, len(projection.templates), rows, columns, dtype=projection.dtype, device=device)
