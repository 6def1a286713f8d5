"""A micro-batch, laid out as Megatron's model takes it on one rank."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.models.context import context_indices
from nemo_rl_mg.policy.packing import plan_microbatches


@dataclass(frozen=True)
class Microbatch:
    """B rows, of which this context-parallel rank has T tokens each. Packed sequences are one row."""

    batch: Batch
    tokens: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    is_real: Tensor  # [T, B], false for padding
    packing: Any  # Megatron's description of a pack, or None
    scored: Tensor  # [r]: which of the [T, B] hidden states predict a response token...
    targets: Tensor  # [r]: ...that token...
    slots: Tensor  # [r]: ...and its place among the batch's response tokens


def input_lengths(batch: Batch, recipe: Recipe) -> Tensor:
    """A sequence's last token predicts nothing, and is left out. Context parallelism cuts the rest in equal pieces."""
    return _round_up((batch.lengths - 1).clamp(min=1), _pieces(recipe))


def plan(batch: Batch, recipe: Recipe, hidden_size: int) -> list[list[list[int]]]:
    """The sequences of each micro-batch of each data-parallel rank."""
    parallel = recipe.parallel
    return plan_microbatches(
        input_lengths(batch, recipe).tolist(),
        batch.groups.tolist(),
        ranks=recipe.data_parallel,
        budget=int(recipe.train.tokens_per_microbatch),
        hidden_size=hidden_size,
        packed=bool(recipe.train.packing),
        multiple=parallel.pipeline if parallel.virtual_pipeline > 1 else 1,  # the interleaved schedule needs it
    )


def lay_out(batch: Batch, recipe: Recipe, context_rank: int, device: torch.device) -> Microbatch:
    """An empty batch becomes a little padding, so that its rank still takes part in every collective."""
    multiple = _pieces(recipe) * recipe.parallel.tensor
    room = input_lengths(batch, recipe) if len(batch) else torch.tensor([multiple])
    if recipe.train.packing:
        room[-1] += -room.sum() % multiple
    else:
        room = torch.full_like(room, int(_round_up(room.max(), multiple)))
    bounds = [0, *room.cumsum(0).tolist()]
    starts = torch.tensor(bounds[:-1])

    # Every token's place, with the sequences end to end.
    places = torch.arange(len(batch.tokens)) + (starts[: len(batch)] - batch.starts).repeat_interleave(batch.lengths)
    is_input = torch.ones_like(batch.is_response).index_fill_(0, batch.starts + batch.lengths - 1, False)
    tokens = torch.zeros(bounds[-1], dtype=torch.long).index_put_((places[is_input],), batch.tokens[is_input].long())
    is_real = torch.zeros(bounds[-1], dtype=torch.bool).index_fill_(0, places[is_input], True)
    positions = torch.arange(bounds[-1]) - starts.repeat_interleave(room)

    mine = context_indices(bounds, recipe.parallel.context, context_rank).view(
        1 if recipe.train.packing else len(room), -1
    )
    state_at = torch.full((bounds[-1],), -1).index_put_((mine.T.flatten(),), torch.arange(mine.numel()))
    scored = state_at[places[batch.is_response] - 1]
    slots = (scored >= 0).nonzero()[:, 0]
    targets = batch.tokens[batch.is_response][slots]
    return Microbatch(
        batch.to(device),
        *(tensor.to(device) for tensor in (tokens[mine], positions[mine], is_real[mine.T])),
        _describe_pack(bounds, room, device) if recipe.train.packing else None,
        *(tensor.to(device) for tensor in (scored[slots], targets, slots)),
    )


def _describe_pack(bounds: list[int], lengths: Tensor, device: torch.device) -> Any:
    """Padding counts as the end of its sequence, where nothing real can see it."""
    from megatron.core.packed_seq_params import PackedSeqParams

    edges, longest = torch.tensor(bounds, dtype=torch.int32, device=device), int(lengths.max())
    sequence_of_token = torch.repeat_interleave(lengths).int()[None].to(device)
    pack = PackedSeqParams("thd", edges, edges, edges, edges, longest, longest, seq_idx=sequence_of_token)
    pack.total_tokens = bounds[-1]
    pack.bounds = bounds  # on the host, for the portable layers
    return pack


def _pieces(recipe: Recipe) -> int:
    return 2 * recipe.parallel.context if recipe.parallel.context > 1 else 1


def _round_up(values: Tensor, multiple: int) -> Tensor:
    return values + -values % multiple
