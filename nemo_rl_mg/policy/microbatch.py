"""A micro-batch, laid out as Megatron's model takes it on one rank.

The sequences' inputs make one line, and an index into that is a *place*. They lie end to end, each followed by its
padding, or else as a prefix tree, where several tokens have one place. Under context parallelism a rank computes only
its own pieces of the line.

For two sequences with the shared prompt a b c, the responses x y and z w, and no padding:

    the batch's tokens   a b c x y a b c z w
    place_of_token       0 1 2 3 - 0 1 2 4 -     a last token predicts nothing, and is left out

    place                0 1 2 3 4
    token_at             0 1 2 3 8               its index in the batch, or −1 for padding
    Microbatch.tokens    a b c x z
    positions            0 1 2 3 3
    Microbatch.counts    2 2 2 1 1

    Microbatch.targets   x y z w
    Microbatch.scored    2 3 2 4                 the hidden state of c predicts both x and z
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.batch import Batch, Field, Stretches, ragged_offsets
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.context import context_indices
from nemo_rl_mg.models.fp8 import token_multiple
from nemo_rl_mg.models.prefix_tree import NO_PARENT, PrefixTree
from nemo_rl_mg.models.shape import Shape
from nemo_rl_mg.policy.packing import Bin, plan_microbatches
from nemo_rl_mg.policy.prefixes import find_prefixes, tree_line

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams

# A tree takes other kernels than plain sequences do, which are not worth it for less than this share of the tokens.
LEAST_SAVED_SHARE = 1 / 32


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
    kept_ids: Tensor | None  # [r, K], on the host, which picks this rank's ids from them with no wait for the device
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


class _Line(NamedTuple):
    token_at: Tensor  # [places]
    positions: Tensor  # [places]
    place_of_token: Tensor  # [N]
    lengths: Tensor  # of the sequences that the model takes it for
    parents: Tensor | None = None  # [places], if it is a tree


def plan(batch: Batch, recipe: ResolvedRecipe, shape: Shape) -> list[list[Bin]]:
    """The sequences of each micro-batch of each data-parallel rank."""
    is_interleaved = recipe.parallel.virtual_pipeline > 1
    prefixes = None
    if recipe.train.share_prompts and len(batch):
        prefixes = find_prefixes(batch, looks_ahead=recipe.model.train_mtp, reads_routes=False)
    return plan_microbatches(
        input_lengths(batch, recipe).tolist(),
        batch.groups.tolist(),
        prefixes,
        ranks=recipe.data_parallel,
        budget=int(recipe.train.tokens_per_microbatch),
        hidden_size=shape.hidden_size,
        packed=bool(recipe.train.packing),
        multiple=recipe.parallel.pipeline if is_interleaved else 1,  # the interleaved schedule needs it
    )


def lay_out(batch: Batch, recipe: ResolvedRecipe, context_rank: int, device: torch.device) -> Microbatch:
    """An empty batch becomes a little padding, so that its rank still takes part in every collective."""
    line = _as_tree(batch, recipe) or _end_to_end(batch, recipe)
    bounds = [0, *line.lengths.cumsum(0).tolist()]
    rows = 1 if recipe.train.packing else len(line.lengths)
    local_places = context_indices(bounds, recipe.parallel.context, context_rank).view(rows, -1)

    # Megatron takes tokens as [B, T], but its hidden states are [T, B].
    hidden_state_at = torch.full_like(line.token_at, -1)
    hidden_state_at[local_places.T.flatten()] = torch.arange(local_places.numel())

    # A response token is predicted at the place of the token before it, which another context-parallel rank may have.
    responses = batch.is_response.nonzero()[:, 0]
    predictors = hidden_state_at[line.place_of_token[responses - 1]]
    response_indices = (predictors >= 0).nonzero()[:, 0]

    counts = torch.bincount(line.place_of_token[line.place_of_token >= 0], minlength=bounds[-1]).float()
    is_computed = counts > 0

    routes = None
    if batch.unjoined_routes is not None:
        routes = HostRoutes(batch.unjoined_routes, line.token_at[local_places.T])

    drafts = None
    if recipe.model.train_mtp and ("loss_weights" in batch or not len(batch)):
        drafts = _drafts(batch, line.token_at[local_places.T], hidden_state_at, line.place_of_token, device)

    return Microbatch(
        batch=batch.to(device),
        tokens=_take_tokens(batch.tokens, line.token_at[local_places]).to(device),
        positions=line.positions[local_places].to(device),
        counts=counts[local_places.T].to(device),
        scored=predictors[response_indices].to(device),
        targets=batch.tokens[responses[response_indices]].to(device),
        response_indices=response_indices.to(device),
        kept_ids=batch["kept_ids"][response_indices] if "kept_ids" in batch else None,
        routes=routes,
        drafts=drafts,
        packed_seq_params=_packed_seq_params(line, device) if recipe.train.packing else None,
        computed_tokens=int(is_computed.sum()),
        attention_pairs=int((line.positions + 1)[is_computed].sum()),
    )


def _end_to_end(batch: Batch, recipe: ResolvedRecipe) -> _Line:
    lengths = _padded_lengths(batch, recipe)
    starts = (lengths.cumsum(0) - lengths)[: len(batch)]  # an empty batch has padding, and no sequence
    place_of_token = starts.repeat_interleave(batch.lengths) + ragged_offsets(batch.lengths)
    place_of_token[batch.starts + batch.lengths - 1] = -1
    inputs = (place_of_token >= 0).nonzero()[:, 0]
    token_at = torch.full((int(lengths.sum()),), -1)
    token_at[place_of_token[inputs]] = inputs
    return _Line(token_at, ragged_offsets(lengths), place_of_token, lengths)


def _as_tree(batch: Batch, recipe: ResolvedRecipe) -> _Line | None:
    """None if that would save too little. Its padding is one more sequence, at its end."""
    if not recipe.train.share_prompts or len(batch) < 2:
        return None
    prefixes = find_prefixes(batch, looks_ahead=recipe.model.train_mtp)
    if sum(prefixes.shared) <= LEAST_SAVED_SHARE * len(batch.tokens):
        return None
    tree = tree_line(batch, prefixes)
    distinct = len(tree.token_at)
    length = _round_up(torch.tensor([distinct]), _context_pieces(recipe) * token_multiple(recipe))
    padding = torch.arange(int(length) - distinct)
    return _Line(
        token_at=F.pad(tree.token_at, (0, len(padding)), value=-1),
        positions=torch.cat([tree.positions, padding]),
        place_of_token=tree.place_of_token,
        lengths=length,
        parents=torch.cat([tree.parents, torch.where(padding == 0, NO_PARENT, distinct + padding - 1)]),
    )


def _drafts(
    batch: Batch, token_at: Tensor, hidden_state_at: Tensor, place_of_token: Tensor, device: torch.device
) -> Drafts:
    """`token_at` is [T, B], of this rank's places."""
    next_tokens = _take_tokens(batch.tokens, torch.where(token_at >= 0, token_at + 1, -1))
    responses = batch.is_response.nonzero()[:, 0]
    has_room = ragged_offsets(batch.lengths)[responses] >= 2  # for a draft, within its own sequence
    drafters = hidden_state_at[place_of_token[(responses - 2).clamp(min=0)]]
    is_own = has_room & (drafters >= 0)
    weights = batch["loss_weights"] if len(batch) else torch.zeros(0)
    fields = next_tokens, drafters[is_own], batch.tokens[responses][is_own], weights[is_own]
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


def _take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """`tokens[indices]`, where −1 gives the id 0."""
    padding = torch.zeros(1, dtype=torch.long)
    return torch.cat([tokens.long(), padding])[indices]


def _packed_seq_params(line: _Line, device: torch.device) -> "PackedSeqParams":
    """Padding counts as the end of its sequence, where nothing real can see it."""
    from megatron.core.packed_seq_params import PackedSeqParams

    cu_seqlens = _cu_seqlens(line.lengths, device)
    pack = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        cu_seqlens_q_padded=cu_seqlens,
        cu_seqlens_kv_padded=cu_seqlens,
        max_seqlen_q=int(line.lengths.max()),
        max_seqlen_kv=int(line.lengths.max()),
        seq_idx=torch.repeat_interleave(line.lengths).int()[None].to(device),
    )
    # Given this, the constructor would work out `seq_idx` again, on the device.
    pack.total_tokens = len(line.token_at)
    pack.lengths = tuple(line.lengths.tolist())  # on the host, for the portable layers
    if line.parents is not None:
        pack.prefix_tree = vars(cu_seqlens)["prefix_tree"] = PrefixTree(line.parents, line.positions, device)
    return pack


def _cu_seqlens(lengths: Tensor, device: torch.device) -> Tensor:
    """The lengths 5 2 3 give 0 5 7 10."""
    return F.pad(lengths.cumsum(0), (1, 0)).int().to(device)


def _context_pieces(recipe: ResolvedRecipe) -> int:
    """Into how many pieces a sequence is cut: two for each context-parallel rank."""
    return 2 * recipe.parallel.context if recipe.parallel.context > 1 else 1


def _round_up(values: Tensor, multiple: int) -> Tensor:
    return (values + multiple - 1) // multiple * multiple
