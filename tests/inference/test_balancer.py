"""Which engine gets each request, and in what order. A request's seed is its length, in turns of the loop."""

import asyncio
import itertools
import math
from functools import partial

import numpy as np

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.inference.balancer import Balancer
from nemo_rl_mg.inference.requests import Capacity, Completion, Request


class Scene:
    def __init__(self, engines, requests=0.5, tokens=math.inf):  # which, with the spare one, is one at a time
        self.started, self.running, self.most_running = [], [0] * engines, 0
        self.balancer = Balancer([partial(self.complete, engine) for engine in range(engines)])
        self.balancer.capacity = Capacity(requests, tokens) if requests else None
        self.ids = itertools.count()

    async def complete(self, engine, request):
        self.started.append((engine, request.seed))
        self.running[engine] += 1
        self.most_running = max(self.most_running, self.running[engine])
        try:
            for _ in range(request.seed):
                await asyncio.sleep(0)
        finally:
            self.running[engine] -= 1
        return Completion(request.id, np.zeros(request.seed, np.int32), None, True)

    async def group(self, lengths, prompt=1, **fields):
        with self.balancer.reserve(1000) as complete:
            requests = [Request(next(self.ids), np.zeros(prompt), 1000, Sampling(), n, True, **fields) for n in lengths]
            return await asyncio.gather(*map(complete, requests))

    def run(self, *groups):
        async def together():
            return await asyncio.gather(*groups)

        asyncio.run(together())
        return [length for _, length in self.started]


def test_each_group_is_tried_first_and_then_the_longest_go_on():
    scene = Scene(engines=1)
    assert scene.run(*(scene.group([n, n + 1]) for n in (10, 90, 50))) == [10, 90, 50, 91, 51, 11]


def test_an_earlier_step_and_a_prompt_that_was_long_before_come_first():
    scene = Scene(engines=1)
    groups = scene.group([5], due=1), scene.group([6], longest_earlier=10), scene.group([7], longest_earlier=99)
    assert scene.run(*groups) == [7, 6, 5]


def test_a_group_stays_on_its_engine_while_that_has_room_and_moves_to_an_idle_one_if_not():
    roomy = Scene(engines=2, requests=8)
    roomy.run(roomy.group([50] * 4), roomy.group([5]))
    assert {engine for engine, length in roomy.started if length == 50} == {0}
    for requests, engines in ((0.5, {0, 1}), (None, {0})):
        scene = Scene(engines=2, requests=requests)
        scene.run(scene.group([50] * 4), scene.group([5]))
        assert {engine for engine, length in scene.started if length == 50} == engines


def test_an_engine_is_sent_no_more_than_its_cache_holds():
    scene = Scene(engines=1, requests=100, tokens=300)
    scene.run(scene.group([5] * 20, prompt=200))
    assert scene.most_running == 3


def test_a_cancelled_group_leaves_its_room_and_its_promise():
    scene = Scene(engines=2)

    async def cancel_one():
        doomed = asyncio.create_task(scene.group([500] * 4))
        await scene.group([20])
        doomed.cancel()
        await asyncio.wait_for(asyncio.gather(scene.group([1, 1]), scene.group([2, 2])), 5)

    scene.run(cancel_one())
    assert [(one.requests, one.promised_tokens, one.waiting) for one in scene.balancer._engines] == [(0, 0, {})] * 2
