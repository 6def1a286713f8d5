"""From a group's samples to what reward functions are told of them."""

import itertools
from functools import cached_property

import numpy as np

from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.rewards.inputs import RewardInput, RunState, Trajectory
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.thinking import ThinkingReader


class RewardInputBuilder:
    def __init__(self, chat: Chat, generation: Generation) -> None:
        self._chat = chat
        # Only a parser that the recipe names is worth the seconds that vLLM takes to import.
        self._parser = ReplyReader(chat, generation) if generation.reasoning_parser else None

    @cached_property
    def _thinking(self) -> ThinkingReader:
        return ThinkingReader(self._chat)

    def of_group(self, samples: list[Sample], run: RunState) -> list[RewardInput]:
        prompt = samples[0].prompt
        prompt_text = prompt.example.prompt
        if not isinstance(prompt_text, str):
            prompt_text = self._chat.decode(prompt.ids, markup=True)
        return [self._of_sample(sample, index, prompt_text, run) for index, sample in enumerate(samples)]

    def _of_sample(self, sample: Sample, index: int, prompt_text: str, run: RunState) -> RewardInput:
        example = sample.prompt.example
        replies = [message["content"] for message in sample.messages if message.get("role") == "assistant"]
        branch = sample.branches[sample.last_branch]
        reply_ids = branch.completions[-1].ids
        with_markup = self._chat.decode(reply_ids, markup=True)
        # Several results of tools in a row are one turn.
        turns = itertools.groupby(message.get("role") == "assistant" for message in sample.messages)
        trajectory = Trajectory(
            prompt_text=prompt_text,
            prompt_ids=branch.prompt_ids,
            is_sampled=branch.is_response[len(branch.prompt_ids) :],
            logprobs=branch.joined("logprobs"),
            reply_with_markup=with_markup,
            finished=sample.finished,
            turns=1 + len(list(turns)),
            group=sample.prompt.position,
            index=index,
            reward=sample.reward,
        )
        return RewardInput(
            row=example.row,
            prompt=example.prompt,
            answer=example.answer,
            source=example.source,
            response=replies[-1],
            completion=replies[-1] if isinstance(example.prompt, str) else sample.messages,
            ids=branch.response_ids,
            without_thinking=self._without_thinking(with_markup, reply_ids, branch.tokens[: branch.starts[-1]]),
            trajectory=trajectory,
            run=run,
        )

    def _without_thinking(self, text: str, ids: np.ndarray, prompt: np.ndarray) -> str | None:
        """None if it has no thinking."""
        if self._parser:
            return str(self._parser.read(text, ids, prompt, tools=None, reads_calls=False)["content"])
        _, answer = self._thinking.split(text, prompt)
        return None if answer == text else self._thinking.without_special_tokens(answer, ids)
