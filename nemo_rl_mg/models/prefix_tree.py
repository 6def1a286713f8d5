"""Sequences with common prefixes, as one line of tokens that has each prefix once.

The line goes through the tree depth first. For the sequences a b c x, a b c z and a b y:

    place       0 1 2 3 4 5
    token       a b c x z y
    position    0 1 2 3 3 2
    parent      - 0 1 2 2 1

    segment     [a b]  [c]  [x]  [z]  [y]      a run of tokens that no branch leaves
    level       0      1    2    2    1
    subtree     0..6   2..5 3..4 4..5 5..6     which is always one stretch of the line

What works token by token needs to know nothing of this. Attention and the recurrent layers are given the tree.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

NO_PARENT = -1

# Given inputs [1, T, ...], each sequence's first state or None, and the sequences' bounds: the output and last states.
Scan = Callable[[Sequence[Tensor], Tensor | None, Tensor], tuple[Tensor, Tensor]]


@dataclass
class Segment:
    start: int
    end: int
    parent: int  # another segment's index
    level: int
    subtree_end: int


class _Level(NamedTuple):
    tokens: int
    bounds: Tensor  # [segments + 1]
    parents: Tensor  # [segments]: indices among the segments of the level before


class PrefixTree:
    def __init__(self, parents: Tensor, positions: Tensor, device: torch.device) -> None:
        """Both are [D], on the host."""
        self.parents = parents
        self.positions = positions.to(device)
        self.device = device
        self.convolutions = 0  # so far, by which a layer that has ignored the tree is caught
        self._memo: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.parents)

    def once[Result](self, key: object, make: Callable[[], Result]) -> Result:
        """Every layer asks the same of a micro-batch's tree."""
        if key not in self._memo:
            self._memo[key] = make()
        result: Result = self._memo[key]
        return result

    def segments(self, cuts: Iterable[int] = ()) -> list[Segment]:
        """In the line's order. One also starts at each of the `cuts`."""
        branch_starts = self._branch_starts
        after_forks = self.parents[branch_starts] + 1
        bounds = sorted({*branch_starts.tolist(), *after_forks.tolist(), *cuts, len(self)})
        index_by_end = {end: index for index, end in enumerate(bounds[1:])}
        segments: list[Segment] = []
        for (start, end), parent_place in zip(
            itertools.pairwise(bounds), self.parents[bounds[:-1]].tolist(), strict=True
        ):
            parent = index_by_end.get(parent_place + 1, NO_PARENT)
            level = 0 if parent == NO_PARENT else segments[parent].level + 1
            segments.append(Segment(start, end, parent, level, subtree_end=end))
        for segment in reversed(segments):
            if segment.parent != NO_PARENT:
                above = segments[segment.parent]
                above.subtree_end = max(above.subtree_end, segment.subtree_end)
        return segments

    def convolve(self, x: Tensor, width: int, convolution: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[1, D, C] -> [1, D, C], by a causal `convolution` of packed sequences and their bounds.

        Each branch is given the few tokens before it, whose outputs are then dropped. With a width of 3, the line above
        becomes a b c x | b c z | a b y.
        """
        self.convolutions += 1
        inputs, bounds, outputs = self.once(("convolution", width), lambda: self._with_context(width - 1))
        return convolution(x.index_select(1, inputs), bounds).index_select(1, outputs)

    def scan(self, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
        """A level at a time, each segment from the state at its parent's end. All tensors are [1, D, ...]."""
        levels, order, inverse = self._levels
        sizes = [level.tokens for level in levels]
        by_level = zip(*(tensor.index_select(1, order).split(sizes, 1) for tensor in inputs), strict=True)
        outputs = []
        states: Tensor | None = None
        for level, own_inputs in zip(levels, by_level, strict=True):
            first_states = None if states is None else states.index_select(0, level.parents)
            output, states = scan(own_inputs, first_states, level.bounds)
            outputs.append(output)
        return torch.cat(outputs, 1).index_select(1, inverse)

    def on_device(self, values: Tensor | list[int], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def bounds_of(self, lengths: Iterable[int]) -> Tensor:
        return self.on_device([0, *itertools.accumulate(lengths)], torch.int32)

    @cached_property
    def _branch_starts(self) -> Tensor:
        """The places that don't follow from the one before."""
        follows = (self.parents == torch.arange(len(self)) - 1) & (self.parents != NO_PARENT)
        return (~follows).nonzero()[:, 0]

    def _with_context(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """The places of the longer line, its bounds, and where each of this line's places is in it."""
        parents = self.parents.tolist()
        inputs: list[int] = []
        lengths = []
        outputs: list[int] = []
        for start, end in itertools.pairwise([*self._branch_starts.tolist(), len(self)]):
            context: list[int] = []
            place = parents[start]
            while place != NO_PARENT and len(context) < tokens:
                context.insert(0, place)
                place = parents[place]
            inputs += context
            outputs += range(len(inputs), len(inputs) + end - start)
            inputs += range(start, end)
            lengths.append(len(context) + end - start)
        return self.on_device(inputs), self.bounds_of(lengths), self.on_device(outputs)

    @cached_property
    def _levels(self) -> tuple[list[_Level], Tensor, Tensor]:
        """With the line's places level by level, and the index that undoes that."""
        segments = self.segments()
        by_level = sorted(range(len(segments)), key=lambda index: segments[index].level)
        levels = []
        index_in_level = {NO_PARENT: 0}
        for _, group in itertools.groupby(by_level, key=lambda index: segments[index].level):
            members = list(group)
            index_in_level |= {member: number for number, member in enumerate(members)}
            lengths = [segments[member].end - segments[member].start for member in members]
            parents = [index_in_level[segments[member].parent] for member in members]
            levels.append(_Level(sum(lengths), self.bounds_of(lengths), self.on_device(parents)))
        order = torch.cat([torch.arange(segments[index].start, segments[index].end) for index in by_level])
        return levels, self.on_device(order), self.on_device(order.argsort())


def tree_in(holder: object) -> PrefixTree | None:
    """A micro-batch's `PackedSeqParams` carries its tree. So do its bounds, since a delta net passes only those."""
    return getattr(holder, "prefix_tree", None)
