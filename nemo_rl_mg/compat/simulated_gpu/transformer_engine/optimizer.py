"""Adam, and the gradient's norm and clipping, each over lists of tensors."""

import torch
from torch import Tensor

from nemo_rl_mg.compat.simulated_gpu.memory import kernel

Lists = list[list[Tensor]]


@kernel
def multi_tensor_adam(
    chunk_size: int,
    overflow: Tensor,
    lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    is_decoupled: int,
    corrects_bias: int,
    weight_decay: float,
) -> None:
    assert is_decoupled and corrects_bias
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.data -= lr * (direction + weight_decay * weight)


@kernel
def multi_tensor_l2norm(chunk_size: int, overflow: Tensor, lists: Lists, per_tensor: bool) -> tuple[Tensor, Tensor]:
    norms = torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in lists[0]])
    return norms.norm().float()[None], norms.float()


@kernel
def multi_tensor_scale(chunk_size: int, overflow: Tensor, lists: Lists, factor: float) -> None:
    for source, destination in zip(*lists, strict=True):
        destination.copy_(source * factor)


@kernel
def multi_tensor_scale_tensor(chunk_size: int, overflow: Tensor, lists: Lists, factor: Tensor) -> None:
    multi_tensor_scale(chunk_size, overflow, lists, factor.item())


KERNELS = multi_tensor_adam, multi_tensor_l2norm, multi_tensor_scale, multi_tensor_scale_tensor
