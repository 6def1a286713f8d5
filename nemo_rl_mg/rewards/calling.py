"""Calls a reward function in the way that its parameters ask for: verl's, TRL's or slime's."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from inspect import Parameter
from typing import Any, NamedTuple

from nemo_rl_mg import plugins
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.conventions import Arguments, slime, trl, verl
from nemo_rl_mg.rewards.inputs import RewardInput
from nemo_rl_mg.rewards.math import grade, math_reward

TRL_PARAMETERS = {"prompts", "completions", "completion_ids"}
VERL_BATCH_PARAMETERS = {"data_sources", "solution_strs", "ground_truths", "extra_infos"}
ONE_RESPONSE_PARAMETERS = {"solution_str", "response", "response_without_thinking"}
RESPONSE_PARAMETERS = ONE_RESPONSE_PARAMETERS | {"solution_strs", "completions", "completion_ids"}
EXTRACTED_KEYS = ("extracted", "pred")  # of a mapping that a function returns. The second is verl's.
LONGEST_EXTRACTED = 1000


class _Convention(Enum):
    VERL = auto()
    VERL_BATCH = auto()
    TRL = auto()
    SLIME = auto()
    SLIME_GROUP = auto()


@dataclass(frozen=True)
class Outcome:
    score: float | None = None  # None leaves the sample out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    extracted: str | None = None  # what the function took for the response's answer


class Signature(NamedTuple):
    takes_lists: bool
    is_async: bool


class RewardFunction:
    def __init__(self, reward: Reward, runner: asyncio.Runner) -> None:
        slime.make_importable()
        function = math_reward if reward.function == "math" else plugins.load(reward.function, "reward")
        self._function: Callable[..., Any] = _built_in_math if function is math_reward else function
        self._options = reward.options
        self._runner = runner
        parameters = list(inspect.signature(self._function).parameters.values())
        self._convention = _convention_of(parameters)
        self._is_slimes = self._convention in (_Convention.SLIME, _Convention.SLIME_GROUP)
        self._parameters: dict[str, Parameter] = {}  # those that are given by keyword
        self._has_kwargs = False
        for parameter in parameters[2:] if self._is_slimes else parameters:
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._has_kwargs = True
            elif parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                self._parameters[parameter.name] = parameter
        self.signature = Signature(
            takes_lists=self._convention not in (_Convention.VERL, _Convention.SLIME),
            is_async=any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))),
        )
        if not (self._has_kwargs or self._is_slimes):
            self._check_parameters(reward)

    def __call__(self, inputs: list[RewardInput]) -> list[Outcome]:
        calls = self._arguments(inputs)
        results = [self._call(arguments) for arguments in calls]
        # A plain function may hand back a coroutine too, as a wrapper of an async one does.
        results = [self._runner.run(result) if inspect.iscoroutine(result) else result for result in results]
        return self._outcomes(calls, results, len(inputs))

    async def call_async(self, inputs: list[RewardInput]) -> list[Outcome]:
        calls = self._arguments(inputs)
        results = [await self._call(arguments) for arguments in calls]
        return self._outcomes(calls, results, len(inputs))

    def _arguments(self, inputs: list[RewardInput]) -> list[Arguments]:
        """Of each call that it takes to score them."""
        if self._function is _built_in_math:  # from the text alone, it can't know of a block that the prompt opened
            inputs = [replace(sample, response=sample.response_without_thinking) for sample in inputs]
        match self._convention:
            case _Convention.VERL:
                return [verl.arguments(sample) for sample in inputs]
            case _Convention.VERL_BATCH:
                return [verl.batch_arguments(inputs)]
            case _Convention.TRL:
                return [trl.arguments(inputs)]
            case _Convention.SLIME:
                return [slime.arguments([sample], self._options, as_list=False) for sample in inputs]
            case _Convention.SLIME_GROUP:
                return [slime.arguments(inputs, self._options, as_list=True)]

    def _outcomes(self, calls: list[Arguments], results: list[Any], samples: int) -> list[Outcome]:
        if self.signature.takes_lists:
            results = list(results[0])
        if len(results) != samples:
            raise ValueError(f"It gave {len(results)} rewards for {samples} completions.")
        if self._is_slimes:
            results = slime.read_results(calls, results, self._options)
        for index, logged in enumerate(calls[0].logged):
            if logged:
                result = results[index]
                returned = dict(result) if isinstance(result, Mapping) else {"score": result}
                results[index] = logged | returned
        return [outcome_of(result) for result in results]

    def _check_parameters(self, reward: Reward) -> None:
        if RESPONSE_PARAMETERS.isdisjoint(self._parameters):
            raise InputError(
                f"reward: {reward.function} has no parameter for the response. Name one solution_str, to score one "
                "sample at a time, or completions, to score a list. slime's (args, sample) works too."
            )
        unknown_options = reward.options.keys() - self._parameters.keys()
        if unknown_options:
            raise InputError(f"reward: {reward.function} has no parameter for the option {min(unknown_options)}.")

    def _call(self, arguments: Arguments) -> Any:
        available = arguments.on_request | arguments.standard
        keywords = dict(arguments.standard) if self._has_kwargs else {}
        for name, parameter in self._parameters.items():
            if name in available:
                keywords[name] = available[name]
            elif parameter.default is Parameter.empty:
                keywords[name] = None
        for name, value in self._options.items():
            if self._has_kwargs or name in self._parameters:  # slime's need not be, since `args` has them
                keywords[name] = value
        return self._function(*arguments.positional, **keywords)


def _built_in_math(response: str, answer: object) -> dict[str, object]:
    return grade(response, answer)._asdict()


def _convention_of(parameters: list[Parameter]) -> _Convention:
    names = {parameter.name for parameter in parameters}
    if names & TRL_PARAMETERS:
        return _Convention.TRL
    if names & ONE_RESPONSE_PARAMETERS:
        return _Convention.VERL
    if names & VERL_BATCH_PARAMETERS:
        return _Convention.VERL_BATCH
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    positional = [parameter.name.lstrip("_") for parameter in parameters if parameter.kind in by_position]
    if len(positional) >= 2:
        first, second = positional[:2]
        if second == "samples" or (first == "args" and second in ("group", "batch")):
            return _Convention.SLIME_GROUP
        if second == "sample" or first == "args":
            return _Convention.SLIME
    return _Convention.VERL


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
    return Outcome(float(score), metrics, extracted=_extracted_answer(values))


def _extracted_answer(values: dict[Any, Any]) -> str | None:
    for key in EXTRACTED_KEYS:
        value = values.get(key)
        if not (value is None or isinstance(value, bool)):  # a flag is only a metric
            return str(value)[:LONGEST_EXTRACTED]
    return None


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
