"""Calls a reward function in the way that its parameters ask for: verl's, or TRL's."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import TYPE_CHECKING, Any, NamedTuple

from nemo_rl_mg import plugins
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.math import math_reward

if TYPE_CHECKING:
    import numpy as np

LIST_PARAMETERS = {"prompts", "completions", "completion_ids"}
RESPONSE_PARAMETERS = {"solution_str", "response", "completions", "completion_ids"}

type TextOrMessages = str | list[dict[str, Any]]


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


@dataclass(frozen=True)
class Outcome:
    score: float | None = None  # None leaves the sample out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


class Signature(NamedTuple):
    takes_lists: bool
    is_async: bool


class _Arguments(NamedTuple):
    standard: dict[str, object]  # what verl or TRL would pass, so `**kwargs` gets these too
    on_request: dict[str, object]  # only for a parameter of that name


class RewardFunction:
    def __init__(self, reward: Reward, runner: asyncio.Runner) -> None:
        self._function: Callable[..., Any] = (
            math_reward if reward.function == "math" else plugins.load(reward.function, "reward")
        )
        self._options = reward.options
        self._runner = runner
        self._parameters: dict[str, Parameter] = {}  # those that can be given by keyword
        self._has_kwargs = False
        for parameter in inspect.signature(self._function).parameters.values():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._has_kwargs = True
            elif parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                self._parameters[parameter.name] = parameter
        self.signature = Signature(
            takes_lists=not LIST_PARAMETERS.isdisjoint(self._parameters),
            is_async=any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))),
        )
        if not self._has_kwargs:
            self._check_parameters(reward)

    def __call__(self, inputs: list[RewardInput]) -> list[Outcome]:
        results = [self._call(arguments) for arguments in self._arguments(inputs)]
        # A plain function may hand back a coroutine too, as a wrapper of an async one does.
        results = [self._runner.run(result) if inspect.iscoroutine(result) else result for result in results]
        return self._outcomes(results, len(inputs))

    async def call_async(self, inputs: list[RewardInput]) -> list[Outcome]:
        results = [await self._call(arguments) for arguments in self._arguments(inputs)]
        return self._outcomes(results, len(inputs))

    def _arguments(self, inputs: list[RewardInput]) -> list[_Arguments]:
        """Of each call that it takes to score them."""
        if self.signature.takes_lists:
            return [_trl_arguments(inputs)]
        return [_verl_arguments(sample) for sample in inputs]

    def _outcomes(self, results: list[Any], samples: int) -> list[Outcome]:
        if self.signature.takes_lists:
            results = list(results[0])
        if len(results) != samples:
            raise ValueError(f"It gave {len(results)} rewards for {samples} completions.")
        return [outcome_of(result) for result in results]

    def _check_parameters(self, reward: Reward) -> None:
        if RESPONSE_PARAMETERS.isdisjoint(self._parameters):
            raise InputError(
                f"reward: {reward.function} has no parameter for the response. Name one solution_str, to score one "
                "sample at a time, or completions, to score a list."
            )
        unknown_options = reward.options.keys() - self._parameters.keys()
        if unknown_options:
            raise InputError(f"reward: {reward.function} has no parameter for the option {min(unknown_options)}.")

    def _call(self, arguments: _Arguments) -> Any:
        available = arguments.on_request | arguments.standard
        keywords = dict(arguments.standard) if self._has_kwargs else {}
        for name, parameter in self._parameters.items():
            if name in available:
                keywords[name] = available[name]
            elif parameter.default is Parameter.empty:
                keywords[name] = None
        keywords.update(self._options)
        return self._function(**keywords)


def _verl_arguments(sample: RewardInput) -> _Arguments:
    standard = {
        "data_source": sample.source,
        "solution_str": sample.response,
        "ground_truth": sample.answer,
        "extra_info": sample.row.get("extra_info", sample.row.get("metadata")),  # the second is slime's name
    }
    on_request = sample.row | {"prompt": sample.prompt, "response": sample.response, "answer": sample.answer}
    return _Arguments(standard, on_request)


def _trl_arguments(samples: list[RewardInput]) -> _Arguments:
    standard: dict[str, object] = {}
    for column in samples[0].row:
        if column != "prompt":
            standard[column] = [sample.row.get(column) for sample in samples]
    standard["prompts"] = [sample.prompt for sample in samples]
    standard["completions"] = [sample.completion for sample in samples]
    standard["completion_ids"] = [sample.ids.tolist() for sample in samples]
    return _Arguments(standard, on_request={"ground_truth": [sample.answer for sample in samples]})


def outcome_of(result: object) -> Outcome:
    """From what a function gave for one sample: a score, or a mapping with one."""
    values: dict[Any, Any] = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in values:
        return Outcome(failure=f"It gave a mapping without a score: {result!r:.200}")
    score = values.pop("score")
    if score is None:
        return Outcome()
    if not _is_finite_number(score):
        return Outcome(failure=f"It gave {score!r:.200}, which is not a finite number.")
    metrics = {str(name): float(value) for name, value in values.items() if _is_finite_number(value)}
    return Outcome(float(score), metrics)


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
