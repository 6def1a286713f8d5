"""Reads boxes of tensors from the files of Megatron's `torch_dist` format, whatever layout wrote them.

torch's reader loads every chunk that a box touches whole, which may be many times a rank's share. This one reads only
the rows that the box has, a block at a time.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

from nemo_rl_mg.errors import DamagedCheckpoint, InputError

BLOCK_BYTES = 16 << 20

# The two norms inside latent attention are modules in the portable spec, and parts of the next linear layer in
# Transformer Engine's. A checkpoint has the names of the spec that wrote it. Every other weight has one name.
SYNONYMS = [
    ("q_layernorm.weight", "linear_q_up_proj.layer_norm_weight"),
    ("kv_layernorm.weight", "linear_kv_up_proj.layer_norm_weight"),
]


class _Read(NamedTuple):
    """From one stored chunk, into a view of one of the rank's tensors."""

    start: int  # the chunk's first byte in its file
    length: int
    chunk_shape: torch.Size
    region: tuple[slice, ...]  # of the chunk
    target: Tensor


class ChunkReader(TorchDistLoadShardedStrategy):
    """For Megatron's `load`. It fills the tensors in place, once it knows that the checkpoint has them all."""

    @torch.no_grad()
    def load(self, wanted: dict[str, Any], folder: str) -> dict[str, Any]:
        tensors = list(nested_values(wanted))
        reads = plan_reads(FileSystemReader(folder).read_metadata(), tensors)
        for tensor in tensors:
            if tensor.allow_shape_mismatch:  # a vocabulary, which another layout pads to another size
                tensor.data.zero_()
        for name, of_file in reads.items():
            with Path(folder, name).open("rb") as file:
                for read in sorted(of_file, key=lambda read: read.start):
                    _read(file, read)
        return dict(dict_list_map_outplace(lambda tensor: tensor.data, wanted))


def plan_reads(index: Metadata, tensors: list[ShardedTensor]) -> dict[str, list[_Read]]:
    """By the name of their file."""
    by_key: dict[str, list[ShardedTensor]] = defaultdict(list)
    for tensor in tensors:
        by_key[_as_stored(tensor.key, index.state_dict_metadata)].append(tensor)

    reads: dict[str, list[_Read]] = defaultdict(list)
    for key, of_key in by_key.items():
        stored = _stored_tensor(index, key, of_key[0])
        # Both are [chunks, axes]. A large model's experts are one tensor, of a hundred thousand chunks.
        chunk_starts = np.array([chunk.offsets for chunk in stored.chunks])
        chunk_stops = chunk_starts + np.array([chunk.sizes for chunk in stored.chunks])
        for tensor in of_key:
            target = tensor.data.detach()[(None,) * tensor.prepend_axis_num]
            start = np.array(tensor.global_offset)
            stop = np.minimum(start + target.shape, stored.size)
            overlapping = np.flatnonzero(((chunk_starts < stop) & (start < chunk_stops)).all(axis=1))
            found = 0
            for number in overlapping:
                chunk = stored.chunks[number]
                low = np.maximum(start, chunk_starts[number])
                high = np.minimum(stop, chunk_stops[number])
                in_chunk = _region(low - chunk_starts[number], high - chunk_starts[number])
                part = target[_region(low - start, high - start)]
                place = index.storage_data[MetadataIndex(key, chunk.offsets)]
                reads[place.relative_path].append(_Read(place.offset, place.length, chunk.sizes, in_chunk, part))
                found += part.numel()
            if found != math.prod(np.maximum(stop - start, 0)):
                raise DamagedCheckpoint(f"The checkpoint's chunks of {key} do not add up to that tensor.")
    return reads


def _as_stored(key: str, stored_keys: Container[str]) -> str:
    """The other layer spec's key for this tensor, if the checkpoint has that, and else this one."""
    for portable, transformer_engine in SYNONYMS:
        for synonym in (key.replace(portable, transformer_engine), key.replace(transformer_engine, portable)):
            if synonym in stored_keys:
                return synonym
    return key


def _stored_tensor(index: Metadata, key: str, wanted: ShardedTensor) -> TensorStorageMetadata:
    stored = index.state_dict_metadata.get(key)
    if not isinstance(stored, TensorStorageMetadata):
        raise InputError(f"The checkpoint has no {key}. It is of another model, or of one that trained other weights.")
    first_axis = 1 if wanted.allow_shape_mismatch else 0
    if tuple(stored.size[first_axis:]) != tuple(wanted.global_shape[first_axis:]):
        raise InputError(
            f"The checkpoint's {key} has the shape {list(stored.size)}, and this model's {list(wanted.global_shape)}."
        )
    return stored


def _region(low: np.ndarray, high: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(int(start), int(stop)) for start, stop in zip(low, high, strict=True))


def _read(file: BinaryIO, read: _Read) -> None:
    # A chunk is what `torch.save` wrote. On the meta device, torch reads only its shape and where its bytes are.
    record: Any = _create_file_view(file, read.start, read.length)  # type: ignore[arg-type]
    chunk = torch.load(record, map_location="meta", weights_only=True)
    storage_start = read.start + chunk.untyped_storage()._checkpoint_offset
    source = chunk.view(read.chunk_shape)[read.region]
    for source_block, target_block in _blocks(source, read.target):
        buffer = torch.empty(_span_bytes(source_block), dtype=torch.uint8)
        file.seek(storage_start + source_block.storage_offset() * chunk.itemsize)
        if file.readinto(buffer.numpy()) != len(buffer):  # type: ignore[attr-defined]
            raise DamagedCheckpoint(f"{file.name} has been cut short.")
        target_block.copy_(buffer.view(chunk.dtype).as_strided(source_block.shape, source_block.stride()))


def _blocks(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Halves both, until the source's part of the file fits in a block."""
    if _span_bytes(source) <= BLOCK_BYTES:
        yield source, target
        return
    axis = next(axis for axis, size in enumerate(source.shape) if size > 1)
    for source_half, target_half in zip(source.chunk(2, axis), target.chunk(2, axis), strict=True):
        yield from _blocks(source_half, target_half)


def _span_bytes(view: Tensor) -> int:
    """From its first element to its last, with what lies between its rows."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return (last + 1) * view.itemsize
