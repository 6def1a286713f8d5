"""What an episode leaves, and the batch that several make."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.batch import Array, Batch, Field, Stretch, Stretches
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

    def joined(self, name: Literal["logprobs", "versions"]) -> np.ndarray:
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

    def turns(self, name: Literal["kept_ids", "routes"]) -> list[Array]:
        """A large field of each of its completions."""
        return [getattr(completion, name) for completion in self.completions]

    def routes_after_prompt(self) -> list[Stretch]:
        """Each token's, from the turn that first computed it.

        A turn reports all of its context again. With a prompt of 3, and turns that report 5 and 9 tokens, tokens 3 and
        4 are from the first, and 5 to 8 from the second. Token 9 is the last, which nothing computes: it repeats 8.
        """
        stretches = []
        known = len(self.prompt_ids)
        for routes in self.turns("routes"):
            stretches.append(Stretch(routes, known, len(routes)))
            known = len(routes)
        return [*stretches, Stretch(routes, known - 1, known)]


@dataclass(frozen=True)
class StepSamples:
    samples: list[Sample]
    metrics: dict[str, float]  # of how they were drawn


def to_batch(samples: list[Sample], version: int) -> Batch:
    """`version` is that of the policy which will train on it."""
    first = samples[0].completions[0]
    per_token: dict[str, Field] = {}
    if first.versions is not None:  # a demonstration has none
        per_token["generator_logprobs"] = _join([sample.joined("logprobs") for sample in samples])
        per_token["lags"] = version - _join([sample.joined("versions") for sample in samples])
    if first.kept_ids is not None:
        kept_ids = [[Stretch.whole(turn) for turn in sample.turns("kept_ids")] for sample in samples]
        per_token["kept_ids"] = Stretches.of(kept_ids)
    per_sequence = {
        "rewards": torch.tensor([sample.reward or 0 for sample in samples], dtype=torch.float64),
        "finished": torch.tensor([sample.finished for sample in samples]),
    }
    batch = Batch(
        tokens=_join([sample.tokens for sample in samples]),
        is_response=_join([sample.is_response for sample in samples]),
        lengths=torch.tensor([len(sample.tokens) for sample in samples]),
        groups=torch.tensor([sample.prompt.position for sample in samples]),
        per_sequence=per_sequence,
        routes=None if first.routes is None else _routes(samples),
    )
    return batch.with_token_fields(**per_token)


def _join(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def _routes(samples: list[Sample]) -> Stretches:
    """A prompt has one route, its first sample's, whether or not the trainer computes it once."""
    prompt_routes: dict[tuple[int, bytes], Stretch] = {}
    by_sequence = []
    for sample in samples:
        prompt = (sample.prompt.position, sample.prompt_ids.tobytes())
        if prompt not in prompt_routes:
            prompt_routes[prompt] = Stretch(sample.turns("routes")[0], 0, len(sample.prompt_ids))
        by_sequence.append([prompt_routes[prompt], *sample.routes_after_prompt()])
    return Stretches.of(by_sequence, np.int16)
