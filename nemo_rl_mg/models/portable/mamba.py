"""Mamba-2's convolution and scan. Neither carries anything from one packed sequence into the next."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHUNK = 64


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Tensor | None) -> Tensor:
    """x [B, T, C], weight [C, width], each token's sequence [B, T] -> [B, T, C], after SiLU."""
    length, width = x.shape[1], weight.shape[1]
    output = x.float() * weight[:, -1] + (0 if bias is None else bias)
    for lag in range(1, min(width, length)):
        earlier = x[:, :-lag]
        if sequences is not None:
            earlier = earlier * (sequences[:, lag:] == sequences[:, :-lag])[..., None]
        output[:, lag:].addcmul_(earlier, weight[:, -1 - lag])
    return F.silu(output).to(x.dtype)


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, sequences: Tensor) -> Tensor:
    """state[t] = exp(log_decay[t]) state[t - 1] + x[t] b[t]; y[t] = state[t] c[t].

    x [B, T, groups, heads, P], log_decay [B, T, groups, heads], b and c [B, T, groups, N], sequences [B, T] -> like x.
    Tokens meet in pairs only inside a chunk, and one state passes between chunks, so memory is linear in T.
    """
    state = x.new_zeros(x.shape[0], *x.shape[2:], b.shape[-1])
    state_sequence = sequences[:, :1]
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).tril()
    outputs = []
    for xs, decays, bs, cs, ids in zip(
        *(part.split(CHUNK, 1) for part in (x, log_decay, b, c, sequences)), strict=True
    ):
        size = ids.shape[1]
        sees = (ids[:, :, None] == ids[:, None]) & causal[:size, :size]
        # Each span is summed by itself: a difference of two long running sums would lose the small ones.
        spans = (decays[:, :, None] * causal[:size, :size].tril(-1)[..., None, None]).cumsum(1)
        between = spans.exp() * sees[..., None, None]
        since_start = decays.cumsum(1).exp() * (ids == state_sequence)[..., None, None]
        mixing = torch.einsum("btgn,bsgn->btsg", cs, bs)[..., None] * between
        carried = torch.einsum("btgn,bghpn->btghp", cs, state) * since_start[..., None]
        outputs.append(torch.einsum("btsgh,bsghp->btghp", mixing, xs) + carried)
        added = torch.einsum("bsghp,bsgn->bghpn", xs * between[:, -1, ..., None], bs)
        state, state_sequence = state * since_start[:, -1, ..., None, None] + added, ids[:, -1:]
    return torch.cat(outputs, 1)


class ConvolutionAndScan(nn.Module):
    """All of the mixer between its input projection and its norm."""

    def __init__(self, headdim: int, d_state: int, **_: object) -> None:
        super().__init__()
        self.head_size, self.state_size = headdim, d_state

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        """Keeps only its input, as the fused kernel does."""
        return checkpoint(self._compute, *arguments, use_reentrant=False, preserve_rng_state=False, **options)

    def _compute(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        ngroups: int,
        seq_idx: Tensor | None,
        **_: object,
    ) -> Tensor:
        """[B, T, gate | x | b | c | dt] -> [B, T, heads × head size]"""
        inner, state = len(A) * self.head_size, ngroups * self.state_size
        gate, xbc, dt = projected.split([inner, inner + 2 * state, len(A)], -1)
        x, b, c = causal_convolution(xbc, conv_weight, conv_bias, seq_idx).float().split([inner, state, state], -1)
        x = x.unflatten(-1, (ngroups, -1, self.head_size))
        dt = F.softplus(dt.float() + dt_bias)
        dt, log_decay, b, c = (part.unflatten(-1, (ngroups, -1)) for part in (dt, dt * A, b, c))
        sequences = gate.new_zeros(gate.shape[:2]) if seq_idx is None else seq_idx
        y = scan(x * dt[..., None], log_decay, b, c, sequences) + x * D.view(ngroups, -1, 1)
        return (y.flatten(2) * F.silu(gate.float())).to(projected.dtype)
