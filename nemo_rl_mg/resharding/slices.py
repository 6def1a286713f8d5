"""Slices of named tensors.

Every tensor counts as a matrix: its last dimension is the columns, and all the others together are the rows. A vector
is one column. So a slice is always a rectangle, a `Box`.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """`matrix[top:bottom, left:right]`"""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        rows, columns = matrix_shape(shape)
        return cls(0, rows, 0, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def intersection(self, other: "Box") -> "Box | None":
        top = max(self.top, other.top)
        bottom = min(self.bottom, other.bottom)
        left = max(self.left, other.left)
        right = min(self.right, other.right)
        return Box(top, bottom, left, right) if top < bottom and left < right else None

    def contains(self, other: "Box") -> bool:
        return self.intersection(other) == other

    def moved(self, source: "Box", destination: "Box") -> "Box":
        """Where this part of `source` lies in `destination`, which has the same shape."""
        down = destination.top - source.top
        across = destination.left - source.left
        return Box(self.top + down, self.bottom + down, self.left + across, self.right + across)

    def within(self, outer: "Box") -> "Box":
        """Counted from the corner of `outer`."""
        return self.moved(outer, Box.whole(outer.shape))

    def split(self, row_bytes: int, most_bytes: int) -> list["Box"]:
        """By rows, into boxes of at most so many bytes, or of one row."""
        step = max(1, most_bytes // row_bytes)
        tops = range(self.top, self.bottom, step)
        return [Box(top, min(top + step, self.bottom), self.left, self.right) for top in tops]

    def of(self, matrix: Tensor) -> Tensor:
        return matrix[self.top : self.bottom, self.left : self.right]

    def __str__(self) -> str:
        return f"[{self.top}:{self.bottom}, {self.left}:{self.right}]"


class Slice(NamedTuple):
    name: str  # of the tensor, in a Hugging Face folder
    box: Box

    def __str__(self) -> str:
        return f"{self.name}{self.box}"


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Holdings:
    """What one rank has."""

    tensors: dict[str, TensorInfo]  # the whole tensors, of which it has these slices
    slices: list[Slice]


class Received(NamedTuple):
    """All the slices of one tensor that a rank needs."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    matrices: dict[Box, Tensor]


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), 1
    return math.prod(shape[:-1]), shape[-1]


def boxes_of_range(start: int, stop: int, columns: int) -> list[Box]:
    """Of the elements `start:stop` of a flattened matrix. With 4 columns, 2:13 is three boxes:

    . . a a
    b b b b
    b b b b
    c . . .
    """
    boxes = []
    while start < stop:
        row, column = divmod(start, columns)
        whole_rows = (stop - start) // columns
        if column == 0 and whole_rows:
            box = Box(row, row + whole_rows, 0, columns)
        else:
            box = Box(row, row + 1, column, min(columns, column + stop - start))
        boxes.append(box)
        start += box.size
    return boxes


def box_around(view: Tensor, columns: int) -> Box:
    """The smallest box that holds a view of a contiguous matrix, or whole rows if the view runs over a row's end."""
    top, left = divmod(int(view.storage_offset()), columns)
    last_row, last_column = top, left
    for size, stride in zip(view.shape, view.stride(), strict=True):
        down, across = divmod(stride, columns)
        last_row += (size - 1) * down
        last_column += (size - 1) * across
    if last_column < columns:
        return Box(top, last_row + 1, left, last_column + 1)
    return Box(top, last_row + last_column // columns + 1, 0, columns)


def first_overlap(boxes: Iterable[Box]) -> Box | None:
    """Where two of them meet."""
    earlier: list[Box] = []
    for box in sorted(boxes):
        earlier = [other for other in earlier if other.bottom > box.top]  # the rest have ended above it
        for other in earlier:
            if overlap := box.intersection(other):
                return overlap
        earlier.append(box)
    return None


def all_tensors(holdings: Iterable[Holdings]) -> dict[str, TensorInfo]:
    """In the order of their names, with layer 2 before layer 10, so that a layer's tensors are together."""
    tensors: dict[str, TensorInfo] = {}
    for held in holdings:
        tensors.update(held.tensors)
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    return {name: tensors[name] for name in names}
