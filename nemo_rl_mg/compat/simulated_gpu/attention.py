"""What the fused attention kernels compute, plainly, a sequence at a time, in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Where each one's queries and keys are, among [tokens, heads, D]."""

    queries: list[slice]
    keys: list[slice]
    scale: float
    diagonal: str | None  # of a causal mask: "top_left" or "bottom_right"
    window: int | None = None  # how many keys before the diagonal are seen

    def scores(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """[heads, queries, keys] of each."""
        for rows, columns in zip(self.queries, self.keys, strict=True):
            scores = torch.einsum("qhd,khd->hqk", query[rows], key[columns]) * self.scale
            if self.diagonal:
                asking, seen = scores.shape[1:]
                diagonal = seen - asking if self.diagonal == "bottom_right" else 0
                is_seen = torch.ones_like(scores[0], dtype=torch.bool).tril(diagonal)
                if self.window is not None:
                    is_seen = is_seen.triu(diagonal - self.window)
                scores = scores.masked_fill(~is_seen, -torch.inf)
            yield rows, columns, scores


def slices(bounds: Tensor, starts: Tensor | None = None) -> list[slice]:
    """`starts` are the bounds with the padding between sequences."""
    firsts = (bounds if starts is None else starts).tolist()
    return [slice(first, first + length) for first, length in zip(firsts, bounds.diff().tolist(), strict=False)]


def forward(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's sum, [tokens, heads]."""
    q, k, v = _widened(query, key, value)
    output, log_sums = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[:2])
    for rows, columns, scores in sequences.scores(q, k):
        log_sums[rows] = scores.logsumexp(2).T
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(2), v[columns])
    return output.to(query.dtype), log_sums


def backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor, Tensor]:
    """From the given output and sums, which under context parallelism are over more keys than these."""
    q, k, v = _widened(query, key, value)
    gradient = gradient.float()
    along_output = (gradient * output).sum(2)
    to_q, to_k, to_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, columns, scores in sequences.scores(q, k):
        weights = (scores - log_sums[rows].T[..., None]).exp()
        to_weights = torch.einsum("qhd,khd->hqk", gradient[rows], v[columns])
        to_scores = weights * (to_weights - along_output[rows].T[..., None]) * sequences.scale
        to_q[rows] = torch.einsum("hqk,khd->qhd", to_scores, k[columns])
        to_k[columns] = torch.einsum("hqk,qhd->khd", to_scores, q[rows])
        to_v[columns] = torch.einsum("hqk,qhd->khd", weights, gradient[rows])
    to_k, to_v = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in (to_k, to_v))
    return to_q.to(query.dtype), to_k.to(key.dtype), to_v.to(value.dtype)


def _widened(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In float32, with a key and a value for every head."""
    copies = query.shape[1] // key.shape[1]
    return query.float(), key.float().repeat_interleave(copies, 1), value.float().repeat_interleave(copies, 1)
