"""Scores samples in a pool of processes, and combines what the reward functions give.

process.py says why the processes are not pebble's.
"""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.calling import Outcome, RewardInput
from nemo_rl_mg.rewards.concurrent import ConcurrentRewards
from nemo_rl_mg.rewards.process import RewardProcess


class RewardPool:
    def __init__(self, rewards: list[Reward], scoring: ResolvedScoring, log: Path) -> None:
        self._rewards = rewards
        self._timeout_seconds = scoring.timeout_seconds
        self._processes = [RewardProcess(rewards, log) for _ in range(scoring.workers)]
        # One starts now, so that a function which can't work is refused before any generation.
        self._signatures = self._processes[0].start()
        # Last in, first out: a further process starts only when all those that run are busy.
        self._idle: queue.LifoQueue[RewardProcess] = queue.LifoQueue()
        for process in reversed(self._processes):
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(scoring.workers)  # each waits on one process
        self._concurrent = ConcurrentRewards(rewards, scoring, log)

    @classmethod
    def of(cls, recipe: ResolvedRecipe, log: Path) -> Self:
        """With the rewards of every data source."""
        rewards: list[Reward] = []
        for task in recipe.tasks:
            check_names(task.rewards)
            rewards += [reward for reward in task.rewards if reward not in rewards]
        return cls(rewards, recipe.scoring, log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._concurrent.close()
        for process in self._processes:
            process.kill()

    async def score(self, inputs: list[RewardInput], rewards: list[Reward] | None = None) -> list[Outcome]:
        """Of one prompt's samples: the weighted sum, with each function's own score among the metrics.

        `rewards` are some of the pool's, and by default all.
        """
        if rewards is None:
            rewards = self._rewards
        applying = rewards_for(inputs[0].source, rewards)
        if rewards and not applying:
            raise InputError(f"reward: none has the data source {inputs[0].source} among its sources.")
        reward_indices = [self._rewards.index(reward) for reward in applying]
        outcomes_by_reward = await asyncio.gather(*(self._apply(index, inputs) for index in reward_indices))
        combined = []
        for sample_index in range(len(inputs)):
            of_sample = [outcomes[sample_index] for outcomes in outcomes_by_reward]
            combined.append(self._combine(reward_indices, of_sample))
        return combined

    async def _apply(self, reward_index: int, inputs: list[RewardInput]) -> list[Outcome]:
        """One function's outcome for each sample."""
        if self._signatures[reward_index].takes_lists and len(inputs) > 1:
            outcomes = await self._call(reward_index, inputs)
            if not all(outcome.failure for outcome in outcomes):
                return outcomes
        # One at a time, so that a sample which breaks the function takes no other with it.
        replies = await asyncio.gather(*(self._call(reward_index, [sample]) for sample in inputs))
        return [reply[0] for reply in replies]

    async def _call(self, reward_index: int, inputs: list[RewardInput]) -> list[Outcome]:
        if self._signatures[reward_index].is_async:
            outcomes = await self._concurrent.call(reward_index, inputs)
            if outcomes is not None:
                return outcomes
        return await asyncio.wrap_future(self._threads.submit(self._call_idle_process, reward_index, inputs))

    def _call_idle_process(self, reward_index: int, inputs: list[RewardInput]) -> list[Outcome]:
        process = self._idle.get()
        try:
            return process.call(reward_index, inputs, self._timeout_seconds)
        finally:
            self._idle.put(process)

    def _combine(self, reward_indices: list[int], outcomes: list[Outcome]) -> Outcome:
        """From one sample's outcome under each of these rewards."""
        weighted_scores = []
        metrics: dict[str, float] = {}
        for index, outcome in zip(reward_indices, outcomes, strict=True):
            name = _name_of(self._rewards[index])
            if outcome.failure:
                return Outcome(failure=f"The reward {name} failed. {outcome.failure}")
            if outcome.score is None:
                continue
            weighted_scores.append(self._rewards[index].weight * outcome.score)
            metrics[name] = outcome.score
            for key, value in outcome.metrics.items():
                metrics[f"{name}/{key}"] = value
        extracted = next((outcome.extracted for outcome in outcomes if outcome.extracted is not None), None)
        return Outcome(sum(weighted_scores) if weighted_scores else None, metrics, extracted=extracted)


def rewards_for(source: str | None, rewards: list[Reward]) -> list[Reward]:
    return [reward for reward in rewards if not reward.sources or source in reward.sources]


def check_names(rewards: list[Reward]) -> None:
    names = [_name_of(reward) for reward in rewards]
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise InputError(f"reward: two are called {min(repeated)}. Give each a name.")


def _name_of(reward: Reward) -> str:
    """By default, its function's."""
    return reward.name or reward.function.rpartition(":")[2]
