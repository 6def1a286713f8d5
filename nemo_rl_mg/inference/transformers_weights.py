"""Replaces the weights of a `transformers` engine."""

from collections.abc import Iterator

from torch import Tensor
from transformers import PreTrainedModel

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.loader_trace import trace_loader
from nemo_rl_mg.inference.partial_tensor import as_tensor
from nemo_rl_mg.models.families import Family
from nemo_rl_mg.models.names import plain_views
from nemo_rl_mg.resharding.plan import Need
from nemo_rl_mg.resharding.slices import Received, TensorInfo


class TransformersWeights:
    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self._tensors = model.state_dict()
        self._views = plain_views({name: tensor.shape for name, tensor in self._tensors.items()}, family)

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

    def _place_of(self, name: str) -> Tensor:
        """The part of the model that is this plain tensor."""
        if name in self._tensors:
            return self._tensors[name]
        if name not in self._views:
            raise RunError(f"The engine has no place for {name}.")
        view = self._views[name]
        tensor = self._tensors[view.source]
        return tensor if view.expert is None else view.take(tensor[view.expert])
