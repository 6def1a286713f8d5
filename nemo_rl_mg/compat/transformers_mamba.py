"""`transformers` clamps Mamba's time step from below. The kernels that Megatron and vLLM use don't."""

import math

import torch


def lift_time_step_clamp(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            vars(module)["time_step_limit"] = (0.0, math.inf)
