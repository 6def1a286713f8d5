"""What an episode leaves, and the batch that several make."""

from dataclasses import dataclass, field

import numpy as np
import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.data.columns import Messages
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.protocol import Completion


@dataclass(eq=False)
class Sample:
    prompt: Prompt
    tokens: np.ndarray  # the prompt, and all that has followed
    completions: list[Completion] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # of each completion, in `tokens`
    messages: Messages = field(default_factory=list)  # those after the prompt
    finished: bool = False
    reward: float | None = None  # None leaves it out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    def extend(self, between: np.ndarray, completion: Completion) -> None:
        self.starts.append(len(self.tokens) + len(between))
        self.completions.append(completion)
        self.tokens = np.concatenate([self.tokens, between, completion.ids])

    def joined(self, name: str) -> np.ndarray:
        """A field of its completions, for each response token."""
        return np.concatenate([getattr(completion, name) for completion in self.completions])

    @property
    def is_response(self) -> np.ndarray:
        mask = np.zeros(len(self.tokens), bool)
        for start, completion in zip(self.starts, self.completions, strict=True):
            mask[start : start + len(completion.ids)] = True
        return mask

    @property
    def routes(self) -> np.ndarray:
        """[tokens, layers, top-k], each from the turn that first computed it. The last token is never computed."""
        turns = [np.asarray(completion.routes) for completion in self.completions]
        parts = [turn[len(earlier) :] for earlier, turn in zip([turns[0][:0], *turns], turns, strict=False)]
        return np.concatenate([*parts, turns[-1][-1:]]).astype(np.int16)


def to_batch(samples: list[Sample], version: int) -> Batch:
    """`version` is that of the policy which will train on it."""

    def flat(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts))

    first, per_token = samples[0].completions[0], {}
    if first.versions is not None:
        per_token["generator_logprobs"] = flat([sample.joined("logprobs") for sample in samples])
        per_token["lags"] = version - flat([sample.joined("versions") for sample in samples])
    if first.kept_ids is not None:
        per_token["kept_ids"] = flat([sample.joined("kept_ids") for sample in samples])
    return Batch(
        flat([sample.tokens for sample in samples]),
        flat([sample.is_response for sample in samples]),
        torch.tensor([len(sample.tokens) for sample in samples]),
        torch.tensor([sample.prompt.position for sample in samples]),
        per_token,
        {
            "rewards": torch.tensor([sample.reward or 0 for sample in samples], dtype=torch.float64),
            "finished": torch.tensor([sample.finished for sample in samples]),
        },
        None if first.routes is None else flat(_routes(samples)),
    )


def _routes(samples: list[Sample]) -> list[np.ndarray]:
    """A prompt has one route, its first sample's, whether or not the trainer computes it once."""
    routes, prompts = [sample.routes for sample in samples], dict[tuple[int, bytes], np.ndarray]()
    for sample, own in zip(samples, routes, strict=True):
        length = sample.starts[0]
        own[:length] = prompts.setdefault((sample.prompt.position, sample.tokens[:length].tobytes()), own[:length])
    return routes
