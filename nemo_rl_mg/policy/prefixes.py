"""Finds the prompt tokens that a group's sequences have in common. `sharing` has the model compute them once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch, ragged_offsets

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams


class SharedPrefixes(NamedTuple):
    """Sequence i starts with the same `lengths[i]` tokens as sequence `leaders[i]`."""

    leaders: Tensor  # [S]: the first sequence of its group
    lengths: Tensor  # [S]


@dataclass(frozen=True)
class SharedPrefixIndex:
    """Goes between a pack's N tokens and the D distinct ones that the model computes.

    For two sequences with the prompt a b c:

        all tokens       a b c x a b c z
        expand           0 1 2 3 0 1 2 4      distinct[expand] gives all tokens

        distinct tokens  a b c x z
        deduplicate      0 1 2 3 7            all[deduplicate] gives the distinct tokens
        positions        0 1 2 3 3
    """

    expand: Tensor  # [N]
    deduplicate: Tensor  # [D]
    positions: Tensor  # [D]: each token's position in its own sequence
    full_pack: "PackedSeqParams"  # N queries and N keys
    attention_pack: "PackedSeqParams"  # D queries and N keys


def shared_prompts(batch: Batch) -> SharedPrefixes:
    """A sequence shares its whole prompt if its group's leader has the same one, and otherwise nothing.

    groups   7      7      7      2
    prompts  a b c  a b c  a x c  a b c
    leaders  0      0      0      3
    lengths  3      3      0      3
    """
    leaders = _group_leaders(batch)
    lengths = _prompt_lengths(batch)
    lengths = lengths.where(lengths == lengths[leaders], 0)

    # Compare each token of the remaining prompts with the leader's token at the same position.
    sequence_of_token = torch.repeat_interleave(lengths)
    positions = ragged_offsets(lengths)
    own_tokens = batch.tokens[batch.starts[sequence_of_token] + positions]
    leader_tokens = batch.tokens[batch.starts[leaders][sequence_of_token] + positions]
    differing_sequences = sequence_of_token[own_tokens != leader_tokens]
    return SharedPrefixes(leaders, lengths.index_fill(0, differing_sequences, 0))


def prefixes_to_skip(batch: Batch, multiple: int, looks_ahead: bool = False) -> SharedPrefixes | None:
    """The tokens that a micro-batch leaves to their leaders to compute, or None if there are none.

    `multiple` divides their total, so that it still divides the tokens that remain. With a multiple of 4:

        shared prompts   3 3 3 3
        without leader   0 3 3 3
        running total    0 3 6 9
        capped at 8      0 3 6 8
        lengths          0 3 3 2
    """
    leaders, lengths = shared_prompts(batch)
    if looks_ahead:  # a draft layer gets the next token too, and after a prompt's last that is each sample's own
        lengths = lengths - 1
    # A sequence's last token is no input, and it must keep one input as its query.
    lengths = lengths.minimum(batch.lengths - 2).clamp(min=0)
    is_leader = leaders == torch.arange(len(batch))
    lengths = lengths.masked_fill(is_leader, 0)

    running_total = lengths.cumsum(0)
    total = running_total[-1] - running_total[-1] % multiple
    if total == 0:
        return None
    running_total = running_total.clamp(max=total)
    return SharedPrefixes(leaders, running_total.diff(prepend=running_total.new_zeros(1)))


def _group_leaders(batch: Batch) -> Tensor:
    """[S]: the index of the first sequence in each sequence's group."""
    _, group_numbers = batch.groups.unique(return_inverse=True)
    first_of_group = torch.full_like(group_numbers, len(batch))
    first_of_group.scatter_reduce_(0, group_numbers, torch.arange(len(batch)), "amin")
    return first_of_group[group_numbers]


def _prompt_lengths(batch: Batch) -> Tensor:
    """[S]: the tokens before each sequence's first response token, or 0 if it has none."""
    response_indices = batch.is_response.nonzero()[:, 0]
    # If the last sequences have no response, their `response_starts` are one past the end.
    response_indices = torch.cat([response_indices, batch.starts.new_zeros(1)])
    lengths = response_indices[batch.response_starts] - batch.starts
    return lengths.where(batch.response_lengths > 0, 0)
