"""A rank's experts. In bfloat16 on a GPU, each of their two projections is one grouped product."""

from typing import Any

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.fusions.fused_weighted_squared_relu import weighted_squared_relu_impl
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters

SIZE_MULTIPLE = 8  # the kernel reads rows that start on 16 bytes


class GroupedExperts(SequentialMLP):
    """It keeps Megatron's module for each expert, so the weights have the same names in every layout."""

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """hidden [T, H], sorted by expert; tokens_per_expert [experts], on the host; probabilities [T] -> [T, H]"""
        if not self._can_group(hidden):
            return super().forward(hidden, tokens_per_expert, probabilities)
        tokens = len(hidden)
        if not tokens:
            # The kernel needs a row. The other path would give the gradients in another order than this rank's peers
            # get them, and DDP reduces each bucket as soon as it is full.
            hidden = F.pad(hidden, (0, 0, 0, 1))
            probabilities = F.pad(probabilities, (0, 1))
            tokens_per_expert = F.pad(tokens_per_expert[1:], (0, 1), value=1)  # [0, 0, 0] -> [0, 0, 1]
        ends = tokens_per_expert.cumsum(0).int().to(hidden.device, non_blocking=True)
        counts = tokens_per_expert.tolist()

        intermediate = _grouped_linear(hidden, [expert.linear_fc1 for expert in self.local_experts], ends, counts)
        if self.config.gated_linear_unit:
            activated = weighted_bias_swiglu_impl(intermediate, None, probabilities[:, None])
        else:
            activated = weighted_squared_relu_impl(intermediate, probabilities[:, None])
        output = _grouped_linear(activated, [expert.linear_fc2 for expert in self.local_experts], ends, counts)
        return output[:tokens], None

    def _can_group(self, hidden: Tensor) -> bool:
        config = self.config
        if hidden.is_cpu or hidden.dtype != torch.bfloat16 or len(self.local_experts) == 1:
            return False
        fc1 = self.local_experts[0].linear_fc1
        fc2 = self.local_experts[0].linear_fc2
        has_adapters = type(fc1) is not ColumnParallelLinear or type(fc2) is not RowParallelLinear
        if has_adapters or config.add_bias_linear or config.moe_apply_probs_on_input:
            return False
        fused_activation = F.silu if config.gated_linear_unit else squared_relu
        if config.activation_func is not fused_activation or config.activation_func_clamp_value:
            return False
        return all(size % SIZE_MULTIPLE == 0 for size in fc2.weight.shape)


def _grouped_linear(
    x: Tensor, linears: list[ColumnParallelLinear | RowParallelLinear], ends: Tensor, counts: list[int]
) -> Tensor:
    """x [T, inputs] -> [T, outputs]. Expert i has `counts[i]` rows, which end at `ends[i]`."""
    for linear in linears:
        wait_for_parameters(linear)
    weights = [linear.weight for linear in linears]
    return _GroupedLinear.apply(x.contiguous(), ends, counts, *weights)


class _GroupedLinear(torch.autograd.Function):
    """Stacks the weights again for the backward pass: a copy kept for it would double their memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, counts: list[int], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, ends, *weights)
        ctx.counts = counts
        return F.grouped_mm(x, torch.stack(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, *weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        grad_x = F.grouped_mm(gradient, torch.stack(weights), offs=ends)
        weights_are_frozen = not any(ctx.needs_input_grad[3:])
        if weights_are_frozen:
            return grad_x, None, None, *[None] * len(weights)
        grad_weights = F.grouped_mm(gradient.T, x, offs=ends)
        for expert, count in enumerate(ctx.counts):
            if not count:  # torch does not promise that the product of no rows is written
                grad_weights[expert].zero_()
        return grad_x, None, None, *grad_weights
