"""Sampling from a `Policy`, for a loop of one's own."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self

import numpy as np
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.data.chat import count_in_words
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.messages import Messages, is_message
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.launch import build_kernels
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.resolve.recipe import longest_prompt
from nemo_rl_mg.rollout.sampler import Sampler
from nemo_rl_mg.rollout.samples import Sample, to_batch
from nemo_rl_mg.weight_sync.manager import engines_beside

PromptInput = str | Messages | Sequence[int] | np.ndarray | Tensor


class Generator:
    """Engines that follow a policy, as its recipe's `generation` describes them. Use it in a `with` block."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._recipe = policy.recipe
        self._most_tokens = longest_prompt(self._recipe) + self._recipe.generation.max_new_tokens
        self._chat = load_chat(self._recipe)
        build_kernels(self._recipe)
        self._exits = ExitStack()
        self._weight_sync = self._exits.enter_context(engines_beside(policy, self._chat.stop_ids))
        self._sampler = Sampler.for_recipe(self._weight_sync.engines, self._recipe, self._chat.stop_strings)
        self._prompts_seen = 0  # it goes into each seed, so no call repeats another's samples

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._exits.close()

    def generate(
        self,
        prompts: Sequence[PromptInput],
        samples_per_prompt: int | None = None,
        *,
        max_new_tokens: int | None = None,
    ) -> Batch:
        """Responses from the policy's current weights. Each prompt is text, messages or token ids.

        The batch's `groups` are indices into `prompts`. The two options are by default the recipe's.
        """
        generation = self._recipe.generation
        count = _positive("samples_per_prompt", samples_per_prompt, default=generation.samples_per_prompt)
        max_new_tokens = _positive("max_new_tokens", max_new_tokens, default=generation.max_new_tokens)
        if isinstance(prompts, str | Mapping) or len(prompts) == 0:
            raise InputError(f"prompts must be a list of one or more prompts, not {prompts!r:.80}.")
        tokenized = [self._tokenize(prompt, index, max_new_tokens) for index, prompt in enumerate(prompts)]

        version = self._policy.changes
        self._weight_sync.send_weights(version)
        samples = self._weight_sync.generate(self._sample_all(tokenized, count, max_new_tokens))
        self._prompts_seen += len(prompts)
        return to_batch(samples, version).without("rewards")  # which are the caller's to give

    def decode(self, batch: Batch) -> list[str]:
        """Each sequence's response, as a reward function would see it: without special tokens."""
        responses = batch.split_by_sequence(batch.tokens[batch.is_response])
        return [self._chat.decode(response.numpy()) for response in responses]

    async def _sample_all(self, prompts: list[Prompt], count: int, max_new_tokens: int) -> list[Sample]:
        groups = await asyncio.gather(*(self._sample_group(prompt, count, max_new_tokens) for prompt in prompts))
        return [sample for group in groups for sample in group]

    async def _sample_group(self, prompt: Prompt, count: int, max_new_tokens: int) -> list[Sample]:
        position = self._prompts_seen + prompt.position
        most_tokens = len(prompt.ids) + count * max_new_tokens
        with self._sampler.group(self._recipe.generation, position, most_tokens) as sampler:
            requests = [sampler.sample(prompt.ids, max_new_tokens, index) for index in range(count)]
            completions = await asyncio.gather(*requests)
        return [Sample.of_one_reply(prompt, completion) for completion in completions]

    def _tokenize(self, prompt: Any, index: int, max_new_tokens: int) -> Prompt:
        try:
            if isinstance(prompt, str) or _is_messages(prompt):
                formatted = self._chat.format_prompt(prompt)
                ids = self._chat.encode(formatted, most=self._most_tokens)
            else:
                ids = _token_ids(prompt, self._policy.shape.vocab_size)
                formatted = ""
            self._check_length(len(ids), max_new_tokens)
        except InputError as error:
            raise InputError(f"prompts[{index}]: {error}") from None
        return Prompt(index, Example(row={}, prompt=formatted, answer=None, source=None), formatted, ids)

    def _check_length(self, tokens: int, max_new_tokens: int) -> None:
        """Here, since an engine that refuses a request fails with it."""
        if tokens == 0:
            raise InputError("it has no tokens.")
        if tokens + max_new_tokens <= self._most_tokens:
            return
        if self._recipe.data.max_prompt_tokens:
            limit = f"data.max_prompt_tokens + generation.max_new_tokens, {self._most_tokens}"
        else:
            limit = f"the model's {self._most_tokens}"
        count = count_in_words(tokens, self._most_tokens)
        raise InputError(f"its {count} tokens and {max_new_tokens} new ones are more than {limit}.")


def _positive(name: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r:.80}.")
    return int(value)


def _is_messages(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(is_message(message) for message in prompt)


def _token_ids(prompt: Any, vocab_size: int) -> np.ndarray:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray | Tensor) else prompt
    if not isinstance(ids, list | tuple) or not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"it must be text, messages with a role and content, or token ids, not {prompt!r:.80}.")
    if not all(0 <= token < vocab_size for token in ids):
        raise InputError(f"it has token ids outside the model's 0 to {vocab_size - 1}.")
    return np.array(ids, np.int32)
