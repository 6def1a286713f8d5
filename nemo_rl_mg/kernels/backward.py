"""The backward pass of one chunk of tokens, in the terms of `chunk`.

With g for the gradient of a score, a logit's gradient is the sum of three terms:

    exp(u) × (base + slope × u)   if it is kept: `logprobs` and `entropy` are normalised over the kept set
    exp(u) × everywhere           always: `unfiltered` and `top_logprobs` are normalised over the whole vocabulary
    scale × g                     for each score that names it: as the target, or as one of the top ids

    slope      = −scale × g_entropy / kept_sum_exp
    base       = −scale × g_logprobs / kept_sum_exp − slope × kept_mean_shifted
    everywhere = −scale × (g_unfiltered + Σ g_top_logprobs) / sum_exp
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_mg.kernels import sparse
from nemo_rl_mg.kernels.chunk import Chunk
from nemo_rl_mg.kernels.logits import Logits
from nemo_rl_mg.kernels.sparse import Entries
from nemo_rl_mg.scores import Scores


class _KeptTerm(NamedTuple):
    base: Tensor  # [T]
    slope: Tensor | None  # [T], or None if the entropy has no gradient

    def factor(self, rows: Tensor, shifted: Tensor) -> Tensor:
        if self.slope is None:
            return self.base[rows]
        return self.base[rows] + self.slope[rows] * shifted

    def in_float32(self) -> "_KeptTerm":
        return _KeptTerm(self.base.float(), None if self.slope is None else self.slope.float())


def add_gradients(
    chunk: Chunk,
    hidden: Tensor,
    weight: Tensor,
    grad_scores: Scores,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    buffer: Tensor,
) -> None:
    """Add the chunk's part to `grad_hidden` and `grad_weight`. Either is None if it is not needed."""
    kept_term = _kept_term(chunk, grad_scores)
    entries = _sparse_terms(chunk, grad_scores, kept_term)
    # A likely token's terms are large and all but cancel, so they are summed before anything is rounded.
    entries, is_first = entries.summed_by_place(chunk.width)

    if chunk.is_dense or grad_scores.unfiltered is not None or grad_scores.top_logprobs is not None:
        # The same product as in the forward pass, so that the cut falls in the same place.
        logits = Logits(hidden, weight, buffer)
        grad_logits = _overwrite_with_gradient(logits, chunk, grad_scores, kept_term, entries)
        if grad_hidden is not None:
            grad_hidden.addmm_(grad_logits, weight)
        if grad_weight is not None:
            grad_weight.addmm_(grad_logits.T, hidden)
    else:
        values = entries.values * is_first  # each place counts once
        if grad_hidden is not None:
            sparse.add_products(grad_hidden, entries.rows, weight, entries.columns, values)
        if grad_weight is not None:
            sparse.add_products(grad_weight, entries.columns, hidden, entries.rows, values)


def _kept_term(chunk: Chunk, grad_scores: Scores) -> _KeptTerm:
    scale = chunk.request.scale
    base = -scale * grad_scores.logprobs / chunk.kept_sum_exp
    if grad_scores.entropy is None:
        return _KeptTerm(base, None)
    slope = -scale * grad_scores.entropy / chunk.kept_sum_exp
    return _KeptTerm(base - slope * chunk.kept_mean_shifted, slope)


def _sparse_terms(chunk: Chunk, grad_scores: Scores, kept_term: _KeptTerm) -> Entries:
    """The first term of the listed logits, and the third of those that a score names. A place may come up again."""
    scale = chunk.request.scale

    shifted = chunk.shifted_listed()
    grad_listed = shifted.exp() * kept_term.factor(chunk.listed.rows, shifted)
    terms = [chunk.listed._replace(values=grad_listed.float())]

    grad_of_token = grad_scores.logprobs + _grad_unfiltered(grad_scores)
    grad_targets = scale * grad_of_token[chunk.targets.rows] * chunk.owns_target
    terms.append(chunk.targets._replace(values=grad_targets))

    if grad_scores.top_logprobs is not None:
        rows, columns, places = chunk.ids_on_this_rank(chunk.top_ids)
        terms.append(Entries(rows, columns, scale * grad_scores.top_logprobs[rows, places]))
    return Entries.join(*terms)


def _overwrite_with_gradient(
    logits: Logits, chunk: Chunk, grad_scores: Scores, kept_term: _KeptTerm, entries: Entries
) -> Tensor:
    """[T, width]: all three terms, in the logits' own memory and dtype. `entries` has the sparse ones."""
    request = chunk.request
    grad_full_softmax = _grad_unfiltered(grad_scores)
    if grad_scores.top_logprobs is not None:
        grad_full_softmax = grad_full_softmax + grad_scores.top_logprobs.sum(1)
    everywhere = -request.scale * grad_full_softmax / chunk.sum_exp
    # A listed set's first term is in `entries` already.
    dense_term = kept_term.in_float32() if chunk.is_dense else _KeptTerm(0 * everywhere, None)

    # The pass rounds what it writes. So at the entries' places, work out the same terms here, while the logits last.
    rows, columns, logit_values = logits.at(entries.rows, entries.columns)
    shifted = (logit_values - chunk.max_logit[rows]) * request.scale
    factor = dense_term.factor(rows, shifted)
    if chunk.cut is not None:
        factor = factor * chunk.cut.keeps(rows, columns, logit_values)
    unrounded = entries.values + shifted.exp() * (everywhere[rows] + factor)

    gradient = logits.values
    request.passes.gradient(
        gradient, chunk.max_logit, request.scale, chunk.cut, everywhere, dense_term.base, dense_term.slope
    )
    gradient.index_put_((rows, columns), unrounded.to(gradient.dtype))
    return gradient


def _grad_unfiltered(grad_scores: Scores) -> Tensor:
    if grad_scores.unfiltered is None:
        return torch.zeros_like(grad_scores.logprobs)
    return grad_scores.unfiltered
