"""A linear layer that every tensor-parallel rank has whole. Megatron has only Transformer Engine's."""

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


class DuplicatedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, config: TransformerConfig, bias: bool, **_: object) -> None:
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel  # as a norm's scale

    def forward(self, x: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(x), None
