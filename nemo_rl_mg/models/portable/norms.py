"""RMS norms. Megatron's own refuses sequence parallelism."""

from typing import Any

import torch
from megatron.core.jit import jit_fuser
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional as F


def _scale(size: int, config: TransformerConfig) -> nn.Parameter:
    scale = nn.Parameter(torch.full((size,), 1.0 - config.layernorm_zero_centered_gamma, dtype=config.params_dtype))
    vars(scale)["sequence_parallel"] = config.sequence_parallel  # has Megatron sum its gradient over the TP ranks
    return scale


def _normalise(x: Tensor, scale: Tensor, eps: float, zero_centered: bool) -> Tensor:
    if not x.is_cpu and not zero_centered and x.dtype == scale.dtype:
        return F.rms_norm(x, scale.shape, scale, eps)  # one fused kernel, which takes the scale in x's own type
    return _Normalise.apply(x, scale.float() + 1 if zero_centered else scale.float(), eps).to(scale.dtype)


class _Normalise(torch.autograd.Function):
    """Keeps only its input, as a fused kernel does. On a CPU, torch's own keeps a copy more and makes more passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt_()  # `vector_norm` is less exact on a CPU
        ctx.save_for_backward(x, scale, inverse)
        return (x * inverse).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, scale, inverse = ctx.saved_tensors
        products = gradient * x
        to_scale = inverse.flatten() @ products.flatten(0, -2)
        along = (products @ scale)[..., None] * inverse.square() / x.shape[-1]
        return torch.mul(gradient, scale, out=products).addcmul_(x, -along).mul_(inverse), to_scale, None


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.eps, self.weight = eps, _scale(hidden_size, config)
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(x, self.weight, self.eps, self.zero_centered_gamma)


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    """A norm, then a linear layer. The bridge knows it by this name."""

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _scale(input_size, config)
        # LoRA uses these two of Transformer Engine's attributes.
        self.return_layernorm_output, self.tp_size = False, config.tensor_model_parallel_size

    def forward(self, x: Tensor) -> tuple[Tensor | None, ...]:
        eps, zero_centered = self.config.layernorm_epsilon, self.config.layernorm_zero_centered_gamma
        x = _normalise(x, self.layer_norm_weight, eps, zero_centered)
        return *super().forward(x), *[x] * self.return_layernorm_output


@jit_fuser
def _normalise_groups(x: Tensor, scale: Tensor, group_size: int, eps: float) -> Tensor:
    groups = F.rms_norm(x.float().unflatten(-1, (-1, group_size)), (group_size,), eps=eps)
    return (groups.flatten(-2) * scale).to(x.dtype)


class GroupedRMSNorm(nn.Module):
    """Mamba's output norm, over each group of channels."""

    tp_group: torch.distributed.ProcessGroup  # the mixer sets it

    def __init__(self, size: int, eps: float, group_size: int, norm_before_gate: bool, **placement: Any) -> None:
        super().__init__()
        self.eps, self.group_size, self.weight = eps, group_size, nn.Parameter(torch.ones(size, **placement))

    def forward(self, x: Tensor) -> Tensor:
        return _normalise_groups(x, self.weight, self.group_size, self.eps)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, {"weight": 0}, sharded_offsets, **groups
        )
