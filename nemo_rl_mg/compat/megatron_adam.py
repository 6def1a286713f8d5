"""Adam for Megatron's optimizer, where Transformer Engine's is missing.

Megatron falls back to torch's, whose step count it can't restore, and whose checkpoints differ from a GPU run's.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.adam import adam


class FusedAdam(torch.optim.Optimizer):
    """torch's fused kernel, with Transformer Engine's state layout: one step count for each parameter group."""

    def __init__(self, params: Iterable[Any], adam_w_mode: bool = True, capturable: bool = False, **defaults: Any):
        super().__init__(params, {"bias_correction": True, **defaults})
        self.decoupled = adam_w_mode

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            steps = group.get("step", 0)
            group["step"] = steps + 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_one(parameter, group, steps)

    def _step_one(self, parameter: torch.Tensor, group: dict[str, Any], steps: int) -> None:
        """On the device where its moments are, which may be the host."""
        assert parameter.grad is not None
        if not self.state[parameter]:
            self.state[parameter] = new_moments(parameter, parameter.device)
        moments = self.state[parameter]
        device = moments["exp_avg"].device
        weight = local(parameter).to(device)
        gradient = local(parameter.grad).to(device)
        adam(
            params=[weight],
            grads=[gradient],
            exp_avgs=[moments["exp_avg"]],
            exp_avg_sqs=[moments["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[weight.new_full((), steps)],  # before this one: torch adds 1
            fused=True,
            decoupled_weight_decay=self.decoupled,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        if weight.device != parameter.device:
            local(parameter).copy_(weight)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, if it is a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def new_moments(parameter: torch.Tensor, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.zeros_like(local(parameter), device=device) for name in ("exp_avg", "exp_avg_sq")}


def install(always: bool) -> None:
    """With `always`, in the place of Transformer Engine's too."""
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    if always or optimizer.USING_PYTORCH_OPTIMIZER:
        optimizer.Adam = FusedAdam
        optimizer.USING_PYTORCH_OPTIMIZER = False
        distrib_optimizer.Adam = FusedAdam
        distrib_optimizer.HAVE_APEX_OR_TE = True
        distrib_optimizer.USING_APEX_OPTIMIZER = True
