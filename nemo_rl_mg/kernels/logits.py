"""A chunk of tokens' logits on this rank's share of the vocabulary, and ways to find the large ones without a sort.

Each row is cut into blocks, and a search opens only those whose maximum is large enough. With blocks of 4:

    logits         1 0 2 1 | 0 7 1 5 | 3 0 −inf −inf
    block maxima   2         7         3
    at least 5               7 and 5, from the one block that is opened
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.kernels.memory import new_large
from nemo_rl_mg.kernels.sparse import Entries

BLOCK = 64
MOST_OPENED_SHARE = 1 / 8  # of the blocks, for a count. Beyond it, a pass over all is cheaper than a copy of those.


def new_buffer(tokens: int, weight: Tensor) -> Tensor:
    """Room for logits, padded with −inf to whole blocks."""
    blocks = max(1, math.ceil(len(weight) / BLOCK))
    buffer = new_large(weight, tokens, blocks * BLOCK)
    buffer[:, len(weight) :] = -torch.inf
    return buffer


class Logits:
    """`values` [T, V] and `blocks` [T, blocks, BLOCK] are views of the same buffer."""

    def __init__(self, hidden: Tensor, weight: Tensor, buffer: Tensor) -> None:
        self.blocks = buffer[: len(hidden)].unflatten(1, (-1, BLOCK))
        self.values = torch.mm(hidden, weight.T, out=buffer[: len(hidden), : len(weight)])

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def block_maxima(self) -> Tensor:
        """[T, blocks]"""
        return self.blocks.amax(2)

    def at(self, rows: Tensor, columns: Tensor) -> Entries:
        return Entries(rows, columns, self.values[rows, columns].float())

    def largest(self, k: int) -> tuple[Tensor, Tensor]:
        """Values and columns [T, k], in no order, with −inf where there are fewer. They lie in the k highest blocks."""
        opened = min(k, self.blocks.shape[1])
        blocks = self.block_maxima.topk(opened, sorted=False).indices
        rows = torch.arange(len(self), device=blocks.device)[:, None]
        candidates = self._open_blocks(rows, blocks).flatten(1)
        missing = max(0, k - candidates.shape[1])
        candidates = F.pad(candidates, (0, missing), value=-torch.inf)

        values, places = candidates.topk(k, sorted=False)
        which_opened = (places // BLOCK).clamp(max=opened - 1)  # the missing ones are in no block
        columns = blocks.gather(1, which_opened) * BLOCK + places % BLOCK
        return values.float(), columns

    def count(self, floor: Tensor) -> Tensor:
        """How many logits reach their row's floor, in all rows together."""
        rows, blocks = (self.block_maxima >= floor[:, None]).nonzero().unbind(1)
        if len(rows) > MOST_OPENED_SHARE * self.block_maxima.numel():
            return (self.values >= floor[:, None]).count_nonzero()
        return (self._open_blocks(rows, blocks) >= floor[rows, None]).count_nonzero()

    def at_least(self, floor: Tensor, start: int = 0) -> Entries:
        """The logits that reach their row's floor, in order, in len(floor) rows that are counted from `start`."""
        floor = floor.clamp(min=torch.finfo(floor.dtype).min)  # above the padding
        maxima = self.block_maxima[start : start + len(floor)]
        rows, blocks = (maxima >= floor[:, None]).nonzero().unbind(1)
        candidates = self._open_blocks(rows + start, blocks)

        places = (candidates >= floor[rows, None]).flatten().nonzero()[:, 0]
        which_opened = places // BLOCK
        # A block starts at which_opened × BLOCK among the candidates, and at its own number × BLOCK in its row.
        columns = places + (blocks[which_opened] - which_opened) * BLOCK
        return Entries(rows[which_opened], columns, candidates.flatten()[places].float())

    def _open_blocks(self, rows: Tensor, blocks: Tensor) -> Tensor:
        """[*blocks.shape, BLOCK]: `self.blocks[rows, blocks]`."""
        blocks_per_row = self.blocks.shape[1]
        flat_indices = (rows * blocks_per_row + blocks).flatten()
        return self.blocks.flatten(0, 1).index_select(0, flat_indices).view(*blocks.shape, BLOCK)
