"""RMS norms. Megatron's own refuses sequence parallelism."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.jit import jit_fuser
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional as F


def _scale(size: int, config: TransformerConfig) -> nn.Parameter:
    initial = 0.0 if config.layernorm_zero_centered_gamma else 1.0
    scale = nn.Parameter(torch.full((size,), initial, dtype=config.params_dtype))
    vars(scale)["sequence_parallel"] = config.sequence_parallel  # has Megatron sum its gradient over the TP ranks
    return scale


def _normalise(x: Tensor, scale: Tensor, eps: float, zero_centered: bool) -> Tensor:
    if not x.is_cpu and not zero_centered and x.dtype == scale.dtype:
        return F.rms_norm(x, scale.shape, scale, eps)  # one fused kernel, which takes the scale in x's own type
    gamma = scale.float() + 1 if zero_centered else scale.float()
    return _Normalise.apply(x, gamma, eps).to(scale.dtype)


class _Normalise(torch.autograd.Function):
    """Keeps only its input, as a fused kernel does. On a CPU, torch's own keeps a copy more and makes more passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        mean_square = x.float().square().mean(-1, keepdim=True)  # `vector_norm` is less exact on a CPU
        inverse_rms = (mean_square + eps).rsqrt_()
        ctx.save_for_backward(x, scale, inverse_rms)
        return (x * inverse_rms).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        """grad_x = (gradient × scale − x × projection) / rms, with projection = mean(gradient × scale × x) / rms²."""
        x, scale, inverse_rms = ctx.saved_tensors
        products = gradient * x
        grad_scale = inverse_rms.flatten() @ products.flatten(0, -2)
        projection = (products @ scale)[..., None] * inverse_rms.square() / x.shape[-1]
        grad_x = torch.mul(gradient, scale, out=products)  # last, since it takes their memory
        grad_x.addcmul_(x, -projection)
        grad_x.mul_(inverse_rms)
        return grad_x, grad_scale, None


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.eps = eps
        self.weight = _scale(hidden_size, config)
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(x, self.weight, self.eps, self.zero_centered_gamma)


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    """A norm, then a linear layer. The bridge knows it by this name."""

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _scale(input_size, config)
        # LoRA uses these two of Transformer Engine's attributes.
        self.return_layernorm_output = False
        self.tp_size = config.tensor_model_parallel_size

    def forward(self, x: Tensor) -> tuple[Tensor | None, ...]:
        config = self.config
        x = _normalise(x, self.layer_norm_weight, config.layernorm_epsilon, config.layernorm_zero_centered_gamma)
        output, bias = super().forward(x)
        if self.return_layernorm_output:
            return output, bias, x
        return output, bias


@jit_fuser
def _normalise_groups(x: Tensor, scale: Tensor, group_size: int, eps: float) -> Tensor:
    groups = F.rms_norm(x.float().unflatten(-1, (-1, group_size)), (group_size,), eps=eps)
    return (groups.flatten(-2) * scale).to(x.dtype)


class _SplitScale(nn.Module):
    """A norm whose scale the tensor-parallel ranks split."""

    weight: nn.Parameter
    tp_group: torch.distributed.ProcessGroup

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[tuple[int, int, int], ...] = (), metadata: Any = None
    ) -> ShardedStateDict:
        split_axes = {"weight": 0}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight},
            prefix,
            split_axes,
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )


class GroupedRMSNorm(_SplitScale):
    """Mamba's output norm, over each group of channels. The mixer sets its `tp_group`."""

    def __init__(self, size: int, eps: float, group_size: int, norm_before_gate: bool, **placement: Any) -> None:
        super().__init__()
        self.eps = eps
        self.group_size = group_size
        self.weight = nn.Parameter(torch.ones(size, **placement))

    def forward(self, x: Tensor) -> Tensor:
        return _normalise_groups(x, self.weight, self.group_size, self.eps)


class AllHeadsRMSNorm(_SplitScale):
    """Over all of a token's heads at once, which are on several tensor-parallel ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, heads: int) -> None:
        """`hidden_size` is a head's."""
        super().__init__()
        self.eps = eps
        self.size = heads * hidden_size
        self.tp_group = parallel_state.get_tensor_model_parallel_group()
        self.weight = nn.Parameter(torch.ones(self.size // self.tp_group.size(), dtype=config.params_dtype))
        set_tensor_model_parallel_attributes(self.weight, is_parallel=True, dim=0, stride=1)

    def forward(self, x: Tensor) -> Tensor:
        """[..., this rank's heads, D]"""
        values = x.flatten(-2).float()
        squares = reduce_from_tensor_model_parallel_region(values.square().sum(-1, keepdim=True), self.tp_group)
        squares = copy_to_tensor_model_parallel_region(squares, self.tp_group)  # sums its gradient over the ranks too
        normalised = values * (squares / self.size + self.eps).rsqrt()
        return (normalised * self.weight).to(x.dtype).view(x.shape)
