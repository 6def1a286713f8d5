"""A chunk of tokens' logits on this rank's share of the vocabulary, and ways to find the large ones without a sort."""

from functools import cached_property

import torch
from torch import Tensor

from nemo_rl_mg.kernels.memory import new_large
from nemo_rl_mg.kernels.sparse import Entries

BLOCK = 64


def new_buffer(tokens: int, weight: Tensor) -> Tensor:
    """Room for logits, in whole blocks."""
    buffer = new_large(weight, tokens, max(1, -(-len(weight) // BLOCK)) * BLOCK)
    buffer[:, len(weight) :] = -torch.inf
    return buffer


class Logits:
    def __init__(self, hidden: Tensor, weight: Tensor, buffer: Tensor) -> None:
        self.blocks = buffer[: len(hidden)].unflatten(1, (-1, BLOCK))
        self.values = torch.mm(hidden, weight.T, out=buffer[: len(hidden), : len(weight)])

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def block_maxima(self) -> Tensor:
        return self.blocks.amax(2)

    def at(self, rows: Tensor, columns: Tensor) -> Entries:
        return Entries(rows, columns, self.values[rows, columns].float())

    def largest(self, k: int) -> tuple[Tensor, Tensor]:
        """Values and columns [T, k], in no order, with −inf where there are fewer. They lie in the k highest blocks."""
        blocks = self.block_maxima.topk(min(k, self.blocks.shape[1]), sorted=False).indices
        candidates = self._take(torch.arange(len(self), device=blocks.device)[:, None], blocks).flatten(1)
        candidates = torch.nn.functional.pad(candidates, (0, max(0, k - candidates.shape[1])), value=-torch.inf)
        values, places = candidates.topk(k, sorted=False)
        return values.float(), blocks.gather(
            1, (places // BLOCK).clamp(max=blocks.shape[1] - 1)
        ) * BLOCK + places % BLOCK

    def count(self, floor: Tensor) -> Tensor:
        return (self.values >= floor[:, None]).count_nonzero()

    def at_least(self, floor: Tensor, start: int = 0) -> Entries:
        """The logits that reach their row's floor, in order, in len(floor) rows that are counted from `start`."""
        floor = floor.clamp(min=torch.finfo(floor.dtype).min)  # above the padding
        rows, blocks = (self.block_maxima[start : start + len(floor)] >= floor[:, None]).nonzero().unbind(1)
        candidates = self._take(rows + start, blocks).flatten()
        places = (candidates.view(-1, BLOCK) >= floor[rows, None]).flatten().nonzero()[:, 0]
        owners = places // BLOCK
        return Entries(rows[owners], (blocks[owners] - owners) * BLOCK + places, candidates[places].float())

    def _take(self, rows: Tensor, blocks: Tensor) -> Tensor:
        flat = (rows * self.blocks.shape[1] + blocks).flatten()
        return self.blocks.flatten(0, 1).index_select(0, flat).view(*blocks.shape, BLOCK)
