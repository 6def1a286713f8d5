"""From a prompt to its group of samples, with their rewards."""

import asyncio
from typing import Protocol

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.rewards.inputs import RunState
from nemo_rl_mg.rewards.pool import RewardPool, rewards_for
from nemo_rl_mg.rollout.agents.episodes import AgentEpisodes, Agents
from nemo_rl_mg.rollout.conversation import Conversations
from nemo_rl_mg.rollout.protocol import Engines
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.reward_inputs import RewardInputBuilder
from nemo_rl_mg.rollout.sampler import GroupSampler, Progress, Sampler
from nemo_rl_mg.rollout.samples import Sample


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
        self._rewards = rewards
        self._reward_inputs = RewardInputBuilder(chat, recipe.generation)
        self.epoch = 0.0  # the scheduler keeps it, for the reward functions
        self._sampler = Sampler(engines, recipe.train.seed, keeps_responses=recipe.generation.speculation == "lookup")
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
        run = RunState(
            steps_done=step - 1 if validation_step is None else validation_step,
            steps=self._recipe.train.steps,
            epoch=self.epoch,
            model=self._recipe.model.name,
            max_new_tokens=task.max_new_tokens,
            samples_per_prompt=size,
        )
        with self._sampler.group(settings, prompt.position, most_tokens, validation_step, progress) as sampler:
            samples = await asyncio.gather(*(runner.roll_out(prompt, sampler, index) for index in range(size)))
        await self._add_rewards([sample for sample in samples if not sample.failure], task, run)
        return samples

    async def roll_out_validation(self, prompts: list[Prompt], step: int) -> list[list[Sample]]:
        return await asyncio.gather(*(self.roll_out_group(prompt, step) for prompt in prompts))

    async def _add_rewards(self, samples: list[Sample], task: Task, run: RunState) -> None:
        """Those of the reward functions, on top of the environment's or the agent's."""
        if not (task.rewards and samples):
            return
        if task.is_interactive and not rewards_for(samples[0].prompt.example.source, task.rewards):
            return
        outcomes = await self._rewards.score(self._reward_inputs.of_group(samples, run), task.rewards)
        for sample, outcome in zip(samples, outcomes, strict=True):
            sample.reward = None if outcome.score is None else outcome.score + (sample.reward or 0)
            sample.metrics |= outcome.metrics
            sample.failure = outcome.failure
