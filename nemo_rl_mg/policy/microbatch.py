"""A micro-batch, laid out as Megatron's model takes it on one rank.

The sequences' inputs are put end to end, each followed by its padding. An index into that line is a *place*. A rank
computes some of the places: under context parallelism its own pieces, and with prompt sharing all but the copies.

For two sequences with the shared prompt a b c, the responses x y and z w, and no padding:

    the batch's tokens   a b c x y a b c z w

    place                0 1 2 3 4 5 6 7
    input                a b c x a b c z       a last token predicts nothing, and is left out
    token_at             0 1 2 3 5 6 7 8       its index in the batch, or −1 for padding
    positions            0 1 2 3 0 1 2 3
    originals            0 1 2 3 0 1 2 7       the place that is computed for it
    hidden_state_at      0 1 2 3 0 1 2 4       which of this rank's hidden states that gives, or −1

    local_places         0 1 2 3 7             what this rank computes
    Microbatch.tokens    a b c x z
    Microbatch.counts    2 2 2 1 1

    Microbatch.targets   x y z w
    Microbatch.scored    2 3 2 4               the hidden state of c predicts both x and z
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.batch import Batch, Field, Stretches, ragged_offsets
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.context import context_indices
from nemo_rl_mg.models.fp8 import token_multiple
from nemo_rl_mg.models.shape import Shape
from nemo_rl_mg.policy.packing import Bin, plan_microbatches
from nemo_rl_mg.policy.prefixes import SharedPrefixes, SharedPrefixIndex, prefixes_to_skip, shared_prompts

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams

# The share of a prompt token's memory that sharing saves. A copy still takes some: its keys and values, or all of a
# scan's inputs.
SAVED_IN_TRANSFORMER = 15 / 16
SAVED_IN_HYBRID = 1 / 2


@dataclass(frozen=True)
class HostRoutes:
    """A micro-batch's routes in all layers, of which a pipeline stage takes only its own to its device."""

    of_batch: Field  # [N, layers, top-k]
    token_at: Tensor  # [T, B]: an index into those, or −1 for padding

    def of_layers(self, layers: list[int]) -> Tensor:
        """[T, B, these layers, top-k]. Padding gets the first experts, since it too needs top-k different ones."""
        routes = self.of_batch.join(layers) if isinstance(self.of_batch, Stretches) else self.of_batch[:, layers]
        top_k = routes.shape[2]
        padding = torch.arange(top_k).to(routes).expand(1, len(layers), top_k)
        return torch.cat([routes, padding])[self.token_at]


@dataclass(frozen=True)
class Drafts:
    """What the multi-token prediction layer needs. This rank drafts d of the response tokens."""

    next_tokens: Tensor  # [T, B]: the token after each input
    scored: Tensor  # [d]: which of the flattened [T, B] places are two before a response token...
    targets: Tensor  # [d]: ...that token...
    loss_weights: Tensor  # [d]: ...and its weight


@dataclass(frozen=True, eq=False)
class Microbatch:
    """B rows, of which this context-parallel rank has T tokens each. Packed sequences are one row.

    This rank scores r of the batch's R response tokens.
    """

    batch: Batch
    tokens: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    counts: Tensor  # [T, B]: how many of the batch's tokens each stands for. 0 for padding.
    scored: Tensor  # [r]: which of the flattened [T, B] hidden states predict a response token...
    targets: Tensor  # [r]: ...that token...
    response_indices: Tensor  # [r]: ...and its index among the R
    routes: HostRoutes | None
    drafts: Drafts | None  # only in an update
    packed_seq_params: "PackedSeqParams | None"
    # On all context-parallel ranks together, without padding:
    computed_tokens: int
    attention_pairs: int  # of a query and a key that it sees


def input_lengths(batch: Batch, recipe: ResolvedRecipe) -> Tensor:
    """A sequence's last token predicts nothing, and is left out. Context parallelism cuts the rest in equal pieces."""
    lengths = (batch.lengths - 1).clamp(min=1)
    return _round_up(lengths, _context_pieces(recipe))


def plan(batch: Batch, recipe: ResolvedRecipe, shape: Shape) -> list[list[Bin]]:
    """The sequences of each micro-batch of each data-parallel rank."""
    is_interleaved = recipe.parallel.virtual_pipeline > 1
    return plan_microbatches(
        input_lengths(batch, recipe).tolist(),
        batch.groups.tolist(),
        _savings(batch, recipe, shape).tolist(),
        ranks=recipe.data_parallel,
        budget=int(recipe.train.tokens_per_microbatch),
        hidden_size=shape.hidden_size,
        packed=bool(recipe.train.packing),
        multiple=recipe.parallel.pipeline if is_interleaved else 1,  # the interleaved schedule needs it
    )


def _savings(batch: Batch, recipe: ResolvedRecipe, shape: Shape) -> Tensor:
    """[S]: the tokens of the budget that a sequence saves, in a micro-batch with another of its group."""
    if not recipe.train.share_prompts or not len(batch):
        return torch.zeros_like(batch.lengths)
    leaders, lengths = shared_prompts(batch)
    # Any of a group may come first in a micro-batch, so only what all of them share is sure to be saved.
    shortest_in_group = lengths.scatter_reduce(0, leaders, lengths, "amin")[leaders]
    saved_share = SAVED_IN_HYBRID if shape.is_hybrid else SAVED_IN_TRANSFORMER
    return (shortest_in_group * saved_share).long()


def lay_out(batch: Batch, recipe: ResolvedRecipe, context_rank: int, device: torch.device) -> Microbatch:
    """An empty batch becomes a little padding, so that its rank still takes part in every collective."""
    padded_lengths = _padded_lengths(batch, recipe)
    bounds = [0, *padded_lengths.cumsum(0).tolist()]
    starts = torch.tensor(bounds[:-1])
    places = torch.arange(bounds[-1])
    positions = ragged_offsets(padded_lengths)

    # An empty batch has the start of its padding, and no sequence.
    place_of_token = starts[: len(batch)].repeat_interleave(batch.lengths) + ragged_offsets(batch.lengths)
    token_at = _token_at_each_place(batch, place_of_token, len(places))

    # Choose the places that this rank computes. A recipe never shares prompts under context parallelism.
    prefixes = None
    if recipe.train.share_prompts and len(batch):
        prefixes = prefixes_to_skip(batch, token_multiple(recipe), looks_ahead=recipe.model.train_mtp)
    if prefixes is None:
        originals = places
        local_places = context_indices(bounds, recipe.parallel.context, context_rank)
    else:
        leader_starts = starts[prefixes.leaders].repeat_interleave(padded_lengths)
        is_copy = positions < prefixes.lengths.repeat_interleave(padded_lengths)
        originals = torch.where(is_copy, leader_starts + positions, places)
        local_places = (originals == places).nonzero()[:, 0]
    rows = 1 if recipe.train.packing else len(padded_lengths)
    local_places = local_places.view(rows, -1)

    # Megatron takes tokens as [B, T], but its hidden states are [T, B].
    hidden_state_at = torch.full_like(places, -1)
    hidden_state_at[local_places.T.flatten()] = torch.arange(local_places.numel())
    hidden_state_at = hidden_state_at[originals]

    # A response token is predicted at the place before its own, which another context-parallel rank may have.
    predictors = hidden_state_at[place_of_token[batch.is_response] - 1]
    response_indices = (predictors >= 0).nonzero()[:, 0]

    counts = torch.zeros(len(places)).index_add_(0, originals, (token_at >= 0).float())
    is_computed = counts > 0

    if prefixes is not None:
        pack = _shared_pack(prefixes, padded_lengths, hidden_state_at, local_places[0], positions, device)
    elif recipe.train.packing:
        pack = _packed_seq_params(padded_lengths, padded_lengths, device)
    else:
        pack = None

    routes = None
    if batch.unjoined_routes is not None:
        routes = HostRoutes(batch.unjoined_routes, token_at[local_places.T])

    drafts = None
    if recipe.model.train_mtp and ("loss_weights" in batch or not len(batch)):
        drafts = _drafts(batch, token_at[local_places.T], hidden_state_at, place_of_token, device)

    return Microbatch(
        batch=batch.to(device),
        tokens=_take_tokens(batch.tokens, token_at[local_places]).to(device),
        positions=positions[local_places].to(device),
        counts=counts[local_places.T].to(device),
        scored=predictors[response_indices].to(device),
        targets=batch.tokens[batch.is_response][response_indices].to(device),
        response_indices=response_indices.to(device),
        routes=routes,
        drafts=drafts,
        packed_seq_params=pack,
        computed_tokens=int(is_computed.sum()),
        attention_pairs=int((positions + 1)[is_computed].sum()),
    )


def _drafts(
    batch: Batch, token_at: Tensor, hidden_state_at: Tensor, place_of_token: Tensor, device: torch.device
) -> Drafts:
    """`token_at` is [T, B], of this rank's places."""
    next_tokens = _take_tokens(batch.tokens, torch.where(token_at >= 0, token_at + 1, -1))
    has_room = ragged_offsets(batch.lengths)[batch.is_response] >= 2  # for a draft, within its own sequence
    drafters = hidden_state_at[(place_of_token[batch.is_response] - 2).clamp(min=0)]
    is_own = has_room & (drafters >= 0)
    weights = batch["loss_weights"] if len(batch) else torch.zeros(0)
    fields = next_tokens, drafters[is_own], batch.tokens[batch.is_response][is_own], weights[is_own]
    return Drafts(*(field.to(device) for field in fields))


def _padded_lengths(batch: Batch, recipe: ResolvedRecipe) -> Tensor:
    """[S]: the places that each sequence takes. A pack is padded at its end, and rows to the longest of them.

    With a multiple of 4, the inputs 5 2 3 take 5 2 5 in a pack, and 8 8 8 as rows.
    """
    multiple = _context_pieces(recipe) * token_multiple(recipe)
    if not len(batch):
        return torch.tensor([multiple])
    lengths = input_lengths(batch, recipe)
    if recipe.train.packing:
        total = lengths.sum()
        lengths[-1] += _round_up(total, multiple) - total
        return lengths
    return torch.full_like(lengths, int(_round_up(lengths.max(), multiple)))


def _token_at_each_place(batch: Batch, place_of_token: Tensor, places: int) -> Tensor:
    """[places]: an index into the batch's tokens, or −1 for padding."""
    last_tokens = batch.starts + batch.lengths - 1
    is_input = torch.ones_like(batch.is_response).index_fill_(0, last_tokens, False)
    inputs = is_input.nonzero()[:, 0]
    token_at = torch.full((places,), -1)
    token_at[place_of_token[inputs]] = inputs
    return token_at


def _take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """`tokens[indices]`, where −1 gives the id 0."""
    padding = torch.zeros(1, dtype=torch.long)
    return torch.cat([tokens.long(), padding])[indices]


def _shared_pack(
    prefixes: SharedPrefixes,
    padded_lengths: Tensor,
    hidden_state_at: Tensor,
    local_places: Tensor,
    positions: Tensor,
    device: torch.device,
) -> "PackedSeqParams":
    """The distinct tokens as one sequence, with the index from which the hooks of `sharing` restore the real ones."""
    index = SharedPrefixIndex(
        expand=hidden_state_at.to(device),
        deduplicate=local_places.to(device),
        positions=positions[local_places].to(device),
        full_pack=_packed_seq_params(padded_lengths, padded_lengths, device),
        attention_pack=_packed_seq_params(padded_lengths - prefixes.lengths, padded_lengths, device),
    )
    one_sequence = torch.tensor([len(local_places)])
    pack = _packed_seq_params(one_sequence, one_sequence, device)
    pack.shared_prefix_index = index
    # Too long for the distinct tokens, so that a mixer that the hooks missed fails.
    pack.seq_idx = index.full_pack.seq_idx
    return pack


def _packed_seq_params(query_lengths: Tensor, key_lengths: Tensor, device: torch.device) -> "PackedSeqParams":
    """From each sequence's lengths. Padding counts as the end of its sequence, where nothing real can see it."""
    from megatron.core.packed_seq_params import PackedSeqParams

    cu_seqlens_q = _cu_seqlens(query_lengths, device)
    cu_seqlens_kv = _cu_seqlens(key_lengths, device)
    sequence_of_token = torch.repeat_interleave(key_lengths)
    pack = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        cu_seqlens_q_padded=cu_seqlens_q,
        cu_seqlens_kv_padded=cu_seqlens_kv,
        max_seqlen_q=int(query_lengths.max()),
        max_seqlen_kv=int(key_lengths.max()),
        seq_idx=sequence_of_token.int()[None].to(device),
    )
    # Given this, the constructor would work out `seq_idx` again, on the device and from the queries.
    pack.total_tokens = int(key_lengths.sum())
    pack.lengths = tuple(query_lengths.tolist()), tuple(key_lengths.tolist())  # on the host, for the portable layers
    return pack


def _cu_seqlens(lengths: Tensor, device: torch.device) -> Tensor:
    """The lengths 5 2 3 give 0 5 7 10."""
    return F.pad(lengths.cumsum(0), (1, 0)).int().to(device)


def _context_pieces(recipe: ResolvedRecipe) -> int:
    """Into how many pieces a sequence is cut: two for each context-parallel rank."""
    return 2 * recipe.parallel.context if recipe.parallel.context > 1 else 1


def _round_up(values: Tensor, multiple: int) -> Tensor:
    return (values + multiple - 1) // multiple * multiple
