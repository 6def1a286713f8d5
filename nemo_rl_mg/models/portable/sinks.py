"""Flash attention with sinks. A head's sink is one more score in each of its softmaxes, with no value."""

from typing import Any

import torch
from torch import Tensor


class FlashWithSinks(torch.autograd.Function):
    """torch's kernel has no sinks, and no gradient for the log-sums that would add them afterwards.

    Its backward pass needs neither. It works from the output and the log-sums, so it is given those with the sinks.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, *options: Any) -> Tensor:
        """query [T, heads, D], sinks [heads]. `options` are the kernel's, from the bounds to the window."""
        output, log_sums, random_state = torch.ops.torch_attn._varlen_attn(query, key, value, *options)
        with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])  # [heads, T]
        keys_share = (log_sums - with_sinks).exp()
        output = (output * keys_share.T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, with_sinks, random_state)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums, random_state = ctx.saved_tensors
        *sizes, is_causal, scale, window = ctx.options
        gradient = gradient.contiguous()
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            gradient, query, key, value, output, log_sums, *sizes, is_causal, random_state, scale, window
        )
        # A larger sink shrinks the output, in proportion to its own share of the softmax.
        sinks_share = (sinks.float()[:, None] - log_sums).exp()
        along_output = (gradient.float() * output).sum(2).T
        grad_sinks = -(sinks_share * along_output).sum(1)
        return *gradients, grad_sinks.to(sinks.dtype), *[None] * len(ctx.options)
