"""Makes the recurrent layers of `transformers` run anywhere, and compute what Megatron's and vLLM's do."""

import math
from contextlib import AbstractContextManager

import torch

from nemo_rl_mg.compat.gpu_packages import hidden


def without_gpu_kernels() -> AbstractContextManager[None]:
    """Around making a model. It would call these wherever they are installed, even on a CPU."""
    return hidden("mamba_ssm", "causal_conv1d", "fla")


def lift_time_step_clamp(model: torch.nn.Module) -> None:
    """It clamps Mamba's time step from below, and the kernels don't."""
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            vars(module)["time_step_limit"] = (0.0, math.inf)
