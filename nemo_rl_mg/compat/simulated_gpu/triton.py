"""Triton's kernels run in its interpreter. That takes milliseconds for each token, so the commonest have stand-ins."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.interpreter import GridExecutor

from nemo_rl_mg.compat.simulated_gpu import device
from nemo_rl_mg.compat.simulated_gpu.imports import around_import
from nemo_rl_mg.compat.simulated_gpu.memory import require_gpu

SWIGLU = "megatron.core.fusions.fused_bias_swiglu"


def hooks() -> list[Any]:
    return [around_import(SWIGLU, _in_pytorch)]


@contextmanager
def _in_pytorch() -> Iterator[None]:
    """Megatron has the same function both ways."""
    yield
    vars(sys.modules[SWIGLU])["HAVE_TRITON"] = False


def checking_launches() -> AbstractContextManager[object]:
    """The interpreter would take a tensor from anywhere."""
    interpret = GridExecutor.__call__

    def launch(self: Any, *arguments: Any, **options: Any) -> None:
        require_gpu(f"the Triton kernel {self.fn.__name__}", [*arguments, *options.values()])
        with device.absent():
            if stand_in := STAND_INS.get((Path(self.fn.__code__.co_filename).name, self.fn.__name__)):
                stand_in(*arguments)
            else:
                interpret(self, *arguments, **options)

    return patch.object(GridExecutor, "__call__", launch)


def _levels(
    logits: Tensor, stride: int, width: int, shift: Tensor, scale: float, cut_value: Any, cut_column: Any
) -> tuple[Tensor, Tensor]:
    """And which tokens are kept."""
    assert (stride, width) == (logits.stride(0), logits.shape[1])
    is_kept = torch.tensor(True)
    if cut_value is not None:
        is_late_enough = torch.arange(width) >= cut_column[:, None]
        is_kept = (logits > cut_value[:, None]) | ((logits == cut_value[:, None]) & is_late_enough)
    return ((logits - shift[:, None]) * scale).clamp(min=-60), is_kept


def _moments(*arguments: Any) -> None:
    *inputs, masses, weighted = arguments
    levels, is_kept = _levels(*inputs)
    masses.copy_((levels.exp() * is_kept).sum(1))
    if weighted is not None:
        weighted.copy_((levels.exp() * levels * is_kept).sum(1))


def _gradient(*arguments: Any) -> None:
    *inputs, everywhere, base, slope = arguments
    levels, is_kept = _levels(*inputs)
    factor = base[:, None] if slope is None else base[:, None] + slope[:, None] * levels
    inputs[0].copy_(levels.exp() * (everywhere[:, None] + factor * is_kept))


# Our own log-prob kernels. Their tests run the real ones in the interpreter.
STAND_INS = {
    ("triton_passes.py", "moments_kernel"): _moments,
    ("triton_passes.py", "gradient_kernel"): _gradient,
}
