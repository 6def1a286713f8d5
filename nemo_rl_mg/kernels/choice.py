"""The one place that chooses between Triton and PyTorch."""

import warnings
from functools import cache

import torch

from nemo_rl_mg.kernels import passes
from nemo_rl_mg.kernels.passes import Cut, Passes


def passes_for(device: torch.device) -> Passes:
    if device.type == "cuda":
        return checked_triton(device)
    return passes


@cache
def checked_triton(device: torch.device) -> Passes:
    """Triton's passes, if they run here and agree with PyTorch's."""
    try:
        from nemo_rl_mg.kernels import triton_passes

        triton_results = _sample_results(triton_passes, device)
        pytorch_results = _sample_results(passes, device)
        for found, expected in zip(triton_results, pytorch_results, strict=True):
            tolerance = 2e-2 if found.dtype == torch.bfloat16 else 1e-4
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=1e-5)
    except Exception as error:
        warnings.warn(f"The Triton log-prob kernels failed their check, so slower ones run: {error}", stacklevel=2)
        return passes
    return triton_passes


def _sample_results(implementation: Passes, device: torch.device) -> list[torch.Tensor]:
    """Both passes on fixed logits. They are rounded so that many tie, and end part of the way through a block."""
    generator = torch.Generator().manual_seed(0)
    scale = 0.7
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(3, 5003, generator=generator).mul(4).round().to(device, dtype)
        max_logit = logits.amax(1).float()
        everywhere, base, slope = torch.randn(3, 3, generator=generator).to(device)
        for cut in (None, Cut(max_logit - 3, torch.tensor([0, 2500, 6000], device=device))):
            results.append(implementation.moments(logits, max_logit, scale, cut, with_weighted=True))
            gradient = logits.clone()
            implementation.gradient(gradient, max_logit, scale, cut, everywhere, base, slope)
            results.append(gradient)
    return results
