"""What an episode leaves, and the batch that several make."""

from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.batch import Array, Batch, Field, Stretch, Stretches, common_length
from nemo_rl_mg.data.messages import Messages
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.requests import Completion

NO_TOKENS = np.zeros(0, np.int32)


@dataclass(eq=False)
class Branch:
    """One sequence for the trainer: each of its completions was sampled after exactly the tokens before it."""

    tokens: np.ndarray  # the prompt, and all that has followed
    completions: list[Completion] = field(default_factory=list)  # one for each turn
    starts: list[int] = field(default_factory=list)  # of each completion, in `tokens`
    messages: Messages = field(default_factory=list)  # all of it, if an agent or an environment took part

    def extend(self, completion: Completion, between: np.ndarray = NO_TOKENS) -> None:
        """`between` comes before the completion, and is not trained on."""
        self.starts.append(len(self.tokens) + len(between))
        self.completions.append(completion)
        self.tokens = np.concatenate([self.tokens, between, completion.ids])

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

    def was_computed_by(self, version: int, tokens: int) -> bool:
        """Whether the routes of its first tokens are all from this version of the weights."""
        for start, completion in zip(self.starts, self.completions, strict=True):
            assert completion.versions is not None
            # A token's route comes from the pass that sampled the next one.
            if (completion.versions[: max(1, tokens - start + 1)] != version).any():
                return False
            if start + len(completion.ids) > tokens:
                break
        return True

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


@dataclass(eq=False)
class Sample:
    """One episode. It has one reward, and one branch unless an agent has rewritten its history."""

    prompt: Prompt
    branches: list[Branch] = field(default_factory=list)  # none, if it failed before its first reply
    messages: Messages = field(default_factory=list)  # those after the prompt, as a reward function gets them
    finished: bool = False
    used_share: float | None = None  # of its limit on new tokens. For an agent, by its longest call.
    reward: float | None = None  # None leaves it out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    last_branch: int = -1  # the one that ends with the last reply. A sub-agent's may have begun later.
    extracted: str | None = None  # what a reward took for its answer
    # Where the run stood when it was scored, which a reward function may ask.
    steps_done: int = 0
    epoch: float = 0.0

    @classmethod
    def of_one_reply(cls, prompt: Prompt, completion: Completion) -> Self:
        branch = Branch(prompt.ids)
        branch.extend(completion)
        return cls(prompt, [branch], finished=bool(completion.finished))

    @property
    def completions(self) -> list[Completion]:
        return [completion for branch in self.branches for completion in branch.completions]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(completion.ids) for completion in self.completions)


@dataclass(frozen=True)
class StepSamples:
    samples: list[Sample]
    metrics: dict[str, float]  # of how they were drawn
    filtered: list[Sample] = field(default_factory=list)  # by dynamic sampling. Their failures still count.


def to_batch(samples: list[Sample], version: int) -> Batch:
    """A sequence for each branch. `version` is that of the policy which will train on it."""
    branches = [branch for sample in samples for branch in sample.branches]
    episodes = torch.repeat_interleave(torch.tensor([len(sample.branches) for sample in samples]))
    first = branches[0].completions[0]
    per_token: dict[str, Field] = {}
    if first.versions is not None:  # a demonstration has none
        per_token["generator_logprobs"] = _join([branch.joined("logprobs") for branch in branches])
        per_token["lags"] = version - _join([branch.joined("versions") for branch in branches])
    if first.kept_ids is not None:
        kept_ids = [[Stretch.whole(turn) for turn in branch.turns("kept_ids")] for branch in branches]
        per_token["kept_ids"] = Stretches.of(kept_ids)

    per_episode = {
        "rewards": torch.tensor([sample.reward or 0 for sample in samples], dtype=torch.float64),
        "finished": torch.tensor([sample.finished for sample in samples]),
    }
    if samples[0].used_share is not None:
        per_episode["used_share"] = torch.tensor([sample.used_share for sample in samples], dtype=torch.float64)
    if len(branches) > len(samples):
        per_episode["episodes"] = torch.arange(len(samples))
    batch = Batch(
        tokens=_join([branch.tokens for branch in branches]),
        is_response=_join([branch.is_response for branch in branches]),
        lengths=torch.tensor([len(branch.tokens) for branch in branches]),
        groups=torch.tensor([sample.prompt.position for sample in samples])[episodes],
        per_sequence={name: values[episodes] for name, values in per_episode.items()},
        routes=None if first.routes is None else _routes(samples),
    )
    return batch.with_token_fields(**per_token)


def _join(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def _routes(samples: list[Sample]) -> Stretches:
    """Tokens that one engine has computed several times with the same weights get one route, the first that it gave.

    So the trainer can compute them once: a group's prompt, and the history that an episode's branches have in common.
    """
    by_sequence = []
    firsts: dict[tuple[int, bytes], tuple[Branch, list[Stretch]]] = {}  # by group and prompt
    for sample in samples:
        earlier: list[tuple[Branch, list[Stretch]]] = []  # of this episode
        for branch in sample.branches:
            prompt = (sample.prompt.position, branch.prompt_ids.tobytes())
            inherited = _inherited_routes(branch, [firsts[prompt]] if prompt in firsts else earlier)
            known = sum(stop - start for _, start, stop in inherited)
            own = Stretch(branch.turns("routes")[0], known, len(branch.prompt_ids))
            stretches = [*inherited, own, *branch.routes_after_prompt()]
            by_sequence.append(stretches)
            earlier.append((branch, stretches))
            firsts.setdefault(prompt, (branch, stretches))
    return Stretches.of(by_sequence, np.int16)


def _inherited_routes(branch: Branch, earlier: list[tuple[Branch, list[Stretch]]]) -> list[Stretch]:
    """For as much of its prompt as one of these has computed, with the weights that its own first token came from."""
    versions = branch.completions[0].versions
    longest = 0
    source: list[Stretch] = []
    for other, stretches in earlier:
        length = common_length(branch.prompt_ids, other.tokens[:-1])
        if length > longest and (versions is None or other.was_computed_by(versions[0], length)):
            longest, source = length, stretches
    inherited = []
    for array, start, stop in source:
        taken = min(stop - start, longest)
        if taken > 0:
            inherited.append(Stretch(array, start, start + taken))
        longest -= taken
    return inherited
