"""The one place that chooses between Triton and PyTorch."""

import warnings
from functools import cache
from types import ModuleType

import torch

from nemo_rl_mg.kernels import passes


def passes_for(device: torch.device) -> ModuleType:
    return checked_triton(device) if device.type == "cuda" else passes


@cache
def checked_triton(device: torch.device) -> ModuleType:
    """Triton's passes, if they run here and agree with PyTorch's."""
    try:
        from nemo_rl_mg.kernels import triton_passes

        for ours, theirs in zip(_results(triton_passes, device), _results(passes, device), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=2e-2 if ours.dtype == torch.bfloat16 else 1e-4, atol=1e-5)
    except Exception as error:
        warnings.warn(f"The Triton log-prob kernels failed their check, so slower ones run: {error}", stacklevel=2)
        return passes
    return triton_passes


def _results(module: ModuleType, device: torch.device) -> list[torch.Tensor]:
    random, results = torch.Generator().manual_seed(0), []
    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(3, 5003, generator=random).mul(4).round().to(device, dtype)
        shift, factors = logits.amax(1).float(), torch.randn(3, 3, generator=random).to(device)
        for cut in (None, passes.Cut(shift - 3, torch.tensor([0, 2500, 6000], device=device))):
            results += [module.moments(logits, shift, 0.7, cut, True), logits.clone()]
            module.gradient(results[-1], shift, 0.7, cut, *factors)
    return results
