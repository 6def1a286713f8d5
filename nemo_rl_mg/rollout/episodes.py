"""From a prompt to its group of samples, with their rewards."""

import asyncio
from typing import Protocol

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.agents.episodes import AgentEpisodes, Agents
from nemo_rl_mg.rollout.conversation import Conversations
from nemo_rl_mg.rollout.protocol import Engines
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.sampler import GroupSampler, Progress, Sampler
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.scoring import Scorer


class _Runner(Protocol):
    async def roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        """The group's episode of this index."""


class _SingleReplies:
    def __init__(self, task: Task, chat: Chat) -> None:
        self._max_new_tokens = task.max_new_tokens
        self._chat = chat

    async def roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        completion = await sampler.sample(prompt.ids, self._max_new_tokens, index)
        sample = Sample.of_one_reply(prompt, completion)
        sample.messages = [{"role": "assistant", "content": self._chat.decode(completion.ids)}]
        sample.used_share = len(completion.ids) / self._max_new_tokens
        return sample


class Episodes:
    def __init__(
        self,
        recipe: ResolvedRecipe,
        chat: Chat,
        rewards: RewardPool,
        engines: Engines,
        longest_prompt: int,
        agents: Agents | None = None,
    ) -> None:
        self.engines = engines
        self._recipe = recipe
        self._scorer = Scorer(recipe, chat, rewards)
        self.epoch = 0.0  # the scheduler keeps it, for the reward functions
        self._sampler = Sampler.for_recipe(engines, recipe, chat.stop_strings)
        # By the data source's name. All that the recipe does not list are under None.
        self._tasks = {source: recipe.task_of(source) for source in (None, *recipe.data.sources)}
        self._runners: dict[str | None, _Runner] = {}
        for source, task in self._tasks.items():
            if task.agent:
                assert agents is not None
                reader = ReplyReader(chat, recipe.generation)
                self._runners[source] = AgentEpisodes(task, chat, reader, longest_prompt, agents)
            elif task.environment:
                reader = ReplyReader(chat, recipe.generation)
                self._runners[source] = Conversations(task, chat, reader, longest_prompt)
            else:
                self._runners[source] = _SingleReplies(task, chat)

    async def roll_out_group(
        self, prompt: Prompt, validation_step: int | None = None, progress: Progress | None = None, step: int = 1
    ) -> list[Sample]:
        """For training in `step`, or for the validation after `validation_step`."""
        source = prompt.example.source if prompt.example.source in self._tasks else None
        task = self._tasks[source]
        runner = self._runners[source]
        settings = self._recipe.generation if validation_step is None else self._recipe.validation
        size = settings.samples_per_prompt
        most_tokens = len(prompt.ids) + size * task.max_new_tokens
        epoch = self.epoch  # the scheduler may move on while these are sampled
        with self._sampler.group(settings, prompt.position, most_tokens, validation_step, progress) as sampler:
            samples = await asyncio.gather(*(runner.roll_out(prompt, sampler, index) for index in range(size)))
        for sample in samples:
            sample.steps_done = step - 1 if validation_step is None else validation_step
            sample.epoch = epoch
        await self._scorer.add_rewards(samples, task)
        return samples

    async def roll_out_validation(self, prompts: list[Prompt], step: int) -> list[list[Sample]]:
        return await asyncio.gather(*(self.roll_out_group(prompt, step) for prompt in prompts))
