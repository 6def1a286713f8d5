"""Writes the files of Megatron's `torch_dist` format: one of chunks for each rank, and an index of them all.

Megatron's and torch's writers send every rank's plan, and then the whole index, to every rank, and compare a tensor's
chunks in pairs. With a thousand ranks there are a million chunks. Here only the first rank ever sees them all.
"""

import math
import os
import pickle
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from nemo_rl_mg.errors import RunError

INDEX_FILES = [".metadata", "metadata.json"]
COMMON_STATE = "common_state/shard_0_1"  # Megatron's reader wants this object, for all that is not a tensor


class Chunk(NamedTuple):
    """A box of one of a checkpoint's tensors."""

    key: str
    dtype: torch.dtype
    whole_shape: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]


class Written(NamedTuple):
    """What one rank's file holds. Each chunk is there with its first byte and its length."""

    file: str
    common_state_bytes: int  # at the start of the file
    chunks: list[tuple[Chunk, int, int]]


def snapshot(tensors: Iterable[ShardedTensor]) -> deque[tuple[Chunk, Tensor]]:
    """A copy on the host, of those that this rank is to write."""
    copies: deque[tuple[Chunk, Tensor]] = deque()
    for tensor in tensors:
        if is_main_replica(tensor.replica_id):
            shape = (1,) * tensor.prepend_axis_num + tuple(tensor.local_shape)
            chunk = Chunk(tensor.key, tensor.dtype, tuple(tensor.global_shape), tuple(tensor.global_offset), shape)
            copies.append((chunk, tensor.data.detach().to("cpu", copy=True).reshape(shape)))
    return copies


def write_chunks(folder: Path, rank: int, copies: deque[tuple[Chunk, Tensor]]) -> Written:
    """Empties `copies`, so that each one's memory is free once it is written."""
    name = f"__{rank}_0.distcp"
    chunks = []
    with _durable(folder / name) as file:
        torch.save([{}], file)
        common_state_bytes = file.tell()
        while copies:
            chunk, values = copies.popleft()
            start = file.tell()
            torch.save(values, file)
            chunks.append((chunk, start, file.tell() - start))
    return Written(name, common_state_bytes, chunks)


def write_index(folder: Path, by_rank: list[Written]) -> None:
    index = _index(by_rank)
    with _durable(folder / ".metadata") as file:
        pickle.dump(index, file)
    save_config(CheckpointingConfig("torch_dist"), str(folder))


def _index(by_rank: list[Written]) -> metadata.Metadata:
    # A weight and its optimizer state have the same boxes, and a pickle holds an object that recurs only once.
    size = cache(torch.Size)
    box = cache(metadata.ChunkStorageMetadata)

    first = by_rank[0]
    places = {metadata.MetadataIndex(COMMON_STATE): _StorageInfo(first.file, 0, first.common_state_bytes)}
    by_key: dict[str, list[Chunk]] = defaultdict(list)
    for written in by_rank:
        for chunk, start, length in written.chunks:
            by_key[chunk.key].append(chunk)
            name = metadata.MetadataIndex(chunk.key, size(chunk.corner))
            places[name] = _StorageInfo(written.file, start, length)

    contents: dict[str, metadata.STORAGE_TYPES] = {COMMON_STATE: metadata.BytesStorageMetadata()}
    for key, chunks in by_key.items():
        _check_whole(key, chunks)
        properties = metadata.TensorProperties(chunks[0].dtype)
        boxes = [box(size(chunk.corner), size(chunk.shape)) for chunk in chunks]
        contents[key] = metadata.TensorStorageMetadata(properties, size(chunks[0].whole_shape), boxes)
    return metadata.Metadata(contents, storage_data=places, version=CURRENT_DCP_VERSION)


def _check_whole(key: str, chunks: list[Chunk]) -> None:
    """A share that no rank wrote, or that two did, must not wait to be found until the checkpoint is needed."""
    elements = math.prod(chunks[0].whole_shape)
    written = sum(math.prod(chunk.shape) for chunk in chunks)
    if written != elements:
        raise RunError(f"the ranks wrote {written} elements of {key}, which has {elements}")
    if len({chunk.corner for chunk in chunks}) < len(chunks):
        raise RunError(f"two ranks wrote the same part of {key}")


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
