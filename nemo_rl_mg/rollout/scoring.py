"""Gives a group's samples their rewards. `rescore` and `audit` do so here too, so a function gets what a run gives."""

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.rewards.inputs import RunState
from nemo_rl_mg.rewards.pool import RewardPool, rewards_for
from nemo_rl_mg.rollout.reward_inputs import RewardInputBuilder
from nemo_rl_mg.rollout.samples import Sample


class Scorer:
    def __init__(self, recipe: ResolvedRecipe, chat: Chat, rewards: RewardPool) -> None:
        self._recipe = recipe
        self._rewards = rewards
        self._reward_inputs = RewardInputBuilder(chat, recipe.generation)

    async def add_rewards(self, group: list[Sample], task: Task) -> None:
        """Those of the reward functions, on top of the environment's or the agent's."""
        samples = [sample for sample in group if not sample.failure]
        if not (task.rewards and samples):
            return
        first = samples[0]
        if task.is_interactive and not rewards_for(first.prompt.example.source, task.rewards):
            return
        run = RunState(
            steps_done=first.steps_done,
            steps=self._recipe.train.steps,
            epoch=first.epoch,
            model=self._recipe.model.name,
            max_new_tokens=task.max_new_tokens,
            samples_per_prompt=len(group),
        )
        outcomes = await self._rewards.score(self._reward_inputs.of_group(samples, run), task.rewards)
        for sample, outcome in zip(samples, outcomes, strict=True):
            sample.reward = None if outcome.score is None else outcome.score + (sample.reward or 0)
            sample.metrics |= outcome.metrics
            sample.failure = outcome.failure
            if outcome.extracted is not None:
                sample.extracted = outcome.extracted
