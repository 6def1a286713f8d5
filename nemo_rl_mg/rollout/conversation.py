"""An episode of several turns, between the policy and an environment."""

import copy
import math
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.columns import Messages
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.rollout.environment import Environment, Feedback, Reply, call_within
from nemo_rl_mg.rollout.sampler import GroupSampler
from nemo_rl_mg.rollout.samples import NO_TOKENS, Sample
from nemo_rl_mg.rollout.tool_calls import read_tool_calls


class _EnvironmentFailed(Exception):
    """It costs only its own episode."""


class Conversations:
    def __init__(
        self, recipe: ResolvedRecipe, chat: Chat, environment_class: type[Environment], longest_prompt: int
    ) -> None:
        self._settings = recipe.environment
        self._max_new_tokens = recipe.generation.max_new_tokens
        self._chat = chat
        self._environment_class = environment_class
        self._tools = getattr(environment_class, "tools", None)
        self._longest_prompt = longest_prompt

    async def roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        sample = Sample(prompt, prompt.ids)
        try:
            await self._converse(sample, sampler, index)
        except _EnvironmentFailed as error:
            sample.reward = None
            sample.failure = f"The environment failed. {error}"
        return sample

    async def _converse(self, sample: Sample, sampler: GroupSampler, index: int) -> None:
        environment = await self._call(lambda: self._environment_class(**self._settings.options))
        opening, sample.tokens = await self._reset(environment, sample.prompt)
        sample.reward = 0.0
        end = len(sample.tokens) + self._max_new_tokens  # the environment's tokens count too
        between = NO_TOKENS  # what the environment has said since the last reply, as the template writes it

        for turn in range(self._settings.max_turns):
            context = np.concatenate([sample.tokens, between])
            if len(context) >= end:
                break
            completion = await sampler.sample(context, end - len(context), index, turn)
            text = self._chat.decode(completion.ids)
            sample.add_reply(completion, text, between)
            if not completion.finished:
                return

            tool_calls = read_tool_calls(self._chat.decode(completion.ids, markup=True))
            feedback = await self._step(environment, Reply(text, tool_calls))
            sample.reward += feedback.reward
            if not feedback.messages:
                return
            sample.messages += feedback.messages
            between = self._chat.encode_after_reply(opening, completion.ids[-1], feedback.messages, self._tools)
        sample.finished = False  # it ran out of turns or of tokens

    async def _reset(self, environment: Environment, prompt: Prompt) -> tuple[Messages, np.ndarray]:
        """The first messages, and their tokens."""
        assert not isinstance(prompt.formatted, str)  # an environment needs a chat template
        row, messages = copy.deepcopy((prompt.example.row, prompt.formatted))  # the group's other episodes need them
        opening = await self._call(environment.reset, row, messages)
        if opening is None:
            return prompt.formatted, prompt.ids
        tokens = self._chat.encode(opening, self._tools)
        if len(tokens) > self._longest_prompt:
            raise _EnvironmentFailed(f"Its first messages have {len(tokens)} tokens, more than data.max_prompt_tokens.")
        return opening, tokens

    async def _step(self, environment: Environment, reply: Reply) -> Feedback:
        feedback = await self._call(environment.step, reply)
        is_feedback = hasattr(feedback, "messages") and isinstance(feedback.reward, int | float)
        if not (is_feedback and math.isfinite(feedback.reward)):
            raise _EnvironmentFailed(f"Its step must give Feedback with a finite reward, not {feedback!r:.200}.")
        return feedback

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The user's code."""
        seconds = self._settings.timeout_seconds
        try:
            return await call_within(seconds, function, *arguments)
        except TimeoutError:
            raise _EnvironmentFailed(f"It took more than environment.timeout_seconds, {seconds:g}.") from None
        except Exception:
            raise _EnvironmentFailed(traceback.format_exc()) from None
