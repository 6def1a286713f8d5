"""What flash-linear-attention's kernels compute, a token at a time. In Triton's interpreter they would take minutes.

A test holds each of these to the real kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from nemo_rl_mg.compat.simulated_gpu.imports import instead_of
from nemo_rl_mg.compat.simulated_gpu.memory import require_gpu


def hooks() -> list[Any]:
    modules: dict[str, dict[str, Any]] = {
        "fla": {},
        "fla.modules": {},
        "fla.modules.convolution": {"causal_conv1d": causal_conv1d},
        "fla.modules.l2norm": {"l2norm": l2norm},
        "fla.ops": {},
        "fla.ops.simple_gla": {"chunk_simple_gla": chunk_simple_gla},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
    }
    return [instead_of(name, contents.copy) for name, contents in modules.items()]


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    require_gpu("l2norm", [x])
    return (x * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, cu_seqlens: Tensor | None = None, **_: object
) -> tuple[Tensor, None]:
    require_gpu("causal_conv1d", [x, weight, bias, cu_seqlens])
    assert activation in ("silu", "swish")
    channels, width = weight.shape
    rows = F.pad(_as_rows(x, cu_seqlens).mT, (width - 1, 0))
    output = F.conv1d(rows, weight.float()[:, None], None if bias is None else bias.float(), groups=channels)
    return _as_given(F.silu(output.mT), cu_seqlens).to(x.dtype), None


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    require_gpu("chunk_simple_gla", [q, k, v, g, cu_seqlens, initial_state])
    output, state = _recurrence(q, k, v, g, None, scale, cu_seqlens, initial_state)
    return output, state if output_final_state else None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    require_gpu("chunk_gated_delta_rule", [q, k, v, g, beta, cu_seqlens, initial_state])
    assert not any(options.values()), options
    q, k = (one.repeat_interleave(v.shape[2] // k.shape[2], 2) for one in (q, k))
    output, state = _recurrence(q, k, v, g, beta, k.shape[3] ** -0.5, cu_seqlens, initial_state)
    return output, state if output_final_state else None


def _recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float,
    bounds: Tensor | None,
    first_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """q and k [B, T, heads, K], v [B, T, heads, V], g and beta [B, T, heads] -> like v, and [sequences, heads, K, V]"""
    if not q.dtype == k.dtype == v.dtype or not q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape:
        raise RuntimeError("The scan needs queries, keys and values of one type, with the same heads.")
    # A shorter sequence's row ends in zeros, which leave its state as it is.
    queries, keys, values, log_decays = (_as_rows(one, bounds).unbind(1) for one in (q, k, v, g))
    rates = None if beta is None else _as_rows(beta, bounds).unbind(1)
    state = keys[0].new_zeros(*keys[0].shape, v.shape[3])
    if first_state is not None:
        if first_state.shape != state.shape:
            raise ValueError(f"The scan needs a state of {list(state.shape)}, not {list(first_state.shape)}.")
        state = first_state
    outputs = []
    for time, (query, key, value, log_decay) in enumerate(zip(queries, keys, values, log_decays, strict=True)):
        state = state * log_decay.exp()[..., None, None]
        if rates is not None:  # the delta rule writes only what the state does not hold yet
            value = (value - (key[..., None] * state).sum(2)) * rates[time][..., None]
        state = state + key[..., None] * value[..., None, :]
        outputs.append((query[..., None] * state).sum(2))
    return _as_given(torch.stack(outputs, 1) * scale, bounds).to(v.dtype), state


def _as_rows(x: Tensor, bounds: Tensor | None) -> Tensor:
    """In float32, with a row for each sequence."""
    if bounds is None:
        return x.float()
    if x.shape[:2] != (1, int(bounds[-1])):
        raise ValueError(f"Packed sequences must be one row of {int(bounds[-1])} tokens, not {list(x.shape[:2])}.")
    return pad_sequence(list(x[0].float().split(bounds.diff().tolist())), batch_first=True)


def _as_given(rows: Tensor, bounds: Tensor | None) -> Tensor:
    if bounds is None:
        return rows
    return rows[torch.arange(rows.shape[1], device=rows.device) < bounds.diff()[:, None]][None]
