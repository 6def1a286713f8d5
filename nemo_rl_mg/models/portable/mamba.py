"""Mamba-2's convolution and scan: in PyTorch on a CPU, and in flash-linear-attention's Triton kernels on a GPU.

Neither carries anything from one packed sequence into the next.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.jit import jit_fuser
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHUNK = 64
# The Triton kernels index in 32 bits, so a long sequence's channels and groups go a few at a time.
MOST_ELEMENTS = 1 << 30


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


def convolution_in_triton(x: Tensor, weight: Tensor, bias: Tensor, bounds: Tensor | None) -> Tensor:
    """`causal_convolution`, for the sequences between these bounds."""
    from fla.modules.convolution import causal_conv1d

    tokens = x.shape[:2].numel()
    if tokens * x.stride(1) <= MOST_ELEMENTS:
        return causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=bounds)[0]
    step = max(1, MOST_ELEMENTS // tokens)
    parts = zip(x.split(step, 2), weight.split(step), bias.split(step), strict=True)
    outputs = [causal_conv1d(xs.contiguous(), *rest, activation="silu", cu_seqlens=bounds)[0] for xs, *rest in parts]
    return torch.cat(outputs, 2)


def scan_in_triton(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, bounds: Tensor | None) -> Tensor:
    """`scan`, for the sequences between these bounds. It is linear attention with a decay: c asks, and b is the key."""
    from fla.ops.simple_gla import chunk_simple_gla

    heads = x.shape[3]
    # A group's largest tensor is its keys, or with wide heads the state at the start of each chunk.
    group_elements = x.shape[:2].numel() * heads * b.shape[3] * max(1, x.shape[4] // 32)
    step = max(1, MOST_ELEMENTS // group_elements)
    outputs = []
    for xs, decays, bs, cs in zip(*(part.split(step, 2) for part in (x, log_decay, b, c)), strict=True):
        queries, keys = cs.repeat_interleave(heads, 2), bs.repeat_interleave(heads, 2)
        output, _ = chunk_simple_gla(queries, keys, xs.flatten(2, 3), decays.flatten(2), scale=1.0, cu_seqlens=bounds)
        outputs.append(output.view(xs.shape))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


class ConvolutionAndScan(nn.Module):
    """All of the mixer between its input projection and its norm."""

    def __init__(self, headdim: int, d_state: int, **_: object) -> None:
        super().__init__()
        self.head_size, self.state_size = headdim, d_state

    def forward(
        self, projected: Tensor, *parameters: Tensor, D: Tensor, ngroups: int, seq_idx: Any, packed_seq_params: Any
    ) -> Tensor:
        """[B, T, gate | x | b | c | dt] -> [B, T, heads × head size]. Keeps only its input, as mamba-ssm does."""
        compute: Callable[..., Tensor]
        if projected.is_cpu:
            compute = partial(self._in_pytorch, ngroups=ngroups, seq_idx=seq_idx)
        else:
            bounds = None if packed_seq_params is None else packed_seq_params.cu_seqlens_q
            compute = partial(self.in_triton, ngroups=ngroups, bounds=bounds)
        if not torch.is_grad_enabled():
            return compute(projected, *parameters, D)
        # The other kind of checkpoint fails if `torch.compile` has compiled again between its two passes.
        return checkpoint(compute, projected, *parameters, D, use_reentrant=True, preserve_rng_state=False)

    def _in_pytorch(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        ngroups: int,
        seq_idx: Tensor | None,
    ) -> Tensor:
        gate, xbc, dt = self._split_projection(projected, len(A), ngroups)
        x, b, c = self._split_groups(causal_convolution(xbc, conv_weight, conv_bias, seq_idx).float(), ngroups)
        scaled, log_decay = _discretise(x, dt, dt_bias, A)
        sequences = gate.new_zeros(gate.shape[:2]) if seq_idx is None else seq_idx
        return _skip_and_gate(scan(scaled, log_decay, b, c, sequences), x, D, gate)

    def in_triton(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        ngroups: int,
        bounds: Tensor | None,
    ) -> Tensor:
        gate, xbc, dt = self._split_projection(projected, len(A), ngroups)
        x, b, c = self._split_groups(convolution_in_triton(xbc, conv_weight, conv_bias, bounds), ngroups)
        scaled, log_decay = _discretise(x, dt, dt_bias, A)
        return _skip_and_gate(scan_in_triton(scaled, log_decay, b, c, bounds), x, D, gate)

    def _split_projection(self, projected: Tensor, heads: int, groups: int) -> tuple[Tensor, ...]:
        inner = heads * self.head_size
        return projected.split([inner, inner + 2 * groups * self.state_size, heads], -1)

    def _split_groups(self, xbc: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
        """x, b and c, in the shapes that `scan` takes."""
        state = groups * self.state_size
        x, b, c = xbc.split([xbc.shape[-1] - 2 * state, state, state], -1)
        by_group = (groups, self.state_size)
        return x.unflatten(-1, (groups, -1, self.head_size)), b.unflatten(-1, by_group), c.unflatten(-1, by_group)


# On a GPU, `jit_fuser` makes one Triton kernel of each of these.


@jit_fuser
def _discretise(x: Tensor, dt: Tensor, dt_bias: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    """x times its time step, and the log of the state's decay in that time."""
    dt = F.softplus(dt.float() + dt_bias)
    scaled = x * dt.reshape(*x.shape[:-1], 1)
    return scaled.to(x.dtype), (dt * A).reshape(x.shape[:-1])


@jit_fuser
def _skip_and_gate(y: Tensor, x: Tensor, D: Tensor, gate: Tensor) -> Tensor:
    y = y + x * D.float().view(*x.shape[2:4], 1)
    return (y.flatten(2) * F.silu(gate.float())).to(gate.dtype)
