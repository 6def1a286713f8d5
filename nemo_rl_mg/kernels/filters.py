"""Where top-k and top-p cut a vocabulary that is spread over ranks.

The rule is vLLM's. Top-k keeps all ties with the k-th token. Top-p then keeps a survivor if those above it hold less
than p of the survivors' mass; among equal logits, a higher id counts as above.
"""

import torch
from torch import Tensor

from nemo_rl_mg.kernels.logits import Logits
from nemo_rl_mg.kernels.passes import Cut
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.kernels.sparse import Entries

CANDIDATES_AT_ONCE = 1 << 22
DIGIT_BITS = 8


def top_k_set(logits: Logits, shift: Tensor, scale: float, k: int, p: float, ranks: Ranks) -> Entries:
    """This rank's kept tokens. The ranks exchange their k largest logits, and counts of ties."""
    best = ranks.gather(logits.largest(k)[0], 1).topk(k).values
    kth = best[:, -1]
    survivors = logits.at_least(kth)
    if p == 1:
        return survivors
    masses = _mass(best, shift[:, None], scale)
    ties = ranks.sum(survivors.row_sums((survivors.values == kth[survivors.rows]).double(), len(best)))
    wanted = p * ((masses * (best > kth[:, None])).sum(1) + ties * masses[:, -1])
    value = best.where(masses.cumsum(1) - masses < wanted[:, None], torch.inf).amin(1)
    wanted -= (masses * (best > value[:, None])).sum(1)
    tied = survivors.where(survivors.values == value[survivors.rows])
    cut = _cut_ties(tied, value, wanted / _mass(value, shift, scale), ranks)
    return survivors.where(cut.keeps(*survivors))


def top_p_cut(
    logits: Logits, shift: Tensor, scale: float, total: Tensor, vocab_size: int, p: float, ranks: Ranks
) -> Cut:
    """`total` [T] is the whole vocabulary's mass. The ranks exchange histograms of mass."""
    # Tokens below this floor can't hold 1 − p between them. The margin covers rounding.
    floor = (
        (shift + (0.99 * (1 - p) * total / vocab_size).log() / scale).float().nextafter(shift.new_tensor(-torch.inf))
    )
    pieces = int(ranks.max(logits.count(floor))) // CANDIDATES_AT_ONCE + 1
    step, cuts = -(-len(floor) // pieces), []
    for start in range(0, len(floor), step):
        rows = slice(start, start + step)
        candidates = logits.at_least(floor[rows], start)
        masses = _mass(candidates.values, shift[rows][candidates.rows], scale)
        bits = 16 if logits.values.dtype == torch.bfloat16 else 32
        tied, wanted = _select(candidates, masses, p * total[rows].double(), bits, ranks)
        value = ranks.max(tied.row_maxima(len(wanted)))
        cuts.append(_cut_ties(tied, value, wanted / _mass(value, shift[rows], scale), ranks))
    return Cut(*map(torch.cat, zip(*cuts, strict=True)))


def _select(entries: Entries, masses: Tensor, wanted: Tensor, bits: int, ranks: Ranks) -> tuple[Entries, Tensor]:
    """Radix selection: the equal logits at which the mass from the top reaches `wanted`, and how much they must add."""
    digits = 1 << DIGIT_BITS
    for low_bit in range(32 - DIGIT_BITS, 31 - bits, -DIGIT_BITS):
        # A float's bits, changed so that they rise as it falls. Adding 0 makes the two zeros one.
        raw = (entries.values + 0).view(torch.int32)
        digit = (raw.where(raw < 0, raw ^ 0x7FFFFFFF) >> low_bit) & (digits - 1)
        histogram = masses.new_zeros(len(wanted) * digits).index_add_(0, entries.rows * digits + digit, masses)
        histogram = ranks.sum(histogram).view(-1, digits)
        above = histogram.cumsum(1) - histogram
        reached = (histogram > 0) & (above < wanted[:, None])
        chosen = (reached * torch.arange(digits, device=raw.device)).amax(1)
        wanted = wanted - above.gather(1, chosen[:, None])[:, 0]
        inside = digit == chosen[entries.rows]
        entries, masses = entries.where(inside), masses[inside]
    return entries, wanted


def _cut_ties(tied: Entries, value: Tensor, wanted: Tensor, ranks: Ranks) -> Cut:
    """Of the tokens whose logit is `value`, keep the `wanted` number with the highest ids, rounded up."""
    counts = tied.row_sums(torch.ones_like(tied.rows), len(value))
    on_later_ranks = ranks.gather(counts[None], 0)[ranks.rank + 1 :].sum(0)
    above = (on_later_ranks + counts.cumsum(0) - 1)[tied.rows] - torch.arange(len(tied.rows), device=value.device)
    kept = tied.where((above < wanted[tied.rows]) | (above == 0))
    none = torch.full_like(counts, torch.iinfo(torch.int32).max)
    return Cut(value, none.scatter_reduce_(0, kept.rows, kept.columns, "amin"))


def _mass(logits: Tensor, shift: Tensor, scale: float) -> Tensor:
    return ((logits.double() - shift) * scale).exp()
