"""Megatron's order of tokens under context parallelism."""

import itertools

import torch


def context_indices(bounds: list[int], size: int, rank: int) -> torch.Tensor:
    """The tokens that one of `size` ranks holds, of the sequences between these bounds.

    Each sequence is cut in 2 × size pieces, and a rank takes one from each end, which evens out attention's work.
    With the bounds [0, 8, 12] and 2 ranks, rank 0 has [0, 1, 6, 7, 8, 11] and rank 1 has [2, 3, 4, 5, 9, 10].
    """
    if size == 1:
        return torch.arange(bounds[-1])
    mirrored_rank = 2 * size - 1 - rank
    held = []
    for start, end in itertools.pairwise(bounds):
        pieces = torch.arange(start, end).view(2 * size, -1)
        held += [pieces[rank], pieces[mirrored_rank]]
    return torch.cat(held)
