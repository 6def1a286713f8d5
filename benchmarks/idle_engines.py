"""How much of the time 256 engines are idle while there is work for them. Run: python -m benchmarks.idle_engines

The pool, the workers' loops and Ray's messages are the real ones. Each engine is a stand-in that sleeps 20 ms a
decoding step. They share a few processes, since one each would not fit on a laptop.
"""

import asyncio
import itertools
import random
import time
from pathlib import Path

import numpy as np
import ray

from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import Sampling, load_recipe
from nemo_rl_mg.distributed.actor import WorkerActor
from nemo_rl_mg.distributed.calls import Process
from nemo_rl_mg.distributed.heartbeat import Deadlines
from nemo_rl_mg.distributed.workers import SIDE_THREADS, start_workers
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.inference.requests import Completion, Request
from nemo_rl_mg.inference.worker import EngineWorker

ENGINES, PROCESSES, STEP_SECONDS = 256, 4, 0.02
GROUP, TURNS, TOKENS = 8, 3, (100, 700)  # one group for each engine; a turn's tokens are uniform in that range


class StandIn:
    capacity = None

    def __init__(self):
        self.left = {}  # by request: itself, and its tokens to go
        self.waits = []  # of each request: from when the driver made it to when its last token was sampled
        self.steps = 0
        self.busy_seconds = 0.0

    def add(self, requests):
        self.left |= {request.id: (request, request.max_new_tokens) for request in requests}

    def has_work(self):
        return bool(self.left)

    def step(self):
        started = time.monotonic()
        time.sleep(STEP_SECONDS)
        now = time.monotonic()
        self.steps += 1
        self.busy_seconds += now - started
        ended = [request for request, tokens in self.left.values() if tokens == 1]
        self.left = {key: (request, tokens - 1) for key, (request, tokens) in self.left.items() if tokens > 1}
        self.waits += [(request.seed / 1e9, now) for request in ended]
        return [completion_of(request) for request in ended]

    def report(self):
        """The seconds in which it had work waiting, those in which it decoded, and its steps."""
        with_work = 0.0
        covered_to = 0.0
        for start, end in sorted(self.waits):
            with_work += max(0, end - max(start, covered_to))
            covered_to = max(covered_to, end)
        return with_work, self.busy_seconds, self.steps


def completion_of(request):
    size = request.max_new_tokens
    return Completion(request.id, np.zeros(size, np.int32), np.zeros(size, np.float32), finished=True)


def make_worker(rank):
    worker = EngineWorker(StandIn())
    worker.set_version(0)
    return worker


def spawn(number, folder):
    each = ENGINES // PROCESSES
    threads = {"max_concurrency": each, "concurrency_groups": dict.fromkeys(SIDE_THREADS, each)}
    log = Path(folder, f"process-{number}.log")
    deadlines = Deadlines(heartbeat_seconds=120, stall_seconds=None)
    actor = ray.remote(num_cpus=0, **threads)(WorkerActor).remote({}, log, b"key", deadlines)
    return Process(f"process-{number}", actor, log, deadlines)


async def roll_out(pool):
    lengths = random.Random(0)
    ids = itertools.count()

    async def episode(complete):
        for _ in range(TURNS):
            # The seed carries the time at which the request was made.
            await complete(
                Request(
                    next(ids), np.zeros(500, np.int32), lengths.randint(*TOKENS), Sampling(), time.monotonic_ns(), True
                )
            )

    async def group():
        with pool.reserve(1) as complete:
            await asyncio.gather(*(episode(complete) for _ in range(GROUP)))

    await asyncio.gather(*(group() for _ in range(ENGINES)))


def measure(folder):
    processes = [spawn(number, folder) for number in range(PROCESSES)]
    recipe = load_recipe({"model": {"name": "a/b"}, "cluster": {"devices_per_node": ENGINES}})

    def start_replica(index):
        return start_workers([processes[index % PROCESSES]], f"engine-{index}", make_worker)

    with EnginePool(recipe, start_replica) as pool:
        pool.wait_until_started()
        started = time.monotonic()
        cpu_before = time.process_time()
        pool.resume()
        pool.run(roll_out(pool), recover=pool.find_dead)
        seconds = time.monotonic() - started
        cpu_seconds = time.process_time() - cpu_before
        pool.pause()
        with_work, busy, steps = np.array(pool.workers.call(lambda worker: worker.engine.report())).T

    idle = 1 - busy / with_work
    print(
        f"{ENGINES} engines, {ENGINES * GROUP * TURNS:,} requests, {seconds:.0f} s. The driver used {cpu_seconds / seconds:.0%} of a core."
    )
    print(
        f"Idle while work waited: {1 - busy.sum() / with_work.sum():.1%} of the time, and {idle.max():.1%} for the worst engine."
    )
    print(
        f"Counting a step as exactly 20 ms, however late its thread woke: {1 - steps.sum() * STEP_SECONDS / with_work.sum():.1%}."
    )


if __name__ == "__main__":
    with ray_reaper.scratch_folder() as scratch:
        ray_loopback.start(scratch, num_cpus=0, logging_level="error")
        measure(scratch)
        ray.shutdown()
