"""Megatron's order of tokens under context parallelism."""

import itertools

import torch


def context_indices(bounds: list[int], size: int, rank: int) -> torch.Tensor:
    """The tokens that one of `size` ranks holds, of the sequences between these bounds.

    Each sequence is cut in 2 × size pieces, and a rank takes one from each end, which evens out attention's work.
    """
    if size == 1:
        return torch.arange(bounds[-1])
    pieces = [torch.arange(start, end).view(2 * size, -1) for start, end in itertools.pairwise(bounds)]
    return torch.cat([piece[side] for piece in pieces for side in (rank, -1 - rank)])
