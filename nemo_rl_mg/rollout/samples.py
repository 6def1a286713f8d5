"""What an episode leaves, and the batch that several make."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.data.columns import Messages
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.requests import Completion

NO_TOKENS = np.zeros(0, np.int32)


@dataclass(eq=False)
class Sample:
    prompt: Prompt
    tokens: np.ndarray  # the prompt, and all that has followed
    completions: list[Completion] = field(default_factory=list)  # one for each turn
    starts: list[int] = field(default_factory=list)  # of each completion, in `tokens`
    messages: Messages = field(default_factory=list)  # those after the prompt
    finished: bool = False
    reward: float | None = None  # None leaves it out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    def extend(self, completion: Completion, between: np.ndarray = NO_TOKENS) -> None:
        """`between` comes before the completion, and is not trained on."""
        self.starts.append(len(self.tokens) + len(between))
        self.completions.append(completion)
        self.tokens = np.concatenate([self.tokens, between, completion.ids])
        self.finished = bool(completion.finished)

    def add_reply(self, completion: Completion, text: str, between: np.ndarray = NO_TOKENS) -> None:
        self.extend(completion, between)
        self.messages.append({"role": "assistant", "content": text})

    def joined(self, name: Literal["logprobs", "versions", "kept_ids"]) -> np.ndarray:
        """A field of its completions, for each response token."""
        return np.concatenate([getattr(completion, name) for completion in self.completions])

    @property
    def prompt_ids(self) -> np.ndarray:
        return self.tokens[: self.starts[0]]

    @property
    def response_ids(self) -> np.ndarray:
        """With the environment's tokens."""
        return self.tokens[self.starts[0] :]

    @property
    def is_response(self) -> np.ndarray:
        mask = np.zeros(len(self.tokens), bool)
        for start, completion in zip(self.starts, self.completions, strict=True):
            mask[start : start + len(completion.ids)] = True
        return mask

    @property
    def routes(self) -> np.ndarray:
        """[tokens, layers, top-k], each from the turn that first computed it.

        A turn reports all of its context again. With turns that report 5 and 9 tokens, tokens 0 to 4 are from the
        first, and 5 to 8 from the second. Token 9 is the last, which nothing computes: it repeats token 8.
        """
        parts = []
        known = 0
        for completion in self.completions:
            assert completion.routes is not None
            parts.append(completion.routes[known:])
            known = len(completion.routes)
        routes = np.concatenate(parts)
        return np.concatenate([routes, routes[-1:]]).astype(np.int16)


@dataclass(frozen=True)
class StepSamples:
    samples: list[Sample]
    metrics: dict[str, float]  # of how they were drawn


def to_batch(samples: list[Sample], version: int) -> Batch:
    """`version` is that of the policy which will train on it."""
    first = samples[0].completions[0]
    per_token = {}
    if first.versions is not None:  # a demonstration has none
        per_token["generator_logprobs"] = _join([sample.joined("logprobs") for sample in samples])
        per_token["lags"] = version - _join([sample.joined("versions") for sample in samples])
    if first.kept_ids is not None:
        per_token["kept_ids"] = _join([sample.joined("kept_ids") for sample in samples])
    per_sequence = {
        "rewards": torch.tensor([sample.reward or 0 for sample in samples], dtype=torch.float64),
        "finished": torch.tensor([sample.finished for sample in samples]),
    }
    return Batch(
        tokens=_join([sample.tokens for sample in samples]),
        is_response=_join([sample.is_response for sample in samples]),
        lengths=torch.tensor([len(sample.tokens) for sample in samples]),
        groups=torch.tensor([sample.prompt.position for sample in samples]),
        per_token=per_token,
        per_sequence=per_sequence,
        routes=None if first.routes is None else _join(_routes(samples)),
    )


def _join(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def _routes(samples: list[Sample]) -> list[np.ndarray]:
    """A prompt has one route, its first sample's, whether or not the trainer computes it once."""
    prompt_routes: dict[tuple[int, bytes], np.ndarray] = {}
    all_routes = []
    for sample in samples:
        routes = sample.routes
        length = len(sample.prompt_ids)
        prompt = (sample.prompt.position, sample.prompt_ids.tobytes())
        routes[:length] = prompt_routes.setdefault(prompt, routes[:length])
        all_routes.append(routes)
    return all_routes
