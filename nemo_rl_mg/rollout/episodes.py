"""From a prompt to its group of samples, with their rewards."""

import asyncio

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.rewards.calling import RewardInput
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.conversation import Conversations
from nemo_rl_mg.rollout.environment import load_environment
from nemo_rl_mg.rollout.protocol import Engines
from nemo_rl_mg.rollout.sampler import GroupSampler, Sampler
from nemo_rl_mg.rollout.samples import Sample


class Episodes:
    def __init__(
        self, recipe: ResolvedRecipe, chat: Chat, rewards: RewardPool, engines: Engines, longest_prompt: int
    ) -> None:
        self.engines = engines
        self._recipe = recipe
        self._chat = chat
        self._rewards = rewards
        self._sampler = Sampler(engines, recipe.train.seed)
        environment = load_environment(recipe)
        self._conversations = Conversations(recipe, chat, environment, longest_prompt) if environment else None

    async def roll_out_group(self, prompt: Prompt, validation_step: int | None = None) -> list[Sample]:
        """For training, or for the validation after this step."""
        settings = self._recipe.generation if validation_step is None else self._recipe.validation
        size = settings.samples_per_prompt
        most_tokens = len(prompt.ids) + size * self._recipe.generation.max_new_tokens
        with self._sampler.group(settings, prompt.position, most_tokens, validation_step) as sampler:
            samples = await asyncio.gather(*(self._roll_out(prompt, sampler, index) for index in range(size)))
        await self._add_rewards([sample for sample in samples if not sample.failure])
        return samples

    async def roll_out_validation(self, prompts: list[Prompt], step: int) -> list[list[Sample]]:
        return await asyncio.gather(*(self.roll_out_group(prompt, step) for prompt in prompts))

    async def _roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        if self._conversations:
            return await self._conversations.roll_out(prompt, sampler, index)
        completion = await sampler.sample(prompt.ids, self._recipe.generation.max_new_tokens, index)
        sample = Sample(prompt, prompt.ids)
        sample.add_reply(completion, self._chat.decode(completion.ids))
        return sample

    async def _add_rewards(self, samples: list[Sample]) -> None:
        """Those of the recipe's reward functions, on top of the environment's."""
        if not (self._recipe.rewards and samples):
            return
        outcomes = await self._rewards.score([_reward_input(sample) for sample in samples])
        for sample, outcome in zip(samples, outcomes, strict=True):
            from_environment = sample.reward or 0
            sample.reward = None if outcome.score is None else outcome.score + from_environment
            sample.metrics = outcome.metrics
            sample.failure = outcome.failure


def _reward_input(sample: Sample) -> RewardInput:
    example = sample.prompt.example
    replies = [message["content"] for message in sample.messages if message["role"] == "assistant"]
    return RewardInput(
        row=example.row,
        prompt=example.prompt,
        answer=example.answer,
        source=example.source,
        response=replies[-1],
        completion=replies[-1] if isinstance(example.prompt, str) else sample.messages,
        ids=sample.response_ids,
    )
