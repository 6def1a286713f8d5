"""The one batch type, from the generator to the loss."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from nemo_rl_mg.errors import InputError, nearest

Ids = Sequence[int] | Tensor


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
    per_token: dict[str, Tensor] = field(default_factory=dict)  # each [R, ...]
    per_sequence: dict[str, Tensor] = field(default_factory=dict)  # each [S, ...]
    routes: Tensor | None = None  # [N, layers, top-k]: the experts that the generator chose for each token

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
        fields = self.per_token | self.per_sequence
        if name not in fields:
            raise KeyError(f"The batch has no field {name}.{nearest(name, fields)}")
        return fields[name]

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

    def with_token_fields(self, **fields: Tensor) -> Self:
        fields = _checked_fields(fields, self.response_tokens, "response tokens")
        return self._replace(per_token=self.per_token | fields)

    def with_sequence_fields(self, **fields: Tensor) -> Self:
        fields = _checked_fields(fields, len(self), "sequences")
        return self._replace(per_sequence=self.per_sequence | fields)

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
        return type(self)(
            tokens=_take(self.tokens, token_slices),
            is_response=_take(self.is_response, token_slices),
            lengths=self.lengths[sequences],
            groups=self.groups[sequences],
            per_token={name: _take(values, response_slices) for name, values in self.per_token.items()},
            per_sequence={name: values[sequences] for name, values in self.per_sequence.items()},
            routes=None if self.routes is None else _take(self.routes, token_slices),
        )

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

    def _replace(self, **fields: dict[str, Tensor]) -> Self:
        """Unlike `dataclasses.replace`, it keeps the cached properties."""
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


def _checked_fields(fields: dict[str, Tensor], size: int, unit: str) -> dict[str, Tensor]:
    for name, values in fields.items():
        if len(values) != size:
            raise InputError(f"The field {name} has {len(values)} values, but the batch has {size} {unit}.")
    return {name: torch.as_tensor(values) for name, values in fields.items()}
