"""Tensors that hold all the experts of a layer, as `transformers` keeps them and some models are published."""

from collections.abc import Callable

from torch import Tensor

Take = Callable[[Tensor], Tensor]  # from one expert's part of a stack to a view of it, which is a plain tensor
# By the last part of a stack's name: the ends of its plain tensors' names, and how to take each.
Stacks = dict[str, dict[str, Take]]


def whole(expert: Tensor) -> Tensor:
    return expert


def first_half(expert: Tensor) -> Tensor:
    return expert[: len(expert) // 2]


def second_half(expert: Tensor) -> Tensor:
    return expert[len(expert) // 2 :]


# So experts.gate_up_proj, [experts, 2 × size, H], is experts.0.gate_proj.weight, experts.0.up_proj.weight and so on.
STACKS: Stacks = {
    "gate_up_proj": {"gate_proj.weight": first_half, "up_proj.weight": second_half},
    "up_proj": {"up_proj.weight": whole},
    "down_proj": {"down_proj.weight": whole},
}
