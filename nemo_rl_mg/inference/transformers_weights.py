"""Replaces the weights of a `transformers` engine."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.loader_trace import trace_loader
from nemo_rl_mg.inference.partial_tensor import as_tensor
from nemo_rl_mg.resharding.plan import Need
from nemo_rl_mg.resharding.slices import Received, TensorInfo


class TransformersWeights:
    def __init__(self, model: nn.Module) -> None:
        self._tensors = model.state_dict()

    def needs(self, tensors: dict[str, TensorInfo]) -> list[Need]:
        by_address = {tensor.data_ptr(): name for name, tensor in self._tensors.items()}  # tied ones count once
        parameters = {name: self._tensors[name] for name in by_address.values()}
        return trace_loader(self._copy, tensors, parameters, padding={})

    def load(self, weights: Iterator[Received]) -> None:
        self._copy((received.name, as_tensor(received)) for received in weights)

    def finish(self) -> None:
        """It uses its weights as they are stored."""

    def _copy(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._place_of(name).copy_(tensor)

    def _place_of(self, stored_name: str) -> Tensor:
        """The part of the model that a checkpoint stores under this name. Experts are stacked here."""
        name = stored_name
        if name not in self._tensors:
            name = re.sub(r"^backbone\.", "model.", name)  # Nemotron-H's checkpoints have the older prefix
        if name in self._tensors:
            return self._tensors[name]

        match = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if match:
            experts, index, projection = match.groups()
            stack = self._tensors.get(f"{experts}.{projection}_proj")
            if stack is not None:
                return stack[int(index)]
            stack = self._tensors.get(f"{experts}.gate_up_proj")
            if stack is not None:
                gate, up = stack[int(index)].chunk(2)
                return up if projection == "up" else gate
        raise RunError(f"The engine has no place for {stored_name}.")
