"""The one batch type, from the generator to the loss.

Its largest fields, such as routes, may be `Stretches` of arrays that lie where they were made. Selecting from the
batch and adding to it leave them there. Reading such a field joins it into a tensor, which the batch then keeps.
"""

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self, overload

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.errors import InputError, nearest

Ids = Sequence[int] | Tensor


class Array(Protocol):
    """NumPy's, or one that lies elsewhere until `np.asarray` fetches it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __array__(self) -> np.ndarray: ...


class Stretch(NamedTuple):
    """The rows `array[start:stop]`."""

    array: Array
    start: int
    stop: int

    @classmethod
    def whole(cls, array: Array) -> Self:
        return cls(array, 0, len(array))


@dataclass(frozen=True, eq=False)
class Stretches:
    """A field [rows, ...], in which each sequence's rows are some stretches, end to end. Sequences may share one."""

    by_sequence: Sequence[Sequence[Stretch]]
    row_shape: tuple[int, ...]
    dtype: np.dtype  # once they are joined

    @classmethod
    def of(cls, by_sequence: Sequence[Sequence[Stretch]], dtype: type | None = None) -> Self:
        """The first sequence must have a stretch. The dtype is by default that one's."""
        first = by_sequence[0][0].array
        return cls(by_sequence, first.shape[1:], np.dtype(dtype or first.dtype))

    def __iter__(self) -> Iterator[Stretch]:
        for stretches in self.by_sequence:
            yield from stretches

    def select(self, sequences: list[int]) -> Self:
        return replace(self, by_sequence=[self.by_sequence[index] for index in sequences])

    def join(self, columns: list[int] | None = None) -> Tensor:
        """All rows, or `rows[:, columns]` without a copy of the other columns."""
        nothing = np.zeros((0, *self.row_shape), self.dtype)  # gives an empty field its shape
        parts = [nothing, *(np.asarray(array)[start:stop] for array, start, stop in self)]
        if columns is not None:
            parts = [part.take(columns, axis=1) for part in parts]
        return torch.from_numpy(np.concatenate(parts, dtype=self.dtype))


Field = Tensor | Stretches


class _TokenFields(UserDict[str, Tensor]):
    """Reading a field joins it. `data` has the fields as they are."""

    def __getitem__(self, name: str) -> Tensor:
        values: Field = self.data[name]
        if isinstance(values, Stretches):
            self.data[name] = values.join()
        return self.data[name]


class _Routes:
    """The attribute `Batch.routes`. Reading it joins the routes, and `Batch.unjoined_routes` has them as they are."""

    @overload
    def __get__(self, batch: None, owner: type) -> None: ...

    @overload
    def __get__(self, batch: "Batch", owner: type) -> Tensor | None: ...

    def __get__(self, batch: "Batch | None", owner: type) -> Tensor | None:
        if batch is None:
            return None  # `dataclass` asks the class for the default
        routes = batch.unjoined_routes
        if isinstance(routes, Stretches):
            routes = routes.join()
            self.__set__(batch, routes)
        return routes

    def __set__(self, batch: "Batch", routes: Field | None) -> None:
        vars(batch)["routes"] = routes


@dataclass(frozen=True, eq=False)
class Batch:
    """S ragged sequences of N tokens in all, R of which are response tokens: sampled by the policy, and trained.

    For the prompts a b and c, with the responses x and y z:

        tokens              a b x c y z
        is_response         F F T F T T
        lengths             3     3
        starts              0     3

        a per-token field   x y z
        sequence_of_token   0 1 1
        response_lengths    1 2
        response_starts     0 1
    """

    tokens: Tensor  # [N]
    is_response: Tensor  # [N]; never a sequence's first token
    lengths: Tensor  # [S]
    groups: Tensor  # [S]; equal for the samples of one prompt
    per_token: dict[str, Tensor] | _TokenFields = field(default_factory=dict)  # each [R, ...]
    per_sequence: dict[str, Tensor] = field(default_factory=dict)  # each [S, ...]
    routes: _Routes = _Routes()  # [N, layers, top-k], or None: the experts that the generator chose for each token

    @classmethod
    def from_sequences(cls, prompts: Sequence[Ids], responses: Sequence[Ids], groups: Ids | None = None) -> Self:
        """One sequence for each prompt and response. Without `groups`, each is a group of its own."""
        groups = torch.arange(len(prompts)) if groups is None else torch.as_tensor(groups)
        if not len(prompts) == len(responses) == len(groups) > 0:
            raise InputError(f"A batch got {len(prompts)} prompts, {len(responses)} responses, {len(groups)} groups.")
        if any(len(prompt) == 0 for prompt in prompts):
            raise InputError("Every prompt needs a token, from which its response's first token is predicted.")
        parts = []
        for prompt, response in zip(prompts, responses, strict=True):
            parts.append(torch.as_tensor(prompt, dtype=torch.int32))
            parts.append(torch.as_tensor(response, dtype=torch.int32))
        part_lengths = torch.tensor([len(part) for part in parts])
        part_is_response = torch.tensor([False, True]).repeat(len(prompts))
        return cls(
            tokens=torch.cat(parts),
            is_response=part_is_response.repeat_interleave(part_lengths),
            lengths=part_lengths.view(-1, 2).sum(1),
            groups=groups,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __contains__(self, name: str) -> bool:
        return name in self.per_token or name in self.per_sequence

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(f"The batch has no field {name}.{nearest(name, [*self.per_token, *self.per_sequence])}")
        return self.per_sequence[name] if name in self.per_sequence else self.per_token[name]

    @property
    def unjoined_routes(self) -> Field | None:
        routes: Field | None = vars(self)["routes"]
        return routes

    @property
    def arrays(self) -> list[Array]:
        """Those that its fields have stretches of. Some may come more than once."""
        fields = [self.unjoined_routes, *self._unjoined_per_token.values()]
        return [stretch.array for values in fields if isinstance(values, Stretches) for stretch in values]

    @cached_property
    def starts(self) -> Tensor:
        """[S]: the index of each sequence's first token."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def response_starts(self) -> Tensor:
        """[S]: the index of each sequence's first value in a per-token field."""
        return self.response_lengths.cumsum(0) - self.response_lengths

    @cached_property
    def response_lengths(self) -> Tensor:
        """[S]"""
        last_tokens = self.lengths.cumsum(0) - 1
        response_ends = self.is_response.cumsum(0, dtype=torch.int32)[last_tokens].long()
        return response_ends.diff(prepend=response_ends.new_zeros(1))

    @cached_property
    def response_tokens(self) -> int:
        """R"""
        return int(self.response_lengths.sum())

    @cached_property
    def sequence_of_token(self) -> Tensor:
        """[R]: the index of each response token's sequence."""
        return torch.repeat_interleave(self.response_lengths)

    def with_token_fields(self, **fields: Field) -> Self:
        for name, values in fields.items():
            if isinstance(values, Stretches):
                _check_stretches(name, values, self.response_lengths)
            else:
                fields[name] = _checked_field(name, values, self.response_tokens, "response tokens")
        return self._with_per_token({**self._unjoined_per_token, **fields})

    def with_sequence_fields(self, **fields: Tensor) -> Self:
        fields = {name: _checked_field(name, values, len(self), "sequences") for name, values in fields.items()}
        return self._replace(per_sequence=self.per_sequence | fields)

    def without(self, *names: str) -> Self:
        """Without any fields of these names, of which one may be "routes"."""
        per_token = {name: values for name, values in self._unjoined_per_token.items() if name not in names}
        per_sequence = {name: values for name, values in self.per_sequence.items() if name not in names}
        routes = None if "routes" in names else self.unjoined_routes
        return self._with_per_token(per_token)._replace(per_sequence=per_sequence, routes=routes)

    def spread(self, values: Tensor) -> Tensor:
        """[S] -> [R]: each sequence's value on each of its response tokens."""
        return values[self.sequence_of_token]

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[R] -> [S]"""
        return values.new_zeros(len(self)).index_add(0, self.sequence_of_token, values)

    def mean_by_sequence(self, values: Tensor) -> Tensor:
        """[R] -> [S]"""
        return self.sum_by_sequence(values) / self.response_lengths.clamp(min=1)

    def split_by_sequence(self, values: Tensor) -> tuple[Tensor, ...]:
        """[R] -> S tensors"""
        return values.split(self.response_lengths.tolist())

    def select(self, sequences: Tensor) -> Self:
        """The batch of these sequences, given by index or by mask."""
        if sequences.dtype == torch.bool and sequences.all():
            return self
        token_slices = _slices(self.starts[sequences], self.lengths[sequences])
        response_slices = _slices(self.response_starts[sequences], self.response_lengths[sequences])
        indices = torch.arange(len(self))[sequences].tolist()

        def take(values: Field, slices: list[slice]) -> Field:
            return values.select(indices) if isinstance(values, Stretches) else _take(values, slices)

        routes = self.unjoined_routes
        selected = type(self)(
            tokens=_take(self.tokens, token_slices),
            is_response=_take(self.is_response, token_slices),
            lengths=self.lengths[sequences],
            groups=self.groups[sequences],
            per_sequence={name: values[sequences] for name, values in self.per_sequence.items()},
            routes=None if routes is None else take(routes, token_slices),
        )
        per_token = {name: take(values, response_slices) for name, values in self._unjoined_per_token.items()}
        return selected._with_per_token(per_token)

    def by_episode(self) -> Self:
        """With each episode as one sequence, and no routes: for advantages and weights, and not for a model.

        An agent's episode may have several branches, each a sequence. The field "episodes" is then equal for them, and
        they lie together, so per-token fields keep their order. Their other per-sequence fields are equal too.
        """
        if "episodes" not in self:
            return self
        _, episode_of_sequence, branches = self["episodes"].unique_consecutive(return_inverse=True, return_counts=True)
        firsts = branches.cumsum(0) - branches
        joined = type(self)(
            tokens=self.tokens,
            is_response=self.is_response,
            lengths=self.lengths.new_zeros(len(firsts)).index_add(0, episode_of_sequence, self.lengths),
            groups=self.groups[firsts],
            per_sequence={name: values[firsts] for name, values in self.per_sequence.items()},
        )
        return joined._with_per_token(dict(self._unjoined_per_token))

    def split_groups(self, count: int) -> list[Self]:
        """Up to `count` disjoint batches of whole groups."""
        shares = self.groups.unique().tensor_split(count)
        return [self.select(torch.isin(self.groups, share)) for share in shares if len(share)]

    def to(self, device: torch.device) -> Self:
        """Without the routes, which no loss needs."""
        moved = type(self)(
            self.tokens.to(device),
            self.is_response.to(device),
            self.lengths.to(device),
            self.groups.to(device),
            {name: values.to(device) for name, values in self.per_token.items()},
            {name: values.to(device) for name, values in self.per_sequence.items()},
        )
        # Fill these cached properties from the host: working them out on a GPU would stall the device.
        vars(moved).update(sequence_of_token=self.sequence_of_token.to(device), response_tokens=self.response_tokens)
        return moved

    @property
    def _unjoined_per_token(self) -> Mapping[str, Field]:
        return self.per_token.data if isinstance(self.per_token, _TokenFields) else self.per_token

    def _with_per_token(self, fields: Mapping[str, Field]) -> Self:
        """A plain `dict` serves unless one of them is yet to be joined."""
        has_stretches = any(isinstance(values, Stretches) for values in fields.values())
        return self._replace(per_token=_TokenFields(fields) if has_stretches else fields)  # type: ignore[arg-type]

    def _replace(self, **fields: object) -> Self:
        """Unlike `dataclasses.replace`, it keeps the cached properties, and does not read the routes."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed


def _slices(starts: Tensor, lengths: Tensor) -> list[slice]:
    ends = starts + lengths
    return [slice(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _take(values: Tensor, slices: list[slice]) -> Tensor:
    """By slices: an index for each token would take more time and memory than the tokens do."""
    if not slices:
        return values[:0].clone()  # a view would be pickled with all of its storage
    return torch.cat([values[one] for one in slices])


def ragged_offsets(lengths: Tensor) -> Tensor:
    """Each element's place in its row. The lengths 3 0 2 give 0 1 2 0 1."""
    row_starts = lengths.cumsum(0) - lengths
    return torch.arange(int(lengths.sum())) - row_starts.repeat_interleave(lengths)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """For how many rows from the start the two are equal."""
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).any(axis=tuple(range(1, first.ndim)))
    return int(differs.argmax()) if differs.any() else length


def _checked_field(name: str, values: Tensor, size: int, unit: str) -> Tensor:
    if len(values) != size:
        raise InputError(f"The field {name} has {len(values)} values, but the batch has {size} {unit}.")
    return torch.as_tensor(values)


def _check_stretches(name: str, values: Stretches, response_lengths: Tensor) -> None:
    lengths = [sum(stop - start for _, start, stop in stretches) for stretches in values.by_sequence]
    if lengths != response_lengths.tolist():
        raise InputError(f"The field {name} does not have a value for each response token of each sequence.")
