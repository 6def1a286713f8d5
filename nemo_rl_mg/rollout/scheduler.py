"""Decides which groups are under way, and which of them each step trains on."""

import asyncio
import itertools
import math
import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_rl_mg.algorithms.advantages import are_equal
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.sampler import Progress
from nemo_rl_mg.rollout.samples import Sample, StepSamples

Group = list[Sample]

# With a staleness, a group is given up once it has been stuck for this many times as long as its source's slowest of
# late took in all. One that is only long or slow never is, which would bias training.
PATIENCE = 10
REMEMBERED_STEPS = 4  # whose groups count as "of late"
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _StartedGroup:
    prompt: Prompt
    task: asyncio.Task[Group]
    progress: Progress


class _Ended(NamedTuple):
    seconds: float
    used_share: float  # of the limit on its longest response


@dataclass
class _Collected:
    """What has become of one step's prompts so far."""

    chosen: list[Group] = field(default_factory=list)
    filtered: list[Group] = field(default_factory=list)  # by dynamic sampling
    dropped_prompts: int = 0  # for their length
    abandoned_groups: int = 0


class RolloutScheduler:
    """Steps take groups in the order in which their prompts were drawn, however soon each ends.

    A step's groups start `max_staleness` steps ahead of it, so none is ever too old, and long ones are not lost. With
    2 prompts a step and a staleness of 1, step 1 starts groups 0 to 3 and takes 0 and 1. Step 2 starts 4 and 5, and
    takes 2 and 3, which were sampled while step 1 trained.
    """

    def __init__(self, recipe: ResolvedRecipe, episodes: Episodes, prompts: Prompts, position: int) -> None:
        self._train = recipe.train
        self._algorithm = recipe.algorithm
        self._episodes = episodes
        self._prompts = prompts
        self._queue: deque[_StartedGroup] = deque()
        remembered = REMEMBERED_STEPS * recipe.train.prompts_per_step
        # By data source.
        self._recent: defaultdict[str | None, deque[_Ended]] = defaultdict(lambda: deque(maxlen=remembered))
        self._groups_started = 0
        self._next_to_start = position
        self.position = position  # all before it has been trained on or dropped, so a resumed run starts here

    async def take(self, step: int) -> StepSamples:
        """The engines must hold the weights from before this step."""
        wanted = self._train.prompts_per_step
        steps_ahead = min(self._train.max_staleness, self._train.steps - step)
        groups_ahead = wanted * steps_ahead

        # Each round after the first replaces the groups that the one before filtered or abandoned.
        collected = _Collected()
        for _ in range(self._algorithm.max_sampling_rounds):
            missing = wanted - len(collected.chosen)
            if missing == 0:
                break
            self._fill_queue(missing + groups_ahead, step, taken=len(collected.chosen))
            for _ in range(missing):
                await self._collect_next(collected)
        while len(collected.chosen) < wanted and collected.filtered:  # out of rounds: these will have to do
            collected.chosen.append(collected.filtered.pop())
        self._fill_queue(groups_ahead, step, taken=wanted)

        groups = sorted(collected.chosen, key=lambda group: group[0].prompt.position)
        samples = [sample for group in groups for sample in group]
        filtered = [sample for group in collected.filtered for sample in group]
        return StepSamples(samples, self._metrics(collected), filtered)

    async def first_to_end(self, step: int, share: float) -> list[Sample]:
        """Start this step's groups, with no staleness, and wait for this share of them. `take` gives them again."""
        self._fill_queue(self._train.prompts_per_step, step, taken=0)
        tasks = [started.task for started in self._queue]
        for task in itertools.islice(asyncio.as_completed(tasks), math.ceil(share * len(tasks))):
            await task
        ended = [task.result() for task in tasks if task.done()]
        return [sample for group in ended if not self._is_filtered(group) for sample in group]

    def _is_filtered(self, group: Group) -> bool:
        return self._algorithm.dynamic_sampling and are_equal(_rewards(group))  # then every advantage is zero

    def _fill_queue(self, groups: int, step: int, taken: int) -> None:
        """`taken` is how many groups this step has so far."""
        self._episodes.epoch = self.position / len(self._prompts.dataset)
        while len(self._queue) < groups:
            prompt = self._prompts.draw(self._next_to_start)
            self._next_to_start = prompt.position + 1
            progress = Progress(due=self._groups_started // self._train.prompts_per_step)
            self._groups_started += 1
            own_step = step + (taken + len(self._queue)) // self._train.prompts_per_step
            task = asyncio.create_task(self._roll_out(prompt, progress, own_step))
            self._queue.append(_StartedGroup(prompt, task, progress))

    async def _roll_out(self, prompt: Prompt, progress: Progress, step: int) -> Group:
        started_at = time.monotonic()
        group = await self._episodes.roll_out_group(prompt, progress=progress, step=step)
        used_share = max(sample.used_share or 0 for sample in group)
        self._recent[prompt.example.source].append(_Ended(time.monotonic() - started_at, used_share))
        return group

    async def _collect_next(self, collected: _Collected) -> None:
        started = self._queue.popleft()
        collected.dropped_prompts += started.prompt.position - self.position
        self.position = started.prompt.position + 1
        group = await self._wait_for(started)
        if group is None:
            collected.abandoned_groups += 1
        elif self._is_filtered(group):
            collected.filtered.append(group)
        else:
            collected.chosen.append(group)

    async def _wait_for(self, started: _StartedGroup) -> Group | None:
        """None if it is given up, which also takes its requests out of the engine."""
        if self._train.max_staleness == 0:
            return await started.task
        while True:
            ended, _ = await asyncio.wait([started.task], timeout=POLL_SECONDS)
            if ended:
                return started.task.result()
            if self._is_overdue(started):
                started.task.cancel()
                return None

    def _is_overdue(self, started: _StartedGroup) -> bool:
        recent = self._recent[started.prompt.example.source]
        if not recent:
            return False
        patience = PATIENCE * max(ended.seconds for ended in recent)
        if started.progress.requests:  # it may be sampling up to the limit, which none of those came near
            patience /= max(ended.used_share for ended in recent) or 1
        # The time for which the engines were paused or dead is not held against it.
        since = max(started.progress.active_at, self._episodes.engines.running_since)
        return time.monotonic() - since > patience

    def _metrics(self, collected: _Collected) -> dict[str, float]:
        metrics = {
            "dropped_prompts": float(collected.dropped_prompts),
            "abandoned_groups": float(collected.abandoned_groups),
            "epoch": self.position / len(self._prompts.dataset),
        }
        if self._algorithm.dynamic_sampling:
            rewards = [reward for group in collected.chosen + collected.filtered for reward in _rewards(group)]
            metrics["filtered_groups"] = len(collected.filtered)
            metrics["unfiltered_reward"] = statistics.fmean(rewards) if rewards else 0.0
        return metrics


def _rewards(group: Group) -> list[float]:
    return [sample.reward for sample in group if sample.reward is not None]
