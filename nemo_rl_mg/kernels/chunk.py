"""The forward and backward pass of one chunk of tokens."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from nemo_rl_mg.kernels import filters, sparse
from nemo_rl_mg.kernels.logits import Logits
from nemo_rl_mg.kernels.passes import Cut
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.kernels.sparse import Entries
from nemo_rl_mg.scores import Scores

# A top-p set is listed if it is this much smaller than the vocabulary. A larger one is found again from its cut.
SPARSITY = 128


@dataclass(frozen=True)
class Request:
    scale: float
    top_k: int | None
    top_p: float
    unfiltered: bool
    entropy: bool
    top_logprobs: int
    vocab_size: int
    first_id: int  # of this rank's rows of the weight
    ranks: Ranks
    passes: ModuleType

    @property
    def normalises_all(self) -> bool:
        """Whether a result needs the whole vocabulary's mass, even under a filter."""
        return self.unfiltered or self.top_logprobs > 0


class Chunk:
    """The kept set is a dense part, which the backward pass computes again, and a list of entries, which it keeps.

    With no filter, the dense part is everything. Under a filter it is empty, unless the set is too large to list.
    A `shift` is a set's largest logit, and a `mass` is its sum of exp((logit − shift) × scale).
    """

    def __init__(self, request: Request, vocabulary: int) -> None:
        self.request, self.vocabulary = request, vocabulary
        self.is_dense = False
        self.cut: Cut | None = None

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        recorded: Tensor | None,
        given: Tensor | None,
        buffer: Tensor,
    ) -> Scores:
        request, ranks, tokens = self.request, self.request.ranks, len(hidden)
        take = partial(sparse.products, hidden, weight)
        sums = hidden.new_zeros(2, tokens, dtype=torch.float32)
        if recorded is None or request.normalises_all:
            logits = Logits(hidden, weight, buffer)
            take = logits.at  # type: ignore[assignment]
            self.shift = ranks.max(logits.block_maxima.amax(1).float())
            if request.top_k is None or request.normalises_all:
                whole = request.passes.moments(logits.values, self.shift, request.scale, None, request.entropy)
                self.mass = ranks.sum(whole[0].clone())
        # An entry for every target, of which only this rank's count: picking those out would stall a GPU.
        rows = torch.arange(tokens if self.vocabulary else 0, device=targets.device)
        columns = targets[rows] - request.first_id
        self.target = take(rows, columns.clamp(0, self.vocabulary - 1))
        self.owns = self.target.columns == columns

        if recorded is not None:
            listed = take(*self._own(recorded)[:2])
        elif request.top_k is not None:
            listed = filters.top_k_set(logits, self.shift, request.scale, request.top_k, request.top_p, ranks)
        elif request.top_p < 1:
            listed, sums = self._nucleus(logits, sums)
        else:
            self.is_dense, listed, sums = True, Entries(*(field[:0] for field in self.target)), whole
        joining = self._joining(listed, targets)
        self.listed = Entries.join(listed, joining)

        self.kept_shift = self.shift if recorded is None else ranks.max(self.listed.row_maxima(tokens))
        levels = self._levels(self.listed)
        totals = [
            sums[0] + self.listed.row_sums(levels.exp(), tokens),
            sums[1] + self.listed.row_sums(levels.exp() * levels, tokens),
            self.target.row_sums(self.target.values * self.owns, tokens),
            joining.row_sums(torch.ones_like(joining.values), tokens),
        ]
        self.kept_mass, weighted, target, outside = ranks.sum(torch.stack(totals))
        self.mean_level = weighted / self.kept_mass
        top_logits, top_ids = self._top(logits, given) if request.top_logprobs else (None, None)
        return Scores(
            ((target - self.kept_shift) * request.scale - self.kept_mass.log()).float(),
            outside > 0,
            self._unfiltered(target[:, None])[:, 0] if request.unfiltered else None,
            (self.kept_mass.log() - self.mean_level).float() if request.entropy else None,
            None if top_logits is None else self._unfiltered(top_logits),
            top_ids,
        )

    def backward(
        self,
        hidden: Tensor,
        weight: Tensor,
        of: Scores,
        to_hidden: Tensor | None,
        to_weight: Tensor | None,
        buffer: Tensor,
    ) -> None:
        """Add to the gradients, given those `of` the scores."""
        scale = self.request.scale
        # With u a token's level, the gradient of its logit is exp(u) × (base + slope × u) if it is kept...
        base = -scale * of.logprobs / self.kept_mass
        slope = None if of.entropy is None else -scale * of.entropy / self.kept_mass
        levels, rows = self._levels(self.listed), self.listed.rows
        if slope is not None:
            base = base - slope * self.mean_level
        values = levels.exp() * (base[rows] if slope is None else base[rows] + slope[rows] * levels)
        # ...plus that of each score which names it, less its share of the whole vocabulary's normaliser.
        of_whole = torch.zeros_like(of.logprobs) if of.unfiltered is None else of.unfiltered
        parts = [
            self.listed._replace(values=values.float()),
            self.target._replace(values=scale * (of.logprobs + of_whole)[self.target.rows] * self.owns),
        ]
        if of.top_logprobs is not None:
            rows, columns, places = self._own(self.top_ids)
            parts.append(Entries(rows, columns, scale * of.top_logprobs[rows, places]))
            of_whole = of_whole + of.top_logprobs.sum(1)
        # A likely token's terms are large and all but cancel, so they are summed before anything is rounded.
        entries, is_first = Entries.join(*parts).summed_by_place(self.vocabulary)

        if self.is_dense or of.unfiltered is not None or of.top_logprobs is not None:
            # The same product as in the forward pass, so that the cut falls in the same place.
            logits = Logits(hidden, weight, buffer)
            everywhere = -scale * of_whole / self.mass
            kept = (base.float(), None if slope is None else slope.float()) if self.is_dense else (0 * everywhere, None)
            exact = entries.values + self._dense_gradient(logits.at(*entries[:2]), everywhere, *kept)
            gradient = logits.values
            self.request.passes.gradient(gradient, self.shift, scale, self.cut, everywhere, *kept)
            gradient.index_put_(entries[:2], exact.to(gradient.dtype))
            if to_hidden is not None:
                to_hidden.addmm_(gradient, weight)
            if to_weight is not None:
                to_weight.addmm_(gradient.T, hidden)
            return
        entries = entries._replace(values=entries.values * is_first)
        if to_hidden is not None:
            sparse.add_products(to_hidden, entries.rows, weight, entries.columns, entries.values)
        if to_weight is not None:
            sparse.add_products(to_weight, entries.columns, hidden, entries.rows, entries.values)

    def _dense_gradient(self, logits: Entries, everywhere: Tensor, base: Tensor, slope: Tensor | None) -> Tensor:
        """What `passes.gradient` gives these logits, before it rounds."""
        rows = logits.rows
        levels = (logits.values - self.shift[rows]) * self.request.scale
        factor = base[rows] if slope is None else base[rows] + slope[rows] * levels
        if self.cut:
            factor = factor * self.cut.keeps(*logits)
        return levels.exp() * (everywhere[rows] + factor)

    def _nucleus(self, logits: Logits, nothing: Tensor) -> tuple[Entries, Tensor]:
        """The listed part of the top-p set, and the moments of its dense part."""
        request = self.request
        cut = filters.top_p_cut(
            logits, self.shift, request.scale, self.mass, request.vocab_size, request.top_p, request.ranks
        )
        if logits.count(cut.value) * SPARSITY <= logits.values.numel():
            listed = logits.at_least(cut.value)
            return listed.where(cut.keeps(*listed)), nothing
        self.is_dense, self.cut = True, cut
        sums = request.passes.moments(logits.values, self.shift, request.scale, cut, request.entropy)
        return Entries(*(field[:0] for field in self.target)), sums

    def _joining(self, listed: Entries, targets: Tensor) -> Entries:
        """This rank's targets that are not in the kept set."""
        if self.is_dense:
            return self.target.where(self.owns & ~self.cut.keeps(*self.target)) if self.cut else listed
        hits = (listed.columns + self.request.first_id == targets[listed.rows]).float()
        return self.target.where(self.owns & (listed.row_sums(hits, len(targets))[self.target.rows] == 0))

    def _top(self, logits: Logits, given: Tensor | None) -> tuple[Tensor, Tensor]:
        ranks, count = self.request.ranks, self.request.top_logprobs
        if given is not None:
            self.top_ids, (rows, columns, places) = given, self._own(given)
            values = self.shift.new_zeros(given.shape).index_put_((rows, places), logits.at(rows, columns).values)
            return ranks.sum(values), given.clone()
        values, columns = logits.largest(count)
        values, places = ranks.gather(values, 1).topk(count)
        self.top_ids = ranks.gather(columns + self.request.first_id, 1).gather(1, places)
        return values, self.top_ids.clone()

    def _own(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of global ids [T, K], those on this rank: their rows, their columns here, and their places in K."""
        columns = ids - self.request.first_id
        rows, places = ((columns >= 0) & (columns < self.vocabulary)).nonzero().unbind(1)
        return rows, columns[rows, places], places

    def _levels(self, entries: Entries) -> Tensor:
        return (entries.values.double() - self.kept_shift[entries.rows]) * self.request.scale

    def _unfiltered(self, logits: Tensor) -> Tensor:
        return ((logits - self.shift[:, None]) * self.request.scale - self.mass.log()[:, None]).float()
