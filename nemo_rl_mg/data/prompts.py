"""Prompts, tokenised as they are drawn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat, count_in_words, is_cut
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.messages import Messages
from nemo_rl_mg.data.tools import Tools, read_tools
from nemo_rl_mg.errors import InputError

MOST_DROPPED_IN_A_ROW = 10_000


class Origin(NamedTuple):
    """The row that a prompt was made from."""

    split: str  # train or validation
    row: int  # counted from 0, through all of the split's files
    place: str  # where a person would look for it


@dataclass(frozen=True)
class Prompt:
    position: int  # in the stream. It names the group, so equal prompts stay apart.
    example: Example
    formatted: str | Messages
    ids: np.ndarray
    turns: Sequence[np.ndarray] = ()  # of a demonstration: its replies, and what lies between them
    origin: Origin | None = None


class Prompts:
    def __init__(
        self,
        dataset: Dataset,
        chat: Chat,
        recipe: ResolvedRecipe,
        longest: int,
        tools_of: Callable[[Example], Tools | None] | None = None,
    ) -> None:
        """`longest` is the most tokens that a prompt may have. `tools_of` gives those of a row's environment."""
        self.dataset = dataset
        self._chat = chat
        self._recipe = recipe
        self._tools_of = tools_of
        self._max_prompt_tokens = longest
        self._drops_long_prompts = recipe.data.long_prompts == "drop"

    def draw(self, position: int) -> Prompt:
        """The first that fits, from this position of the stream on."""
        # Wherever it starts, a stretch of two epochs has one whole epoch in it, and so every row.
        attempts = min(2 * self.dataset.stream.longest_epoch, MOST_DROPPED_IN_A_ROW)
        for candidate in range(position, position + attempts):
            prompt = self.of_row(self.dataset.stream.row_at(candidate), position=candidate)
            if prompt is not None:
                return prompt
        raise InputError(f"data.train: no prompt fits in data.max_prompt_tokens, {self._max_prompt_tokens}.")

    def __iter__(self) -> Iterator[Prompt]:
        """All that fit, in the file's order."""
        for index in range(len(self.dataset)):
            prompt = self.of_row(index, position=index)
            if prompt is not None:
                yield prompt

    def of_row(self, index: int, position: int) -> Prompt | None:
        """None if it is dropped for its length."""
        example = self.dataset[index]
        # Each message takes a token at least, and a template takes many seconds over a huge number of them.
        if isinstance(example.prompt, list) and is_cut(len(example.prompt), self._max_prompt_tokens):
            self._refuse_unless_dropped(index, self._too_long(len(example.prompt)))
            return None
        try:
            prompt = self._tokenize(example, position)
        except InputError as error:
            raise InputError(f"{self.dataset.place(index)}: {error}") from None
        problem = self._length_problem(prompt)
        if problem is not None:
            self._refuse_unless_dropped(index, problem)
            return None
        return replace(prompt, origin=Origin(self.dataset.split, index, self.dataset.place(index)))

    def _refuse_unless_dropped(self, index: int, problem: str) -> None:
        if not self._drops_long_prompts:
            raise InputError(f"{self.dataset.place(index)}: {problem}")

    def _tokenize(self, example: Example, position: int) -> Prompt:
        formatted = self._chat.format_prompt(example.prompt)
        tools = None
        if example.completion:
            tools = read_tools(example.tools)
        elif self._tools_of:
            tools = self._tools_of(example)
        ids = self._chat.encode(formatted, tools, most=self._max_prompt_tokens)
        if len(ids) == 0:
            raise InputError("its prompt has no tokens.")
        turns = []
        if example.completion and len(ids) <= self._max_prompt_tokens:
            turns = self._chat.encode_turns(formatted, example.completion, tools, most=self._most_tokens(example))
        return Prompt(position, example, formatted, ids, turns)

    def _length_problem(self, prompt: Prompt) -> str | None:
        prompt_tokens = len(prompt.ids)
        if prompt_tokens > self._max_prompt_tokens:
            return self._too_long(prompt_tokens)
        total_tokens = prompt_tokens + sum(len(turn) for turn in prompt.turns)
        most_tokens = self._most_tokens(prompt.example)
        if total_tokens > most_tokens:
            count = count_in_words(total_tokens, most_tokens)
            return f"it has {count} tokens, more than data.max_prompt_tokens + generation.max_new_tokens."
        return None

    def _too_long(self, prompt_tokens: int) -> str:
        count = count_in_words(prompt_tokens, self._max_prompt_tokens)
        return f"its prompt has {count} tokens, and data.max_prompt_tokens is {self._max_prompt_tokens}."

    def _most_tokens(self, example: Example) -> int:
        return self._max_prompt_tokens + self._recipe.task_of(example.source).max_new_tokens
