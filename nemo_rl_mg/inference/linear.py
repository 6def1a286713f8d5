"""Linear layers for decoding, where a few tokens meet a large matrix."""

from torch import Tensor, nn
from torch.nn import functional as F

FEW_TOKENS = range(8, 257)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., in] and a weight [out, in] -> [..., out]"""
    tokens = x.numel() // x.shape[-1]
    if not x.is_cpu or tokens not in FEW_TOKENS:
        return F.linear(x, weight, bias)
    # With the weight on the left, a CPU does not repack it, which takes as long as the product.
    transposed = weight @ x.flatten(0, -2).T
    product = transposed.T.contiguous().unflatten(0, x.shape[:-1])
    if bias is not None:
        product.add_(bias)
    return product


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_for_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:  # a subclass may have a `forward` of its own
            module.__class__ = Linear
