"""All that a reward function can be told of a sample."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

type TextOrMessages = str | list[dict[str, Any]]


@dataclass(frozen=True)
class RunState:
    """Of the run that a sample is for."""

    steps_done: int = 0  # before the step that trains on it, or before its validation
    steps: int = 1
    epoch: float = 0.0
    model: str | None = None
    max_new_tokens: int | None = None
    samples_per_prompt: int = 1


@dataclass(frozen=True)
class Trajectory:
    """How a response was sampled."""

    prompt_text: str  # messages are rendered by the chat template
    prompt_ids: "np.ndarray"
    is_sampled: "np.ndarray"  # for each token after the prompt. The others are an environment's.
    logprobs: "np.ndarray"  # of the sampled tokens
    reply_with_markup: str  # the last reply, with its special tokens
    finished: bool
    turns: int  # the prompt is the first
    group: int
    index: int  # in its group
    reward: float | None  # the environment's or the agent's


@dataclass(frozen=True)
class RewardInput:
    """One sample, as a reward function may want it."""

    row: dict[str, Any]
    prompt: TextOrMessages
    answer: object  # whatever the data's column holds
    source: str | None
    response: str
    completion: TextOrMessages  # the response again, as messages if the prompt is
    ids: "np.ndarray"
    without_thinking: str | None = None  # the response again, if it has any thinking
    trajectory: Trajectory | None = None  # None for a response that was made up, to try the function
    run: RunState = RunState()

    @property
    def response_without_thinking(self) -> str:
        return self.response if self.without_thinking is None else self.without_thinking

    @property
    def finished(self) -> bool:
        return self.trajectory is None or self.trajectory.finished
