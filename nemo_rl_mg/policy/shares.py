"""Where a rank's share of a parameter lies in a checkpoint's tensors.

The data-parallel ranks that have a parameter each own a stretch of it, flattened. A checkpoint stores boxes of whole
tensors, and a stretch is a few boxes. So no rank needs anything of another's to save, or to load.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from torch import Tensor

from nemo_rl_mg.errors import RunError

# Megatron's account of how a rank's parameter lies in a checkpoint.
type Entry = ShardedTensor | ShardedTensorFactory
Box = tuple[tuple[int, ...], tuple[int, ...]]  # its first corner, and its shape


def share_of(entry: Entry, start: int, weight: Tensor, state: Mapping[str, Tensor]) -> list[ShardedTensor]:
    """Views of a stretch of a parameter, and of the optimizer's `state` for it, each with its place in a checkpoint.

    The tensors are flat and equally long, and begin at the element `start` of the parameter.
    """
    by_prefix = {"": weight} | {f"optimizer.state.{kind}.": values for kind, values in state.items()}
    stop = start + len(weight)
    share = []
    for section, section_start in _sections(entry):
        first = max(start, section_start)
        last = min(stop, section_start + math.prod(section.local_shape))
        position = first - start  # in the stretch
        for box in boxes(section.local_shape, first - section_start, last - section_start):
            _, shape = box
            size = math.prod(shape)
            for prefix, values in by_prefix.items():
                data = values.detach()[position : position + size].view(shape)
                share.append(_part_of(section, box, prefix + section.key, data))
            position += size
    return share


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Those that the elements from `start` to `stop` of a flattened tensor fill, in order. 2 to 13 of [4, 4] are three:

    . . 0 0
    1 1 1 1
    1 1 1 1
    2 . . .
    """
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if column == 0 and whole_rows:
            yield (row, *[0] * len(row_shape)), (whole_rows, *row_shape)
            start += whole_rows * row_size
        else:
            size = min(row_size - column, stop - start)
            for corner, box_shape in boxes(row_shape, column, column + size):
                yield (row, *corner), (1, *box_shape)
            start += size


def _sections(entry: Entry) -> list[tuple[ShardedTensor, int]]:
    """The parts of a parameter that a checkpoint keeps apart, each with the element at which it starts.

    SwiGLU has its gate and its up projection in one parameter, and Mamba five projections.
    """
    if isinstance(entry, ShardedTensor):
        return [(entry, 0)]
    placeholder = torch.empty(entry.data.shape, device="meta")
    sections = []
    for section in nested_values(replace(entry, data=placeholder).build()):
        is_view = section.data is placeholder or section.data._base is placeholder
        if not is_view or not section.data.is_contiguous():
            raise RunError(f"{entry.key} can't be in a checkpoint, since Megatron reorders its elements to save it.")
        sections.append((section, section.data.storage_offset()))
    return sections


def _part_of(section: ShardedTensor, box: Box, key: str, data: Tensor) -> ShardedTensor:
    corner, shape = box
    corner = (0,) * section.prepend_axis_num + corner  # a checkpoint stacks layers and experts on axes of their own
    # The last number of a replica's id is its data-parallel rank. Those before it tell apart the copies that other
    # ranks have, as of a norm under tensor parallelism or of a tied embedding. Only the first copy is written.
    copy = () if isinstance(section.replica_id, int) else section.replica_id[:-1]
    return replace(
        section,
        key=key,
        data=data,
        dtype=data.dtype,
        local_shape=shape,
        global_offset=tuple(base + offset for base, offset in zip(section.global_offset, corner, strict=True)),
        axis_fragmentations=None,  # the boxes are not a regular grid
        replica_id=0 if is_main_replica(copy) else 1,
    )
