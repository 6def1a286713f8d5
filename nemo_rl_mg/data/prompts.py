"""Prompts, tokenised as they are drawn."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.columns import Example, Messages
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.errors import InputError

MOST_DROPPED_IN_A_ROW = 10_000


@dataclass(frozen=True)
class Prompt:
    position: int  # in the stream. It names the group, so equal prompts stay apart.
    example: Example
    formatted: str | Messages
    ids: np.ndarray
    turns: Sequence[np.ndarray] = ()  # of a demonstration: its replies, and what lies between them


class Prompts:
    def __init__(self, dataset: Dataset, chat: Chat, recipe: Recipe, longest: int, tools: list[Any] | None) -> None:
        self.dataset, self._chat, self._longest, self._tools = dataset, chat, longest, tools
        self._longest_whole = longest + recipe.generation.max_new_tokens
        self._drops = recipe.data.long_prompts == "drop"

    def draw(self, position: int) -> Prompt:
        """The first that fits, from this position of the shuffled stream on."""
        for at in range(position, position + min(2 * len(self.dataset), MOST_DROPPED_IN_A_ROW)):
            if prompt := self._make(at, self.dataset.drawn_at(at)):
                return prompt
        raise InputError(f"data.train: no prompt fits in data.max_prompt_tokens, {self._longest}.")

    def __iter__(self) -> Iterator[Prompt]:
        """All that fit, in the file's order."""
        return filter(None, (self._make(index, index) for index in range(len(self.dataset))))

    def _make(self, position: int, index: int) -> Prompt | None:
        example = self.dataset[index]
        try:
            formatted = self._chat.format_prompt(example.prompt)
            tools = _own_tools(example) if example.completion else self._tools
            ids = self._chat.encode(formatted, tools)
            if not len(ids):
                raise InputError("its prompt has no tokens.")
            turns = self._chat.encode_turns(formatted, example.completion, tools) if example.completion else []
            if (excess := self._excess(len(ids), sum(map(len, turns)))) and not self._drops:
                raise InputError(excess)
        except InputError as error:
            raise InputError(f"{self.dataset.place(index)}: {error}") from None
        return None if excess else Prompt(position, example, formatted, ids, turns)

    def _excess(self, prompt: int, rest: int) -> str | None:
        if prompt > self._longest:
            return f"its prompt has {prompt} tokens, and data.max_prompt_tokens is {self._longest}."
        if prompt + rest > self._longest_whole:
            return f"it has {prompt + rest} tokens, more than data.max_prompt_tokens + generation.max_new_tokens."
        return None


def _own_tools(example: Example) -> list[Any] | None:
    """A demonstration's column `tools`."""
    tools = example.row.get("tools") or None
    with suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if not (tools is None or isinstance(tools, list)):
        raise InputError(f"tools must be a list, not {tools!r:.80}.")
    return tools
