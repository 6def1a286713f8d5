"""What an engine is: tokens in, tokens out, and weights that can change."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from nemo_rl_mg.inference.requests import Capacity, Completion, Request
from nemo_rl_mg.resharding.plan import Need
from nemo_rl_mg.resharding.slices import Received, TensorInfo


class EngineWeights(Protocol):
    """Of one rank. Tensors have their names and shapes in a Hugging Face folder."""

    def needs(self, tensors: dict[str, TensorInfo]) -> list[Need]:
        """The slices that it takes of these. Fails, with its name, unless they fill each parameter exactly once."""

    def load(self, weights: Iterator[Received]) -> None:
        """After `Engine.begin_load`. Their memory is reused after the call."""

    def finish(self) -> None:
        """After the last `load`."""


class Engine(Protocol):
    """One rank of a replica. Its tensor-parallel ranks get the same calls, and all its ranks step together."""

    model: nn.Module  # this rank's part
    config: Any  # the model's, from `transformers`
    capacity: Capacity | None  # with None, it is sent every request at once

    @property
    def weights(self) -> EngineWeights: ...

    def add(self, requests: list[Request]) -> None: ...

    def cancel(self, ids: list[int]) -> None:
        """They give no completion. An id that it does not have is ignored."""

    def has_work(self) -> bool: ...

    def step(self) -> list[Completion]:
        """A token more, or with drafts several, for the requests under way. Returns those that have ended."""

    def begin_load(self) -> dict[int, int]:
        """Forget all that the old weights computed. Returns how many tokens each unfinished request has."""

    def sleep(self) -> None:
        """Give the device's memory up. The weights are lost."""

    def wake_weights(self) -> None:
        """Take back the weights' memory, which holds nothing until they are loaded."""

    def wake_kv_cache(self) -> None: ...
