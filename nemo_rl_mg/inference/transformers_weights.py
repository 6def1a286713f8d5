"""Replaces the weights of a `transformers` engine."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from nemo_rl_mg.errors import RunError


class TransformersWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def begin(self) -> None:
        self._tensors = self._model.state_dict()
        self._unloaded = {tensor.data_ptr(): name for name, tensor in self._tensors.items()}  # tied ones count once

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            whole, part = self._place_of(name)
            part.copy_(tensor)
            self._unloaded.pop(whole.data_ptr(), None)

    def finish(self) -> None:
        if self._unloaded:
            raise RunError(f"The engine's {min(self._unloaded.values())} was not loaded.")

    def _place_of(self, stored_name: str) -> tuple[Tensor, Tensor]:
        """The model's tensor, and the part of it that a checkpoint stores under this name. Experts are stacked here."""
        name = stored_name
        if name not in self._tensors:
            name = re.sub(r"^backbone\.", "model.", name)  # Nemotron-H's checkpoints have the older prefix
        if name in self._tensors:
            return self._tensors[name], self._tensors[name]

        match = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if match:
            experts, index, projection = match.groups()
            stack = self._tensors.get(f"{experts}.{projection}_proj")
            if stack is not None:
                return stack, stack[int(index)]
            stack = self._tensors.get(f"{experts}.gate_up_proj")
            if stack is not None:
                gate, up = stack[int(index)].chunk(2)
                return stack, up if projection == "up" else gate
        raise RunError(f"The engine has no place for {stored_name}.")
