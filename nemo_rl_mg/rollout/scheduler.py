"""The groups that steps train on, in the order in which their prompts were drawn."""

import asyncio
import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.samples import Sample

# With a staleness, a group is given up once it has taken this many times as long as the slowest of late.
PATIENCE = 10


@dataclass(eq=False)
class _Group:
    prompt: Prompt
    task: asyncio.Task[list[Sample]]
    started: float


class Rollouts:
    """A step's groups start `max_staleness` steps ahead of it, so none is ever too old, and long ones are not lost."""

    def __init__(self, recipe: Recipe, episodes: Episodes, prompts: Prompts, position: int) -> None:
        self._recipe, self._episodes, self._prompts = recipe, episodes, prompts
        self._queue: deque[_Group] = deque()
        self._seconds: deque[float] = deque(maxlen=4 * recipe.train.prompts_per_step)
        self._next = position
        self.position = position  # all before it has been trained on or dropped, so a resumed run starts here

    async def take(self, step: int) -> tuple[list[Sample], dict[str, float]]:
        """The engines must hold the weights from before this step."""
        train, algorithm, wanted = self._recipe.train, self._recipe.algorithm, self._recipe.train.prompts_per_step
        ahead = wanted * min(train.max_staleness, train.steps - step)
        chosen: list[list[Sample]] = []
        uniform: list[list[Sample]] = []
        counts = Counter({"dropped_prompts": 0, "abandoned_groups": 0})
        for _ in range(algorithm.max_sampling_rounds):
            if not (missing := wanted - len(chosen)):
                break
            while len(self._queue) < missing + ahead:
                self._start(self._prompts.draw(self._next))
            for _ in range(missing):
                group = self._queue.popleft()
                counts["dropped_prompts"] += group.prompt.position - self.position
                self.position = group.prompt.position + 1
                if (samples := await self._result(group)) is None:
                    counts["abandoned_groups"] += 1
                else:
                    is_uniform = len({sample.reward for sample in samples} - {None}) < 2
                    (uniform if is_uniform and algorithm.dynamic_sampling else chosen).append(samples)
        chosen += [uniform.pop() for _ in range(min(wanted - len(chosen), len(uniform)))]
        while len(self._queue) < ahead:
            self._start(self._prompts.draw(self._next))
        metrics = {name: float(count) for name, count in counts.items()} | {
            "epoch": self.position / len(self._prompts.dataset)
        }
        if algorithm.dynamic_sampling:
            drawn = [sample.reward for group in chosen + uniform for sample in group if sample.reward is not None]
            metrics |= {"filtered_groups": len(uniform), "unfiltered_reward": statistics.fmean(drawn or [0])}
        return [
            sample for group in sorted(chosen, key=lambda group: group[0].prompt.position) for sample in group
        ], metrics

    def _start(self, prompt: Prompt) -> None:
        group = _Group(prompt, asyncio.create_task(self._play(prompt)), time.monotonic())
        self._queue.append(group)
        self._next = prompt.position + 1

    async def _play(self, prompt: Prompt) -> list[Sample]:
        started, samples = time.monotonic(), await self._episodes.roll_out_group(prompt)
        self._seconds.append(time.monotonic() - started)
        return samples

    async def _result(self, group: _Group) -> list[Sample] | None:
        while self._recipe.train.max_staleness and not (await asyncio.wait([group.task], timeout=0.5))[0]:
            since = max(group.started, self._episodes.generator.running_since)
            if self._seconds and time.monotonic() - since > PATIENCE * max(self._seconds):
                group.task.cancel()
                return None
        return await group.task
