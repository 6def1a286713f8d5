"""Mamba-2's convolution and scan: in PyTorch on a CPU, and in flash-linear-attention's Triton kernels on a GPU.

Neither carries anything from one packed sequence into the next.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.jit import jit_fuser
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from nemo_rl_mg.models.prefix_tree import PrefixTree, tree_in

CHUNK = 64
SHORT_CHUNK = 16  # the most padding that a segment of a tree is given
# The Triton kernels index in 32 bits, so a long sequence's channels and groups go a few at a time.
MOST_ELEMENTS = 1 << 30


def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Tensor | None) -> Tensor:
    """x [B, T, C], weight [C, width], each token's sequence [B, T] -> [B, T, C], after SiLU."""
    length = x.shape[1]
    width = weight.shape[1]
    # The weight's last column is for the token itself, the one before it for the token before, and so on.
    output = x.float() * weight[:, -1] + (0 if bias is None else bias)
    for lag in range(1, min(width, length)):
        earlier = x[:, :-lag]
        if sequences is not None:
            is_same_sequence = sequences[:, lag:] == sequences[:, :-lag]
            earlier = earlier * is_same_sequence[..., None]
        output[:, lag:].addcmul_(earlier, weight[:, -1 - lag])
    return F.silu(output).to(x.dtype)


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, sequences: Tensor) -> Tensor:
    """state[t] = exp(log_decay[t]) state[t - 1] + x[t] b[t]; y[t] = state[t] c[t].

    x [B, T, groups, heads, P], log_decay [B, T, groups, heads], b and c [B, T, groups, N], sequences [B, T] -> like x.
    Tokens meet in pairs only inside a chunk, and one state passes between chunks, so memory is linear in T.
    """
    output, _ = _scan_from(None, x, log_decay, b, c, sequences)
    return output


def scan_segments(inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """`scan` of the sequences between these bounds, from and to states [sequences, groups, heads, P, N]."""
    lengths = bounds.diff().tolist()
    by_sequence = [tensor[0].split(lengths) for tensor in inputs]
    # Those of about one length go side by side, padded on the right with zeros, which leave a state as it is.
    by_size: dict[int, list[int]] = defaultdict(list)
    for index, length in enumerate(lengths):
        by_size[math.ceil(length / SHORT_CHUNK)].append(index)
    outputs: dict[int, Tensor] = {}
    last_states: dict[int, Tensor] = {}
    for indices in by_size.values():
        x, log_decay, b, c = (pad_sequence([part[i] for i in indices], batch_first=True) for part in by_sequence)
        first_states = None if states is None else states[indices]
        rows, row_states = _scan_from(first_states, x, log_decay, b, c, sequences=x.new_zeros(x.shape[:2]))
        outputs |= {index: row[: lengths[index]] for index, row in zip(indices, rows, strict=True)}
        last_states |= zip(indices, row_states, strict=True)
    in_order = range(len(lengths))
    return torch.cat([outputs[i] for i in in_order])[None], torch.stack([last_states[i] for i in in_order])


def _scan_from(
    state: Tensor | None, x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """With each row's last state."""
    if state is None:
        state = x.new_zeros(x.shape[0], *x.shape[2:], b.shape[-1])
    state_sequence = sequences[:, :1]  # which the state belongs to
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).tril()
    chunked = [tensor.split(CHUNK, 1) for tensor in (x, log_decay, b, c, sequences)]
    outputs = []
    # In the einsums, t is the token that reads, and s the one that wrote.
    for x_chunk, log_decay_chunk, b_chunk, c_chunk, sequence_chunk in zip(*chunked, strict=True):
        size = sequence_chunk.shape[1]
        pair_decay = _pair_decay(log_decay_chunk, sequence_chunk, causal[:size, :size])
        continues_state = sequence_chunk == state_sequence
        state_decay = log_decay_chunk.cumsum(1).exp() * continues_state[..., None, None]

        scores = torch.einsum("btgn,bsgn->btsg", c_chunk, b_chunk)[..., None] * pair_decay
        from_state = torch.einsum("btgn,bghpn->btghp", c_chunk, state) * state_decay[..., None]
        from_chunk = torch.einsum("btsgh,bsghp->btghp", scores, x_chunk)
        outputs.append(from_chunk + from_state)

        decayed_x = x_chunk * pair_decay[:, -1, ..., None]  # to the chunk's end
        written = torch.einsum("bsghp,bsgn->bghpn", decayed_x, b_chunk)
        state = state * state_decay[:, -1, ..., None, None] + written
        state_sequence = sequence_chunk[:, -1:]
    return torch.cat(outputs, 1), state


def _pair_decay(log_decay: Tensor, sequences: Tensor, causal: Tensor) -> Tensor:
    """[B, t, s, groups, heads]: how much is left at token t of what token s wrote. It is 0 unless t sees s.

    For three tokens of one sequence with the log-decays u, v and w, the rows are [1, 0, 0], [exp(v), 1, 0] and
    [exp(v + w), exp(w), 1].
    """
    sees = (sequences[:, :, None] == sequences[:, None]) & causal
    is_later = causal.tril(-1)
    # Each span is summed by itself: a difference of two long running sums would lose the small ones.
    span_sums = (log_decay[:, :, None] * is_later[..., None, None]).cumsum(1)
    return span_sums.exp() * sees[..., None, None]


def convolution_in_triton(x: Tensor, weight: Tensor, bias: Tensor, bounds: Tensor | None) -> Tensor:
    """`causal_convolution`, for the sequences between these bounds."""
    from fla.modules.convolution import causal_conv1d

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output, _ = causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=bounds)
        return output

    tokens = x.shape[:2].numel()
    if tokens * x.stride(1) <= MOST_ELEMENTS:  # the stride, since x is a slice of a wider tensor
        return convolve(x, weight, bias)
    channels = max(1, MOST_ELEMENTS // tokens)
    parts = zip(x.split(channels, 2), weight.split(channels), bias.split(channels), strict=True)
    outputs = [convolve(x_part.contiguous(), weight_part, bias_part) for x_part, weight_part, bias_part in parts]
    return torch.cat(outputs, 2)


def scan_in_triton(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, bounds: Tensor | None) -> Tensor:
    """`scan`, for the sequences between these bounds."""
    output, _ = scan_segments_in_triton((x, log_decay, b, c), None, bounds, gives_states=False)
    return output


def scan_segments_in_triton(
    inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor | None, gives_states: bool = True
) -> tuple[Tensor, Any]:
    """It is linear attention with a decay: c asks, and b is the key. States are [sequences, groups × heads, N, P]."""
    from fla.ops.simple_gla import chunk_simple_gla

    x, _, b, _ = inputs
    heads, head_size = x.shape[3:]
    # A group's largest tensor is its keys, or with wide heads the state at the start of each chunk.
    key_elements = x.shape[:2].numel() * heads * b.shape[3]
    group_elements = key_elements * max(1, head_size // 32)
    groups_at_once = max(1, MOST_ELEMENTS // group_elements)
    parts = [tensor.split(groups_at_once, 2) for tensor in inputs]
    state_parts = [None] * len(parts[0]) if states is None else list(states.split(groups_at_once * heads, 1))
    outputs = []
    last_states = []
    for x_part, log_decay_part, b_part, c_part, state in zip(*parts, state_parts, strict=True):
        output, last_state = chunk_simple_gla(
            c_part.repeat_interleave(heads, 2),
            b_part.repeat_interleave(heads, 2),
            x_part.flatten(2, 3),
            log_decay_part.flatten(2),
            scale=1.0,
            cu_seqlens=bounds,
            initial_state=state,
            output_final_state=gives_states,
        )
        outputs.append(output.view(x_part.shape))
        last_states.append(last_state)
    if len(outputs) == 1:
        return outputs[0], last_states[0]
    return torch.cat(outputs, 2), torch.cat(last_states, 1) if gives_states else None


class ConvolutionAndScan(nn.Module):
    """All of the mixer between its input projection and its norm."""

    def __init__(self, headdim: int, d_state: int, **_: object) -> None:
        super().__init__()
        self.head_size = headdim
        self.state_size = d_state

    def forward(
        self,
        projected: Tensor,
        *parameters: Tensor,
        D: Tensor,
        ngroups: int,
        seq_idx: Tensor | None,
        packed_seq_params: PackedSeqParams | None,
    ) -> Tensor:
        """[B, T, gate | x | b | c | dt] -> [B, T, heads × head size]. Keeps only its input, as mamba-ssm does."""
        compute: Callable[..., Tensor]
        tree = tree_in(packed_seq_params)
        if tree is not None:
            compute = partial(self._of_tree, ngroups=ngroups, tree=tree)
        elif projected.is_cpu:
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

    def _of_tree(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        ngroups: int,
        tree: PrefixTree,
    ) -> Tensor:
        def convolution(packed: Tensor, bounds: Tensor) -> Tensor:
            if not packed.is_cpu:
                return convolution_in_triton(packed, conv_weight, conv_bias, bounds)
            sequences = torch.repeat_interleave(bounds.diff())[None]
            return causal_convolution(packed, conv_weight, conv_bias, sequences).float()

        gate, xbc, dt = self._split_projection(projected, len(A), ngroups)
        x, b, c = self._split_groups(tree.convolve(xbc, conv_weight.shape[1], convolution), ngroups)
        scaled, log_decay = _discretise(x, dt, dt_bias, A)
        y = tree.scan((scaled, log_decay, b, c), scan_segments if projected.is_cpu else scan_segments_in_triton)
        return _skip_and_gate(y, x, D, gate)

    def _split_projection(self, projected: Tensor, heads: int, groups: int) -> tuple[Tensor, ...]:
        """The gate; x, b and c side by side, for the convolution; and dt."""
        x_size = heads * self.head_size
        b_size = groups * self.state_size
        return projected.split([x_size, x_size + 2 * b_size, heads], -1)

    def _split_groups(self, xbc: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
        """x, b and c, in the shapes that `scan` takes."""
        b_size = groups * self.state_size
        x_size = xbc.shape[-1] - 2 * b_size
        x, b, c = xbc.split([x_size, b_size, b_size], -1)
        x = x.unflatten(-1, (groups, -1, self.head_size))
        b = b.unflatten(-1, (groups, self.state_size))
        c = c.unflatten(-1, (groups, self.state_size))
        return x, b, c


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
