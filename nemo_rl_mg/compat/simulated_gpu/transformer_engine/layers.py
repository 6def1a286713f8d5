"""Products, norms and RoPE. Each takes the extension's own arguments, computes in float32, and rounds once."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat.simulated_gpu.memory import kernel
from nemo_rl_mg.compat.simulated_gpu.transformer_engine import fused_attention

DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def _product(a: Tensor, transposes_a: bool, b: Tensor, transposes_b: bool) -> Tensor:
    """cuBLAS counts in columns, so this is B times A."""
    if a.dtype != b.dtype:
        raise RuntimeError(f"cuBLAS can't multiply {a.dtype} by {b.dtype}.")
    if not (a.is_contiguous() and b.is_contiguous()):
        raise RuntimeError("Transformer Engine's product takes no strides, so its matrices must be contiguous.")
    a = a.float().flatten(0, -2)
    return (b.float().flatten(0, -2).T if transposes_b else b.float()) @ (a.T if transposes_a else a)


@kernel
def generic_gemm(
    a: Tensor,
    transposes_a: bool,
    b: Tensor,
    transposes_b: bool,
    out: Tensor | None,
    quantizer: None,
    out_dtype: Any,
    bias: Tensor | None,
    bias_dtype: object,
    gelu: bool,
    gelu_input: None,
    is_gradient: bool,
    workspace: Tensor,
    workspace_bytes: int,
    accumulates: bool,
    splits_accumulator: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None, None, None]:
    assert quantizer is None and not gelu and options["comm_overlap"] is None and options["alpha"] == 1
    result, to_bias = _product(a, transposes_a, b, transposes_b), None
    if bias is not None and is_gradient:
        to_bias = b.float().flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        return result.to(a.dtype if out_dtype is None else DTYPES[out_dtype.name]), to_bias, None, None
    _store(out, result, accumulates)
    return out, to_bias, None, None


@kernel
def te_general_grouped_gemm(
    all_a: list[Tensor],
    transposes_a: bool,
    all_b: list[Tensor],
    transposes_b: bool,
    outs: list[Tensor],
    out_dtype: object,
    rows: list[int],
    biases: list[Tensor],
    bias_dtype: object,
    is_one_output: bool,
    gelu_inputs: object,
    is_gradient: bool,
    workspaces: object,
    workspace_bytes: int,
    accumulates: bool,
    *_: object,
) -> list[Tensor]:
    """In a gradient's product, the `biases` are filled with their own gradients. Without biases, they are empty."""
    for a, b, out, bias in zip(all_a, all_b, outs[0].split(rows) if is_one_output else outs, biases, strict=True):
        result = _product(a, transposes_a, b, transposes_b)
        if bias.numel() and is_gradient:
            bias.data.copy_(b.float().sum(0))
        elif bias.numel():
            result += bias
        _store(out, result, accumulates)
    return biases


def _store(out: Tensor, result: Tensor, accumulates: bool) -> None:
    result = result.view(out.shape)
    out.data.copy_(out + result if accumulates else result)


@kernel
def rmsnorm_fwd(
    x: Tensor, weight: Tensor, eps: float, out: None, quantizer: None, dtype: Any, margin: int, zero_centered: bool
) -> tuple[Tensor, None, Tensor]:
    assert out is None and quantizer is None
    inverse = (x.float().square().mean(-1) + eps).rsqrt()
    result = x * inverse[..., None] * (weight.float() + zero_centered)
    return result.to(DTYPES[dtype.name]), None, inverse


@kernel
def rmsnorm_bwd(
    gradient: Tensor, x: Tensor, inverse: Tensor, weight: Tensor, margin: int, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    normalised = x * inverse[..., None]
    gradient = gradient.float().view(x.shape)
    scaled = gradient * (weight.float() + zero_centered)
    to_x = (scaled - normalised * (scaled * normalised).mean(-1, keepdim=True)) * inverse[..., None]
    return to_x.to(x.dtype), (gradient * normalised).flatten(0, -2).sum(0).to(weight.dtype)


@kernel
def fused_rope_forward(x: Tensor, angles: Tensor, *layout: Any) -> Tensor:
    return _rotate(x, angles, *layout)


@kernel
def fused_rope_backward(gradient: Tensor, angles: Tensor, *layout: Any) -> Tensor:
    return _rotate(gradient, -angles, *layout)


def _rotate(
    x: Tensor, angles: Tensor, starts: None, layout: Any, interleaved: bool, bounds: Tensor, ranks: int, rank: int
) -> Tensor:
    """x [T, heads, D] or [T, B, heads, D], angles [positions, 1, 1, at most D]"""
    assert starts is None and not interleaved and layout.name in ("NVTE_THD", "NVTE_SBHD")
    lengths = bounds.diff().tolist() if layout.name == "NVTE_THD" else [len(x) * ranks]
    angles = angles[torch.cat([fused_attention.own_positions(length, ranks, rank) for length in lengths])]
    angles = angles[:, 0] if x.dim() == 3 else angles
    turning, rest = x.float().tensor_split([angles.shape[-1]], -1)
    first, second = turning.chunk(2, -1)
    turned = turning * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned, rest], -1).to(x.dtype)


KERNELS = generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, fused_rope_forward, fused_rope_backward
