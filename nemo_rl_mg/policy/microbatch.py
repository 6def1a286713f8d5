"""A micro-batch, laid out as Megatron's model takes it on one rank."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch, ragged_offsets
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.context import context_indices
from nemo_rl_mg.models.fp8 import token_multiple
from nemo_rl_mg.models.shape import Shape
from nemo_rl_mg.policy.packing import plan_microbatches
from nemo_rl_mg.policy.sharing import Copies, shared_lengths


@dataclass(frozen=True)
class Microbatch:
    """B rows, of which this context-parallel rank has T tokens each. Packed sequences are one row."""

    batch: Batch
    tokens: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    counts: Tensor  # [T, B]: how many of the batch's tokens each stands for. 0 for padding.
    scored: Tensor  # [r]: which of the [T, B] hidden states predict a response token...
    targets: Tensor  # [r]: ...that token...
    slots: Tensor  # [r]: ...and its place among the batch's response tokens
    routes: Tensor | None  # [T, B, layers, top-k]
    packing: Any  # Megatron's description of a pack, or None
    work: dict[str, int]  # on all context-parallel ranks together, without padding


def input_lengths(batch: Batch, recipe: ResolvedRecipe) -> Tensor:
    """A sequence's last token predicts nothing, and is left out. Context parallelism cuts the rest in equal pieces."""
    return _round_up((batch.lengths - 1).clamp(min=1), _pieces(recipe))


def plan(batch: Batch, recipe: ResolvedRecipe, shape: Shape) -> list[list[list[int]]]:
    """The sequences of each micro-batch of each data-parallel rank."""
    parallel, savings = recipe.parallel, torch.zeros_like(batch.lengths)
    if recipe.train.share_prompts and len(batch):
        # A copy still takes some memory: its keys and values, or all of a scan's inputs.
        leaders, prompts = shared_lengths(batch)
        prompts = prompts.scatter_reduce(0, leaders, prompts, "amin")[leaders]
        savings = (prompts * (1 / 2 if shape.is_hybrid else 15 / 16)).long()
    return plan_microbatches(
        input_lengths(batch, recipe).tolist(),
        batch.groups.tolist(),
        savings.tolist(),
        ranks=recipe.data_parallel,
        budget=int(recipe.train.tokens_per_microbatch),
        hidden_size=shape.hidden_size,
        packed=bool(recipe.train.packing),
        multiple=parallel.pipeline if parallel.virtual_pipeline > 1 else 1,  # the interleaved schedule needs it
    )


def lay_out(batch: Batch, recipe: ResolvedRecipe, context_rank: int, device: torch.device) -> Microbatch:
    """An empty batch becomes a little padding, so that its rank still takes part in every collective."""
    multiple = _pieces(recipe) * token_multiple(recipe)
    room = input_lengths(batch, recipe) if len(batch) else torch.tensor([multiple])
    if recipe.train.packing:
        room[-1] += -room.sum() % multiple
    else:
        room = torch.full_like(room, int(_round_up(room.max(), multiple)))
    bounds, positions = [0, *room.cumsum(0).tolist()], ragged_offsets(room)
    starts = torch.tensor(bounds[:-1])

    # Each place of the sequences end to end holds one of the batch's tokens, or padding, which is −1.
    places = starts[: len(batch)].repeat_interleave(batch.lengths) + ragged_offsets(batch.lengths)
    inputs = torch.ones_like(batch.is_response).index_fill_(0, batch.starts + batch.lengths - 1, False).nonzero()[:, 0]
    held = torch.full_like(positions, -1).index_put_((places[inputs],), inputs)

    # A place is computed where its original is. This rank has some of those that are their own.
    everywhere = torch.arange(bounds[-1])
    shared = _shared(batch, token_multiple(recipe)) if recipe.train.share_prompts and len(batch) else None
    originals = everywhere
    if shared:
        leader, length = (values.repeat_interleave(room) for values in shared)
        originals = everywhere.where(positions >= length, starts[leader] + positions)
    is_own = originals == everywhere
    mine = is_own.nonzero()[:, 0] if shared else context_indices(bounds, recipe.parallel.context, context_rank)
    mine = mine.view(1 if recipe.train.packing else len(room), -1)
    state_at = torch.full_like(positions, -1).index_put_((mine.T.flatten(),), torch.arange(mine.numel()))[originals]
    counts = torch.zeros(bounds[-1]).index_add_(0, originals, (held >= 0).float())

    scored = state_at[places[batch.is_response] - 1]
    slots = (scored >= 0).nonzero()[:, 0]
    tokens = torch.cat([batch.tokens.long(), torch.zeros(1, dtype=torch.long)])[held[mine]]
    tensors = tokens, positions[mine], counts[mine.T], scored[slots], batch.tokens[batch.is_response][slots], slots
    routes = None
    if batch.routes is not None:
        padding = torch.arange(batch.routes.shape[2]).to(batch.routes).expand(1, *batch.routes.shape[1:])
        routes = torch.cat([batch.routes, padding])[held[mine.T]].to(device)
    pack = _describe_pack(room, room, device) if recipe.train.packing else None
    if shared:
        indices = (tensor.to(device) for tensor in (state_at, mine[0], positions[mine[0]]))
        copies = Copies(*indices, whole=pack, queries=_describe_pack(room - shared[1], room, device))  # type: ignore[misc]
        as_one = torch.tensor([mine.numel()])
        pack = _describe_pack(as_one, as_one, device)
        pack.copies, pack.seq_idx = copies, copies.whole.seq_idx  # so a mixer that misses the copies fails
    work = {"computed": int((counts > 0).sum()), "attended": int((positions + 1)[counts > 0].sum())}
    return Microbatch(batch.to(device), *(tensor.to(device) for tensor in tensors), routes, pack, work)  # type: ignore[arg-type, call-arg]


def _shared(batch: Batch, multiple: int) -> tuple[Tensor, Tensor] | None:
    """[S] each: whose tokens a sequence starts with, and how many. It keeps one, and `multiple` divides the total."""
    leaders, prompts = shared_lengths(batch)
    so_far = (prompts.minimum(batch.lengths - 2).clamp(min=0) * (leaders != torch.arange(len(batch)))).cumsum(0)
    so_far = so_far.clamp(max=so_far[-1] - so_far[-1] % multiple)
    return (leaders, so_far.diff(prepend=so_far.new_zeros(1))) if so_far[-1] else None


def _describe_pack(queries: Tensor, keys: Tensor, device: torch.device) -> Any:
    """From each sequence's lengths. Padding counts as the end of its sequence, where nothing real can see it."""
    from megatron.core.packed_seq_params import PackedSeqParams

    edges = [torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device) for lengths in (queries, keys)]
    sequence_of_token = torch.repeat_interleave(keys).int()[None].to(device)
    pack = PackedSeqParams("thd", *edges, *edges, int(queries.max()), int(keys.max()), seq_idx=sequence_of_token)
    pack.total_tokens = int(keys.sum())
    pack.lengths = tuple(queries.tolist()), tuple(keys.tolist())  # on the host, for the portable layers
    return pack


def _pieces(recipe: ResolvedRecipe) -> int:
    return 2 * recipe.parallel.context if recipe.parallel.context > 1 else 1


def _round_up(values: Tensor, multiple: int) -> Tensor:
    return values + -values % multiple
