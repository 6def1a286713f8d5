"""Steps an hour with heavy-tailed lengths, on 32 stand-in engines. Run: python -m benchmarks.long_tail

The scheduler, the sampler and the balancer are the real ones, on an event loop whose clock jumps to the next event. An
engine runs up to 64 requests at once, and its step takes 10 ms and 0.1 ms more for each. The engines are colocated: they
stop for the update, which takes 0.012 ms a token, and then compute the cache of every unfinished request again.
A response's length is log-normal, around a scale for its prompt that is log-normal too, and at most 32,768.
"""

import asyncio
import heapq
import selectors
from collections import deque
from types import SimpleNamespace

import numpy as np

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.balancer import Balancer
from nemo_rl_mg.inference.requests import Capacity, Completion
from nemo_rl_mg.rollout import scheduler
from nemo_rl_mg.rollout.episodes import Episodes

ENGINES, SLOTS, STEPS = 32, 64, 20
PROMPTS, GROUP, LONGEST = 512, 16, 32_768
MEDIAN, SPREAD_OF_PROMPTS, SPREAD_IN_A_GROUP = 1500, 1.0, 0.4
READ_SECONDS, TOKEN_SECONDS = 0.010, 0.0001
UPDATE_SECONDS, PREFILL_SECONDS = 0.000012, 0.0001  # a token: of all the devices together, and of one engine
ZEROS = np.zeros(LONGEST, np.int32)


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self.jump
        super().__init__(selector)

    def jump(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


def length_of(request):
    scale = np.random.default_rng(int(request.prompt[0])).lognormal(np.log(MEDIAN), SPREAD_OF_PROMPTS)
    return int(np.clip(scale * np.random.default_rng(request.seed).lognormal(0, SPREAD_IN_A_GROUP), 1, LONGEST))


class Engine:
    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.waiting, self.running = deque(), []  # the second is a heap, by the step at which each ends
        self.steps, self.since, self.timer = 0.0, 0.0, None
        self.is_paused = False

    async def complete(self, request):
        length, ended = length_of(request), self.loop.create_future()
        self.waiting.append((length, request.id, ended))
        self.update()
        await ended
        return Completion(request.id, ZEROS[:length], None, length < LONGEST)

    def update(self):
        step_seconds = READ_SECONDS + TOKEN_SECONDS * len(self.running)
        if self.running and not self.is_paused:
            self.steps += max(0, self.loop.time() - self.since) / step_seconds
        self.since = max(self.since, self.loop.time())
        while self.running and self.running[0][0] <= self.steps + 1e-6:
            heapq.heappop(self.running)[3].set_result(None)
        while self.waiting and len(self.running) < SLOTS:
            length, request_id, ended = self.waiting.popleft()
            heapq.heappush(self.running, (self.steps + length, request_id, length, ended))
        if self.timer:
            self.timer.cancel()
        if self.running and not self.is_paused:
            seconds = (self.running[0][0] - self.steps) * (READ_SECONDS + TOKEN_SECONDS * len(self.running))
            self.timer = self.loop.call_at(self.since + seconds, self.update)

    def pause(self):
        self.update()
        self.is_paused = True
        self.update()

    def resume(self):
        cached = sum(length - (end - self.steps) for end, _, length, _ in self.running)
        self.is_paused = False
        self.since = self.loop.time() + PREFILL_SECONDS * cached
        self.update()


class Prompts:
    dataset = range(10**9)  # so that no prompt has been seen before

    def draw(self, position):
        return Prompt(position, Example({}, "", None, None), "", np.array([position], np.int32))


async def train(balances, staleness):
    """The seconds of a step, and those that no schedule could beat: with a staleness and without."""
    sizes = {"samples_per_prompt": GROUP, "max_new_tokens": LONGEST}
    steps = {"prompts_per_step": PROMPTS, "steps": STEPS, "max_staleness": staleness}
    recipe = load_recipe({"model": {"name": "a/b"}, "generation": sizes, "train": steps}).replace(reward=None)
    engines = [Engine() for _ in range(ENGINES)]
    balancer = Balancer([engine.complete for engine in engines])
    balancer.capacity = Capacity(SLOTS, float("inf")) if balances else None
    pool = SimpleNamespace(reserve=balancer.reserve, running_since=float("inf"))
    episodes = Episodes(recipe, SimpleNamespace(decode=lambda ids: "", stop_strings=()), None, pool, 1)
    rollouts = scheduler.RolloutScheduler(recipe, episodes, Prompts(), 0)

    full_token_seconds = (READ_SECONDS / SLOTS + TOKEN_SECONDS) / ENGINES
    work_bound = tail_bound = 0
    for step in range(1, STEPS + 1):
        lengths = [sample.sampled_tokens for sample in (await rollouts.take(step)).samples]
        assert len(lengths) == PROMPTS * GROUP
        for engine in engines:
            engine.pause()
        await asyncio.sleep(UPDATE_SECONDS * sum(lengths))
        for engine in engines:
            engine.resume()
        work, alone = sum(lengths) * full_token_seconds, max(lengths) * (READ_SECONDS + TOKEN_SECONDS)
        work_bound += work + UPDATE_SECONDS * sum(lengths)
        tail_bound += max(work, alone) + UPDATE_SECONDS * sum(lengths)
    return asyncio.get_running_loop().time() / STEPS, (work_bound if staleness else tail_bound) / STEPS


if __name__ == "__main__":
    print("| Schedule | Seconds a step | Steps an hour, over the first row | The bound |\n|---|---|---|---|")
    cases = {
        "Each group on one engine": (False, 0),
        "Balanced": (True, 0),
        "Balanced, staleness 1": (True, 1),
        "Balanced, staleness 2": (True, 2),
    }
    plain = None
    for name, case in cases.items():
        seconds, bound = asyncio.run(train(*case), loop_factory=JumpingLoop)
        plain = plain or seconds
        print(f"| {name} | {seconds:.0f} | {plain / seconds:.2f} | {plain / bound:.2f} |", flush=True)
