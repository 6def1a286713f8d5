"""What goes to an engine, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nemo_rl_mg.batch import Array
from nemo_rl_mg.config import Sampling

KEPT_MARGIN = 32  # room in a recorded set for ties with the k-th token
LARGE_FIELDS = ("kept_ids", "routes")  # of a completion


class Capacity(NamedTuple):
    """What one data-parallel rank of an engine can run at once."""

    requests: int
    tokens: float  # in its cache


@dataclass(frozen=True)
class Request:
    id: int
    prompt: np.ndarray
    max_new_tokens: int
    sampling: Sampling
    seed: int
    is_trained: bool  # if so, the engine records what the trainer will replay
    stop: tuple[str, ...] = ()  # it ends with the token that completes one of these
    earlier_responses: tuple[np.ndarray, ...] = ()  # to the same prompt, to draft from
    longest_earlier: int | None = None  # the tokens of the longest of such responses
    due: int = 0  # a lower one is needed by an earlier step


@dataclass(frozen=True)
class Completion:
    """T tokens after a prompt of P. On the driver, its `LARGE_FIELDS` are references to the engine's object store."""

    id: int
    ids: np.ndarray  # [T]
    logprobs: np.ndarray | None  # [T]; None in a demonstration
    finished: bool  # by a stop token or string, and not by the limit
    kept_ids: Array | None = None  # [T, top-k + margin], padded with −1. All −1 where the set did not fit.
    routes: Array | None = None  # [P + T − 1, layers, experts a token], in the smallest dtype that fits
    versions: np.ndarray | None = None  # [T]: of the weights that sampled each token
    decode_steps: int | None = None  # that it took, where drafts may have made those fewer than its tokens


@dataclass(frozen=True)
class Completions:
    """One message from an engine to the driver. The engine has held back the large fields, which are None here."""

    completions: list[Completion]
    held_back: list[tuple[int, str]]  # for each such array: its completion's index, and the field's name

    def with_arrays(self, arrays: Sequence[Array]) -> list[Completion]:
        completions = list(self.completions)
        for (index, name), array in zip(self.held_back, arrays, strict=True):
            changes: dict[str, Any] = {name: array}
            completions[index] = replace(completions[index], **changes)
        return completions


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
