"""From a prompt to its group of scored samples."""

import asyncio
import copy
import inspect
import itertools
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl_mg import plugins
from nemo_rl_mg.config import Recipe, Sampling
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.generator import Complete, Generator
from nemo_rl_mg.inference.protocol import Completion, Request
from nemo_rl_mg.rewards.calling import RewardInput
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.environment import Reply, call_within
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.tool_calls import read_tool_calls


def load_environment(recipe: Recipe) -> Any:
    """The class, if the recipe names one."""
    if not (name := recipe.environment.name):
        return None
    kind = plugins.load(name, "environment.name")
    if not all(callable(getattr(kind, method, None)) for method in ("reset", "step")):
        raise InputError(f"environment.name: {name} needs the methods reset and step.")
    try:
        inspect.signature(kind).bind(**recipe.environment.options)
    except TypeError as error:
        raise InputError(f"environment.options don't suit {name}: {error}.") from error
    return kind


def request_seed(run_seed: int, validation_step: int | None, position: int, sample: int, turn: int) -> int:
    """It depends on no replica and no timing, so a resumed run samples the same."""
    names = [0 if validation_step is None else validation_step + 1, position, sample, turn, run_seed]
    return int(np.random.SeedSequence(names).generate_state(1, np.uint64)[0]) >> 2


class _EnvironmentFailed(Exception):
    pass


@dataclass
class Episodes:
    recipe: Recipe
    chat: Chat
    rewards: RewardPool
    generator: Generator
    longest_prompt: int

    def __post_init__(self) -> None:
        self._ids, self._environment = itertools.count(), load_environment(self.recipe)

    async def roll_out_group(self, prompt: Prompt, validation_step: int | None = None) -> list[Sample]:
        is_trained, longest = validation_step is None, self.recipe.generation.max_new_tokens
        options = self.recipe.generation if is_trained else self.recipe.validation
        sampling = Sampling.model_construct(**options.model_dump(include=set(Sampling.model_fields)))

        def asker(complete: Complete, index: int) -> Callable[..., Any]:
            async def ask(ids: np.ndarray, limit: int, turn: int) -> Completion:
                seed = request_seed(self.recipe.train.seed, validation_step, prompt.position, index, turn)
                return await complete(Request(next(self._ids), ids, limit, sampling, seed, is_trained))

            return ask

        count = sampling.samples_per_prompt
        with self.generator.place(len(prompt.ids) + count * longest) as complete:
            samples = await asyncio.gather(*(self._play(prompt, asker(complete, index)) for index in range(count)))
        if self.recipe.rewards and (played := [sample for sample in samples if not sample.failure]):
            for sample, outcome in zip(played, await self.rewards.score([*map(self._case, played)]), strict=True):
                sample.reward = None if outcome.score is None else outcome.score + (sample.reward or 0)
                sample.metrics, sample.failure = outcome.metrics, outcome.failure
        return samples

    async def _play(self, prompt: Prompt, ask: Callable[..., Any]) -> Sample:
        sample = Sample(prompt, prompt.ids)
        if self._environment is None:
            self._take(sample, prompt.ids[:0], await ask(prompt.ids, self.recipe.generation.max_new_tokens, 0))
            return sample
        try:
            await self._converse(sample, ask)
        except _EnvironmentFailed as error:
            sample.reward, sample.failure = None, f"The environment failed. {error}"
        return sample

    async def _converse(self, sample: Sample, ask: Callable[..., Any]) -> None:
        prompt, tools = sample.prompt, getattr(self._environment, "tools", None)
        environment = await self._guarded(lambda: self._environment(**self.recipe.environment.options))
        opening: Any = await self._guarded(environment.reset, *copy.deepcopy((prompt.example.row, prompt.formatted)))
        if opening is not None and len(tokens := self.chat.encode(opening, tools)) > self.longest_prompt:
            raise _EnvironmentFailed(f"Its first messages have {len(tokens)} tokens, more than data.max_prompt_tokens.")
        opening, sample.tokens = (prompt.formatted, prompt.ids) if opening is None else (opening, tokens)
        end, between, sample.reward = len(sample.tokens) + self.recipe.generation.max_new_tokens, prompt.ids[:0], 0.0
        for turn in range(self.recipe.environment.max_turns):
            context = np.concatenate([sample.tokens, between])
            if len(context) >= end:
                break
            self._take(sample, between, completion := await ask(context, end - len(context), turn))
            if not completion.finished:
                return
            calls = read_tool_calls(self.chat.decode(completion.ids, markup=True))
            feedback = await self._guarded(environment.step, Reply(sample.messages[-1]["content"], calls))
            if not (
                hasattr(feedback, "messages")
                and isinstance(feedback.reward, int | float)
                and math.isfinite(feedback.reward)
            ):
                raise _EnvironmentFailed(f"Its step must give Feedback with a finite reward, not {feedback!r:.200}.")
            sample.reward += feedback.reward
            if not feedback.messages:
                return
            sample.messages += feedback.messages
            between = self.chat.encode_after_reply(opening, completion.ids[-1], feedback.messages, tools)
        sample.finished = False

    async def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        seconds = self.recipe.environment.timeout_seconds
        try:
            return await call_within(seconds, function, *arguments)
        except TimeoutError:
            raise _EnvironmentFailed(f"It took more than environment.timeout_seconds, {seconds:g}.") from None
        except Exception:
            raise _EnvironmentFailed(traceback.format_exc()) from None

    def _take(self, sample: Sample, between: np.ndarray, completion: Completion) -> None:
        sample.extend(between, completion)
        sample.finished = bool(completion.finished)
        sample.messages.append({"role": "assistant", "content": self.chat.decode(completion.ids)})

    def _case(self, sample: Sample) -> RewardInput:
        example = sample.prompt.example
        text = [message["content"] for message in sample.messages if message["role"] == "assistant"][-1]
        completion = text if isinstance(example.prompt, str) else sample.messages
        return RewardInput(
            example.row,
            example.prompt,
            example.answer,
            example.source,
            text,
            completion,
            sample.tokens[sample.starts[0] :],
        )
