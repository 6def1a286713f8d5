"""Reads a folder's weights into a rank's parameters: only the slices that the rank keeps, a bucket at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.placements import Placement, Placements, ShardOf
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.progress import mark_progress
from nemo_rl_mg.resharding.slices import matrix_shape

MOST_PROBLEMS_SHOWN = 5

Shapes = dict[str, tuple[int, ...]]  # by a weight's plain name


def check_shapes(own: Shapes, stored: Shapes, folder: Path, device: torch.device) -> None:
    """Every rank raises if one of them misses a weight or finds it misshapen, or if one is no rank's."""
    names = sorted(stored)
    is_claimed = torch.tensor([name in own for name in names], dtype=torch.int32, device=device)
    dist.all_reduce(is_claimed)
    extra = [name for name, claimed in zip(names, is_claimed.tolist(), strict=True) if not claimed]

    problems = [f"{name} is missing" for name in own if name not in stored]
    for name, shape in own.items():
        if name in stored and stored[name] != shape:
            found = list(stored[name])
            problems.append(f"{name} has the shape {found}, but config.json makes it {list(shape)}")
    by_rank: list[list[str]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, problems)
    problems = list(dict.fromkeys(problem for of_rank in by_rank for problem in of_rank))
    problems += [f"{name} is not part of the model that config.json describes" for name in extra]
    if problems:
        shown = "; ".join(problems[:MOST_PROBLEMS_SHOWN])
        if len(problems) > MOST_PROBLEMS_SHOWN:
            shown += f", and {len(problems) - MOST_PROBLEMS_SHOWN} more"
        raise InputError(f"model.name: in {folder}, the weight {shown}.")


@torch.no_grad()
def read_slices(placements: Placements, source: Source, shard_of: ShardOf, bucket_bytes: int) -> None:
    _zero_padding(placements, shard_of)
    by_file: dict[Path, list[Placement]] = defaultdict(list)
    for placement in placements.parts:
        by_file[source.file_of(placement.name)] += placement.in_shard(shard_of)

    for parts in by_file.values():
        for bucket in _in_buckets(parts, source, bucket_bytes // 4):
            with source.reading() as reader:
                for part in bucket:
                    part.view(shard_of).copy_(reader.plain(part.name, part.box))
            mark_progress()


@torch.no_grad()
def convert_gathered(bridge: AutoBridge, placements: Placements, shard_of: ShardOf) -> None:
    """The bridge reads each of these whole, and scatters it to the tensor-parallel ranks."""
    family_bridge = bridge._model_bridge
    for task in placements.gathered:
        stored = family_bridge._load_hf_weights(task.mapping.hf_param, bridge.hf_pretrained.state)
        values = task.mapping.hf_to_megatron(stored, task.megatron_module)
        if values is not None:  # or the folder has nothing for it
            shard, start = shard_of(task.param_weight)
            shard.copy_(values.reshape(task.param_weight.numel())[start : start + len(shard)])


def _zero_padding(placements: Placements, shard_of: ShardOf) -> None:
    """The rows that pad a vocabulary are in no tensor of the folder's, and a rank may have no others."""
    placed: Counter[torch.Tensor] = Counter()
    for placement in placements.parts:
        placed[placement.parameter] += placement.box.size
    for parameter in placements.parameters:
        if placed[parameter] < parameter.numel():
            shard, _ = shard_of(parameter)
            shard.zero_()


def _in_buckets(parts: list[Placement], source: Source, bucket_bytes: int) -> Iterator[list[Placement]]:
    """Large parts are cut by rows. A row counts whole, since the pages around a narrow slice are mapped with it."""
    bucket: list[Placement] = []
    size = 0
    for part in parts:
        view = source.views[part.name]
        _, columns = matrix_shape(view.shape)
        row_bytes = columns * source.weights[view.source].dtype.itemsize
        for box in part.box.split(row_bytes, bucket_bytes):
            box_bytes = box.shape[0] * row_bytes
            if bucket and size + box_bytes > bucket_bytes:
                yield bucket
                bucket, size = [], 0
            bucket.append(part.part(box))
            size += box_bytes
    yield bucket
