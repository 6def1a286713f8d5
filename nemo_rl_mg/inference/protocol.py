"""What an engine is: tokens in, tokens out, and weights that can change."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from nemo_rl_mg.config import Sampling

KEPT_MARGIN = 32  # room in a recorded set for ties with the k-th token


@dataclass(frozen=True)
class Request:
    id: int
    prompt: np.ndarray
    max_new_tokens: int
    sampling: Sampling
    seed: int
    is_trained: bool  # if so, the engine records what the trainer will replay


@dataclass(frozen=True)
class Completion:
    """T tokens after a prompt of P."""

    id: int
    ids: np.ndarray  # [T]
    logprobs: np.ndarray | None  # [T]; None in a demonstration
    finished: bool  # by a stop token, and not by the limit
    kept_ids: np.ndarray | None = None  # [T, top-k + margin], padded with −1. All −1 where the set did not fit.
    routes: np.ndarray | None = None  # [P + T − 1, layers, experts a token]
    versions: np.ndarray | None = None  # [T]: of the weights that sampled each token


class Engine(Protocol):
    """One rank of a replica. Its ranks are all called alike."""

    model: Any  # this rank's part
    config: Any  # the model's, from `transformers`

    def add(self, requests: list[Request]) -> None: ...

    def has_work(self) -> bool: ...

    def step(self) -> list[Completion]:
        """A token more for the requests under way. Returns those that have ended."""

    def begin_load(self) -> dict[int, int]:
        """Forget all that the old weights computed. Returns how many tokens each unfinished request has."""

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None: ...

    def end_load(self) -> None:
        """Fails, with its name, if a parameter was not loaded."""

    def sleep(self) -> None:
        """Give the device's memory up. The weights are lost."""

    def wake(self, part: str) -> None:
        """Take back the memory of "weights" or "kv_cache"."""
