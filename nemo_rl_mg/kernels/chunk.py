"""The forward pass of one chunk of tokens, and what it keeps for `backward`.

A token's *kept set* is the part of the vocabulary that sampling could have drawn. With the shifted logits
u = (logit − max_logit) × scale, and sums over that set:

    sum_exp = Σ exp(u)
    logprob = u of the target − log(sum_exp)
    entropy = log(sum_exp) − Σ u × exp(u) / sum_exp

The set has a dense part, which the backward pass computes again, and a list of entries, which it keeps:

    filter                      dense part        listed
    recorded ids, or top-k      nothing           the set
    top-p alone, a small set    nothing           the set
    top-p alone, a large set    down to a `Cut`   nothing
    none                        everything        nothing

A target that the filter dropped joins the list, so that its log-prob is finite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nemo_rl_mg.kernels import filters, sparse
from nemo_rl_mg.kernels.logits import Logits
from nemo_rl_mg.kernels.memory import send
from nemo_rl_mg.kernels.passes import Cut, Passes
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.kernels.sparse import Entries
from nemo_rl_mg.scores import Scores

# A top-p set is listed if it is this much smaller than the vocabulary. A larger one is found again from its cut.
SPARSITY = 128
NEGLIGIBLE = -1e4  # a shifted logit whose exp is 0. Unlike −inf, it can be multiplied by that.

LogitsAt = Callable[[Tensor, Tensor], Entries]  # from rows and columns


@dataclass(frozen=True)
class Request:
    """What is the same for every chunk of one call to `token_logprobs`."""

    scale: float  # 1 / temperature
    top_k: int | None
    top_p: float
    unfiltered: bool
    entropy: bool
    top_logprobs: int
    vocab_size: int
    first_id: int  # of this rank's rows of the weight
    ranks: Ranks
    passes: Passes

    @property
    def needs_full_softmax(self) -> bool:
        """Whether a result needs the whole vocabulary's sum of exponentials, even under a filter."""
        return self.unfiltered or self.top_logprobs > 0


class Chunk:
    """T tokens, against this rank's `width` rows of the weight. A row is a token, and a column an id on this rank."""

    # `forward` sets these. The tensors are [T], and the same on every rank, unless their comment says otherwise.
    max_logit: Tensor  # of the whole vocabulary, if the logits were computed
    sum_exp: Tensor  # of the whole vocabulary, if a result or top-p alone needs it
    kept_max_logit: Tensor
    kept_sum_exp: Tensor
    kept_mean_shifted: Tensor  # the mean of u under the kept set's distribution, if the entropy was asked for
    listed: Entries  # this rank's
    targets: Entries  # one for each token, which means nothing unless...
    owns_target: Tensor  # ...the target is on this rank
    top_ids: Tensor  # [T, k], if they were asked for

    def __init__(self, request: Request, width: int) -> None:
        self.request = request
        self.width = width
        self.is_dense = False
        self.cut: Cut | None = None  # of the dense part

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        kept_ids: Tensor | None,
        top_ids: Tensor | None,
        buffer: Tensor,
    ) -> Scores:
        """The arguments are this chunk's rows of those of `token_logprobs`. `buffer` is room for the logits."""
        request = self.request

        # Recorded sets need only their own few logits, and not the whole product.
        logits_at: LogitsAt = partial(sparse.products, hidden, weight)
        if kept_ids is None or request.needs_full_softmax:
            logits = Logits(hidden, weight, buffer)
            logits_at = logits.at
            self.max_logit = request.ranks.max(logits.block_maxima.amax(1).float())
            if request.top_k is None or request.needs_full_softmax:
                full_moments = self._moments(logits, cut=None)
                # The sum is in place, and this rank's own part may be needed below.
                self.sum_exp = request.ranks.sum(full_moments[0].clone())
        self._find_targets(targets, logits_at)

        # Find the kept set: one branch for each filter of the table above.
        listed = self.targets.empty()
        dense_moments = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
        if kept_ids is not None:
            rows, columns, _ = self.ids_on_this_rank(kept_ids)
            listed = logits_at(send(rows, hidden.device), send(columns, hidden.device))
        elif request.top_k is not None:
            listed = filters.top_k_set(
                logits, self.max_logit, request.scale, request.top_k, request.top_p, request.ranks
            )
        elif request.top_p < 1:
            cut = filters.top_p_cut(
                logits, self.max_logit, request.scale, self.sum_exp, request.vocab_size, request.top_p, request.ranks
            )
            if logits.count(cut.value) * SPARSITY <= logits.values.numel():
                listed = logits.at_least(cut.value).kept_by(cut)
            else:
                self.is_dense = True
                self.cut = cut
                dense_moments = self._moments(logits, cut)
        else:
            self.is_dense = True
            dense_moments = full_moments
        dropped_targets = self._dropped_targets(listed, targets)
        self.listed = Entries.join(listed, dropped_targets)

        # A filter always keeps the largest logit, but a recorded set may not have it.
        if kept_ids is None:
            self.kept_max_logit = self.max_logit
        else:
            self.kept_max_logit = request.ranks.max(self.listed.row_maxima(len(hidden)))
        scores = self._score_targets(dense_moments, dropped_targets)

        if not request.top_logprobs:
            return scores
        if top_ids is None:
            top_logits, self.top_ids = self._largest_logits(logits)
        else:
            top_logits = self._logits_of(top_ids, logits)
            self.top_ids = top_ids
        return scores._replace(top_logprobs=self._unfiltered_logprobs(top_logits), top_ids=self.top_ids.clone())

    def ids_on_this_rank(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of global ids [T, K], those on this rank: their rows, their columns here, and their places in K."""
        columns = ids - self.request.first_id
        is_here = (columns >= 0) & (columns < self.width)
        rows, places = is_here.nonzero().unbind(1)
        return rows, columns[rows, places], places

    def shifted_listed(self) -> Tensor:
        """u of each listed entry, in float64."""
        shifted = (self.listed.values.double() - self.kept_max_logit[self.listed.rows]) * self.request.scale
        return shifted.clamp(min=NEGLIGIBLE)

    def _moments(self, logits: Logits, cut: Cut | None) -> Tensor:
        request = self.request
        return request.passes.moments(logits.values, self.max_logit, request.scale, cut, request.entropy)

    def _find_targets(self, targets: Tensor, logits_at: LogitsAt) -> None:
        """An entry for every target, of which only this rank's count: picking those out would stall a GPU.

        A rank whose rows of the weight are all padding has no entry.
        """
        rows = torch.arange(len(targets) if self.width else 0, device=targets.device)
        columns = targets[rows] - self.request.first_id
        self.targets = logits_at(rows, columns.clamp(0, self.width - 1))
        self.owns_target = self.targets.columns == columns

    def _dropped_targets(self, listed: Entries, targets: Tensor) -> Entries:
        """This rank's targets that are not in the kept set. The others get −inf, and so count for nothing."""
        if self.is_dense and self.cut is None:
            return self.targets.empty()
        if self.cut is not None:
            is_dropped = ~self.cut.keeps(self.targets.rows, self.targets.columns, self.targets.values)
        else:
            is_target = listed.columns + self.request.first_id == targets[listed.rows]
            times_listed = listed.row_sums(is_target.float(), len(targets))
            is_dropped = times_listed[self.targets.rows] == 0
        return self.targets._replace(values=self.targets.values.where(self.owns_target & is_dropped, -torch.inf))

    def _score_targets(self, dense_moments: Tensor, dropped_targets: Entries) -> Scores:
        """Sum the dense and the listed part over the ranks, in one collective, and apply the formulas at the top."""
        request = self.request
        tokens = dense_moments.shape[1]
        shifted = self.shifted_listed()
        exps = shifted.exp()
        local_sums = [
            dense_moments[0] + self.listed.row_sums(exps, tokens),
            dense_moments[1] + self.listed.row_sums(exps * shifted, tokens),
            self.targets.row_sums(self.targets.values * self.owns_target, tokens),
            dropped_targets.row_sums(dropped_targets.values.isfinite().float(), tokens),
        ]
        sum_exp, weighted_sum, target_logit, times_dropped = request.ranks.sum(torch.stack(local_sums))
        self.kept_sum_exp = sum_exp
        self.kept_mean_shifted = weighted_sum / sum_exp

        logprobs = (target_logit - self.kept_max_logit) * request.scale - sum_exp.log()
        unfiltered = None
        if request.unfiltered:
            unfiltered = self._unfiltered_logprobs(target_logit[:, None])[:, 0]
        entropy = None
        if request.entropy:
            entropy = (sum_exp.log() - self.kept_mean_shifted).float()
        return Scores(logprobs.float(), outside=times_dropped > 0, unfiltered=unfiltered, entropy=entropy)

    def _largest_logits(self, logits: Logits) -> tuple[Tensor, Tensor]:
        """Logits and global ids [T, k]. The k largest of all are among the ranks' own k largest."""
        ranks = self.request.ranks
        k = self.request.top_logprobs
        local_logits, local_columns = logits.largest(k)
        top_logits, places = ranks.gather(local_logits, 1).topk(k)
        candidate_ids = ranks.gather(local_columns + self.request.first_id, 1)
        return top_logits, candidate_ids.gather(1, places)

    def _logits_of(self, ids: Tensor, logits: Logits) -> Tensor:
        """[T, k]: each rank fills in its own ids among zeros, and these are summed."""
        rows, columns, places = self.ids_on_this_rank(ids)
        local_logits = self.max_logit.new_zeros(ids.shape)
        local_logits.index_put_((rows, places), logits.at(rows, columns).values)
        return self.request.ranks.sum(local_logits)

    def _unfiltered_logprobs(self, logits: Tensor) -> Tensor:
        """[T, k] -> [T, k]"""
        shifted = (logits - self.max_logit[:, None]) * self.request.scale
        return (shifted - self.sum_exp.log()[:, None]).float()
