"""Linear layers for decoding, where a few tokens meet a large matrix."""

from torch import Tensor, nn
from torch.nn import functional as F

FEW_TOKENS = range(8, 257)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With the weight on the left, a CPU does not repack it, which takes as long as the product."""
    if not x.is_cpu or x.numel() // x.shape[-1] not in FEW_TOKENS:
        return F.linear(x, weight, bias)
    product = (weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return product if bias is None else product.add_(bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_for_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
