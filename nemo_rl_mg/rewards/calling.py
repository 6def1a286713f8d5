"""Calls a reward function in the way that its parameters ask for: verl's, or TRL's."""

import asyncio
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_mg import plugins
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.math import math_reward

LISTS = {"prompts", "completions", "completion_ids"}


@dataclass(frozen=True)
class RewardInput:
    """One sample, as a reward function may want it."""

    row: dict[str, Any]
    prompt: Any
    answer: Any
    source: str | None
    response: str
    completion: Any  # the response again, as messages if the prompt is
    ids: Any


@dataclass(frozen=True)
class Outcome:
    score: float | None = None  # None leaves the sample out
    metrics: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


class Function:
    def __init__(self, reward: Reward, runner: asyncio.Runner) -> None:
        self._function: Any = math_reward if reward.function == "math" else plugins.load(reward.function, "reward")
        self._options, self._runner = reward.options, runner
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_lists = bool(LISTS & self._named.keys())
        if not (self._takes_all or {"solution_str", "response", "completions", "completion_ids"} & self._named.keys()):
            raise InputError(
                f"reward: {reward.function} has no parameter for the response. Name one solution_str, to score one "
                "sample at a time, or completions, to score a list."
            )
        if not self._takes_all and (unknown := reward.options.keys() - self._named.keys()):
            raise InputError(f"reward: {reward.function} has no parameter for the option {min(unknown)}.")

    def __call__(self, cases: list[RewardInput]) -> list[Outcome]:
        if not self.takes_lists:
            return [_outcome(self._call(*_for_one(case))) for case in cases]
        results = list(self._call(*_for_many(cases)))
        if len(results) != len(cases):
            raise ValueError(f"It gave {len(results)} rewards for {len(cases)} completions.")
        return [_outcome(result) for result in results]

    def _call(self, usual: dict[str, Any], on_request: dict[str, Any]) -> Any:
        known = on_request | usual
        named = {name: known.get(name) for name, p in self._named.items() if name in known or p.default is p.empty}
        result = self._function(**((usual if self._takes_all else {}) | named | self._options))
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _for_one(case: RewardInput) -> tuple[dict[str, Any], dict[str, Any]]:
    usual = {
        "data_source": case.source,
        "solution_str": case.response,
        "ground_truth": case.answer,
        "extra_info": case.row.get("extra_info", case.row.get("metadata")),
    }
    return usual, case.row | {"prompt": case.prompt, "response": case.response, "answer": case.answer}


def _for_many(cases: list[RewardInput]) -> tuple[dict[str, Any], dict[str, Any]]:
    columns = {name: [case.row.get(name) for case in cases] for name in cases[0].row if name != "prompt"}
    usual = {
        "prompts": [case.prompt for case in cases],
        "completions": [case.completion for case in cases],
        "completion_ids": [case.ids.tolist() for case in cases],
    }
    return columns | usual, {"ground_truth": [case.answer for case in cases]}


def _outcome(result: Any) -> Outcome:
    extras = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in extras:
        return Outcome(failure=f"It gave a mapping without a score: {result!r:.200}")
    if (score := extras.pop("score")) is None:
        return Outcome()
    if not _is_number(score):
        return Outcome(failure=f"It gave {score!r:.200}, which is not a finite number.")
    return Outcome(float(score), {str(name): float(value) for name, value in extras.items() if _is_number(value)})


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
