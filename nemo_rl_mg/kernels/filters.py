"""Where top-k and top-p cut a vocabulary that is spread over ranks.

The rule is vLLM's. Top-k keeps all ties with the k-th token. Top-p then keeps a survivor if those above it hold less
than p of the survivors' probability; among equal logits, a higher id counts as above.

Probabilities are left unnormalised here, as exp((logit − max_logit) × scale), and called exps.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.kernels.logits import Logits
from nemo_rl_mg.kernels.passes import Cut
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.kernels.sparse import Entries

CANDIDATES_AT_ONCE = 1 << 22
BLOCKS_SENT = 256  # by each rank, of its largest block maxima
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def top_k_set(logits: Logits, max_logit: Tensor, scale: float, k: int, p: float, ranks: Ranks) -> Entries:
    """This rank's kept tokens. The ranks exchange their k largest logits, and counts of ties.

    With k = 3, p = 0.85 and the exps 8 4 2 2 1:

        survivors   8 4 2 2   the fourth ties with the third
        wanted      13.6      0.85 × 16
        sum above   0 8 12    all below 13.6, so the threshold is the logit of 2
        shortfall   1.6       13.6 − 12, for which one of the two tied tokens is enough
    """
    local_largest, _ = logits.largest(k)
    largest = ranks.gather(local_largest, 1).topk(k).values  # falling
    kth = largest[:, -1]
    survivors = logits.at_least(kth)
    if p == 1:
        return survivors

    # `largest` may lack some ties with the k-th, so they are counted apart.
    exps = _exp(largest, max_logit[:, None], scale)
    ties_with_kth = survivors.values == kth[survivors.rows]
    tie_count = ranks.sum(survivors.row_sums(ties_with_kth.double(), len(largest)))
    survivors_sum = _sum_where(exps, largest > kth[:, None]) + tie_count * exps[:, -1]
    wanted = p * survivors_sum

    sum_above = exps.cumsum(1) - exps
    threshold = largest.where(sum_above < wanted[:, None], torch.inf).amin(1)
    shortfall = wanted - _sum_where(exps, largest > threshold[:, None])

    tied = survivors.where(survivors.values == threshold[survivors.rows])
    cut = _cut_ties(tied, threshold, shortfall / _exp(threshold, max_logit, scale), ranks)
    return survivors.kept_by(cut)


def top_p_cut(
    logits: Logits, max_logit: Tensor, scale: float, sum_exp: Tensor, vocab_size: int, p: float, ranks: Ranks
) -> Cut:
    """`sum_exp` [T] is the whole vocabulary's. The ranks exchange histograms of exps."""
    # Tokens below this floor can't hold 1 − p between them. The two margins cover rounding.
    floor_exp = 0.99 * (1 - p) * sum_exp / vocab_size
    floor = (max_logit + floor_exp.log() / scale).float()
    floor = floor.nextafter(max_logit.new_tensor(-torch.inf))
    floor = floor.maximum(_floor_from_blocks(logits, max_logit, scale, p * sum_exp, ranks))

    # Each piece has collectives, so all ranks cut the rows alike, by the one with the most candidates.
    most_candidates = int(ranks.max(logits.count(floor)))
    pieces = most_candidates // CANDIDATES_AT_ONCE + 1
    piece_rows = math.ceil(len(floor) / pieces)
    bits = 16 if logits.values.dtype == torch.bfloat16 else 32

    cuts = []
    for start in range(0, len(floor), piece_rows):
        rows = slice(start, start + piece_rows)
        candidates = logits.at_least(floor[rows], start)
        exps = _exp(candidates.values, max_logit[rows][candidates.rows], scale)
        wanted = p * sum_exp[rows].double()
        tied, shortfall = _radix_select(candidates, exps, wanted, bits, ranks)
        threshold = ranks.max(tied.row_maxima(len(wanted)))  # some ranks may have none of the ties
        cuts.append(_cut_ties(tied, threshold, shortfall / _exp(threshold, max_logit[rows], scale), ranks))
    return Cut(torch.cat([cut.value for cut in cuts]), torch.cat([cut.column for cut in cuts]))


def _floor_from_blocks(logits: Logits, max_logit: Tensor, scale: float, wanted: Tensor, ranks: Ranks) -> Tensor:
    """[T]: a logit that the threshold can't lie below, or −inf. Of a peaked distribution, few other logits reach it.

    The blocks' maxima are some of the logits. If those down to a value already hold what is `wanted`, so do all.
    """
    maxima = F.pad(logits.block_maxima.float(), (0, BLOCKS_SENT), value=-torch.inf)  # ranks' widths may differ
    largest = ranks.gather(maxima.topk(BLOCKS_SENT, sorted=False).values, 1).sort(descending=True).values
    held = _exp(largest, max_logit[:, None], scale).cumsum(1)
    is_enough = held >= 1.001 * wanted[:, None]  # the margin covers rounding
    return largest.where(is_enough, -torch.inf).amax(1)


def _radix_select(entries: Entries, exps: Tensor, wanted: Tensor, bits: int, ranks: Ranks) -> tuple[Entries, Tensor]:
    """The equal logits at which the sum of exps from the top reaches `wanted` [T], and how much they must add.

    It fixes the threshold's first `bits` bits a digit at a time, with no sort. A round that wants 10:

        digit       0 1 2 3    a lower digit is a larger logit
        histogram   6 0 7 2    the exps of the entries with that digit, on all ranks
        sum above   0 6 6 13
        chosen          2      the last with entries, and less than 10 above. The next round wants 4 of its entries.
    """
    for fixed_bits in range(DIGIT_BITS, bits + 1, DIGIT_BITS):
        digit = (_falling_key(entries.values) >> (32 - fixed_bits)) & (DIGITS - 1)
        histogram = exps.new_zeros(len(wanted) * DIGITS)
        histogram.index_add_(0, entries.rows * DIGITS + digit, exps)
        histogram = ranks.sum(histogram).view(-1, DIGITS)

        sum_above = histogram.cumsum(1) - histogram
        is_reached = (histogram > 0) & (sum_above < wanted[:, None])
        chosen = torch.arange(DIGITS, device=digit.device).where(is_reached, 0).amax(1)
        wanted = wanted - sum_above.gather(1, chosen[:, None])[:, 0]

        has_chosen_digit = digit == chosen[entries.rows]
        entries = entries.where(has_chosen_digit)
        exps = exps[has_chosen_digit]
    return entries, wanted


def _falling_key(values: Tensor) -> Tensor:
    """A float32's bits, changed so that, read as unsigned, they rise as it falls.

    A negative float's do so already. A positive one's rise with it, so all but the sign bit are flipped.
    """
    bits = (values + 0).view(torch.int32)  # adding 0 makes the two zeros one
    return bits.where(bits < 0, bits ^ 0x7FFFFFFF)


def _cut_ties(tied: Entries, threshold: Tensor, wanted_count: Tensor, ranks: Ranks) -> Cut:
    """Of the tokens whose logit is `threshold`, keep the `wanted_count` with the highest ids, rounded up.

    `tied` is in order of row and column. For a row with two more ties on later ranks, and a count of 3.5:

        columns      3 8 9
        ties above   4 3 2
        kept           8 9    so the cut's column is 8
    """
    counts = tied.row_sums(torch.ones_like(tied.rows), len(threshold))
    counts_by_rank = ranks.gather(counts[None], 0)
    on_later_ranks = counts_by_rank[ranks.rank + 1 :].sum(0)
    last_entry_of_row = counts.cumsum(0) - 1
    entry_numbers = torch.arange(len(tied.rows), device=threshold.device)
    ties_above = (on_later_ranks + last_entry_of_row)[tied.rows] - entry_numbers

    kept = tied.where((ties_above < wanted_count[tied.rows]) | (ties_above == 0))  # at least one
    # A row that keeps no tie on this rank gets a column past all the others.
    first_kept_column = torch.full_like(counts, torch.iinfo(torch.int32).max)
    first_kept_column.scatter_reduce_(0, kept.rows, kept.columns, "amin")
    return Cut(threshold, first_kept_column)


def _exp(logits: Tensor, max_logit: Tensor, scale: float) -> Tensor:
    return ((logits.double() - max_logit) * scale).exp()


def _sum_where(exps: Tensor, mask: Tensor) -> Tensor:
    """[T, k] -> [T]"""
    return (exps * mask).sum(1)
