"""What goes to an engine, and what comes back."""

from dataclasses import dataclass, field

import numpy as np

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


@dataclass
class Orders:
    """One message from the driver to a replica."""

    requests: list[tuple[int, Request]] = field(default_factory=list)  # each with the DP rank that is to serve it
    cancelled: list[int] = field(default_factory=list)  # ids of requests
    pause: bool = False

    def is_empty(self) -> bool:
        return not (self.requests or self.cancelled or self.pause)

    def extend(self, later: "Orders") -> None:
        self.requests += later.requests
        self.cancelled += later.cancelled
        self.pause = self.pause or later.pause
