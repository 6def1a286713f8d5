"""Finds the tokens that a batch's sequences have in common, which the model then computes once."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.batch import Array, Batch, Stretch, Stretches, common_length


class Prefixes(NamedTuple):
    """The sequences in the order of a dictionary, where each has most in common with its neighbours.

    sequences   a b y   a b c x   d   a b c z
    order       1 3 0 2
    shared      0 3 2 0
    """

    order: list[int]
    shared: list[int]  # of each in that order: the inputs that it has in common with the one before


def find_prefixes(batch: Batch, looks_ahead: bool = False, reads_routes: bool = True) -> Prefixes:
    """A token is shared only if its replayed routes are the same too.

    `looks_ahead` is for a draft layer, which also gets each input's next token. Without `reads_routes`, as on the
    driver, routes that lie elsewhere count as the same only where they come from one array.
    """
    sequences = [ids.numpy() for ids in batch.tokens.split(batch.lengths.tolist())]
    order = sorted(range(len(batch)), key=lambda index: sequences[index].tobytes())
    routes = _routes_by_sequence(batch)
    shared = [0] * len(order)
    for place, (before, own) in enumerate(itertools.pairwise(order), start=1):
        common = common_length(sequences[before], sequences[own])
        if looks_ahead:
            common = max(0, common - 1)
        common = min(common, len(sequences[before]) - 1, len(sequences[own]) - 1)  # a last token is no input
        if routes:
            common = _same_routes(routes[before], routes[own], common, reads_routes)
        shared[place] = common
    return Prefixes(order, shared)


def _routes_by_sequence(batch: Batch) -> list[list[Stretch]] | None:
    routes = batch.unjoined_routes
    if routes is None:
        return None
    if isinstance(routes, Stretches):
        return [list(stretches) for stretches in routes.by_sequence]
    return [[Stretch.whole(own.numpy())] for own in routes.split(batch.lengths.tolist())]


def _same_routes(first: list[Stretch], second: list[Stretch], most: int, reads_routes: bool) -> int:
    """For how many tokens from the start, up to `most`."""
    position = 0
    while position < most:
        one, other = _from_position(first, position), _from_position(second, position)
        length = min(one.stop - one.start, other.stop - other.start, most - position)
        if one.array is not other.array or one.start != other.start:
            if not (reads_routes or (isinstance(one.array, np.ndarray) and isinstance(other.array, np.ndarray))):
                return position
            same = common_length(_rows(one.array, one.start, length), _rows(other.array, other.start, length))
            if same < length:
                return position + same
        position += length
    return most


def _from_position(stretches: list[Stretch], position: int) -> Stretch:
    """What is left of the stretch that has this position of the sequence."""
    for array, start, stop in stretches:
        if position < stop - start:
            return Stretch(array, start + position, stop)
        position -= stop - start
    raise IndexError("A sequence has more tokens than routes.")


def _rows(array: Array, start: int, length: int) -> np.ndarray:
    return np.asarray(array)[start : start + length]


class TreeLine(NamedTuple):
    """The D distinct inputs of a batch of N tokens, in the order of `PrefixTree`."""

    token_at: Tensor  # [D]: the index in the batch of the first token that each stands for
    positions: Tensor  # [D]
    parents: Tensor  # [D]
    place_of_token: Tensor  # [N]; −1 for a sequence's last


def tree_line(batch: Batch, prefixes: Prefixes) -> TreeLine:
    """Each sequence takes its shared places from the one before it, and adds the rest to the line."""
    place_of_token = torch.full((len(batch.tokens),), -1)
    token_at, positions, parents = [], [], []
    path = torch.zeros(0, dtype=torch.long)  # the places of the sequence before
    places = 0
    starts, lengths = batch.starts.tolist(), batch.lengths.tolist()
    for sequence, shared in zip(prefixes.order, prefixes.shared, strict=True):
        start, inputs = starts[sequence], lengths[sequence] - 1
        own_positions = torch.arange(shared, inputs)
        path = torch.cat([path[:shared], torch.arange(places, places + len(own_positions))])
        place_of_token[start : start + inputs] = path
        token_at.append(start + own_positions)
        positions.append(own_positions)
        parents.append(torch.cat([path.new_full((1,), -1), path])[own_positions])
        places += len(own_positions)
    return TreeLine(torch.cat(token_at), torch.cat(positions), torch.cat(parents), place_of_token)
