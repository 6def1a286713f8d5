"""Engines and trainer ranks that compute nothing, behind the real pool and dispatcher, in real Ray actors."""

import asyncio
import time
from pathlib import Path

import numpy as np
import ray

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.distributed.actor import WorkerActor
from nemo_rl_mg.distributed.calls import Process, wait
from nemo_rl_mg.distributed.heartbeat import Deadlines
from nemo_rl_mg.distributed.workers import SIDE_THREADS, join_groups, start_workers
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.policy.messages import Shard
from nemo_rl_mg.rollout.samples import Branch, Sample


def spawn(name, folder, workers=1, **options):
    """A process with threads for this many workers."""
    threads = {"max_concurrency": workers, "concurrency_groups": dict.fromkeys(SIDE_THREADS, workers)}
    log = Path(folder, f"{name}.log")
    deadlines = Deadlines(heartbeat_seconds=120, stall_seconds=None)
    actor = ray.remote(num_cpus=0, **threads, **options)(WorkerActor).remote({}, log, b"key", deadlines)
    return Process(name, actor, log, deadlines)


def pattern(mark, rows, row_shape, dtype):
    """Values that tell one mark, row and column from the next."""
    columns = np.arange(np.prod(row_shape)).reshape(row_shape).astype(np.uint8)
    by_row = (mark + 7 * np.arange(rows)).astype(np.uint8).reshape(rows, *[1] * len(row_shape))
    return ((by_row + columns) & 127).astype(dtype, copy=False)


class Engine:
    """Each step ends one request. Its tokens are all one id, which is the mark of its routes and kept sets too."""

    capacity = None

    def __init__(self, route_shape=None, kept_width=0, step_seconds=0.0):
        self.route_shape, self.kept_width, self.step_seconds = route_shape, kept_width, step_seconds
        self.requests = []

    def add(self, requests):
        self.requests += requests

    def has_work(self):
        return bool(self.requests)

    def step(self):
        time.sleep(self.step_seconds)
        request = self.requests.pop(0)
        size, mark = request.max_new_tokens, request.seed % 100
        kept_ids = pattern(mark, size, (self.kept_width,), np.int32) if self.kept_width else None
        routes = pattern(mark, len(request.prompt) + size - 1, self.route_shape, np.uint8) if self.route_shape else None
        return [
            Completion(request.id, np.full(size, mark, np.int32), np.zeros(size, np.float32), True, kept_ids, routes)
        ]


def start_engine(process, name, **options):
    def make(rank):
        worker = EngineWorker(Engine(**options))
        worker.set_version(0)
        return worker

    return start_workers([process], name, make)


class Rank:
    def __init__(self, rank, ranks_per_shard):
        self.dp_rank, self.rank_in_shard = divmod(rank, ranks_per_shard)

    def shard(self):
        return Shard(self.dp_rank, returns_results=self.rank_in_shard == 0)


def start_ranks(processes, shards, ranks_per_shard, name="rank"):
    groups = [
        start_workers([processes[rank % len(processes)]], f"{name}-{rank}", lambda _, r=rank: Rank(r, ranks_per_shard))
        for rank in range(shards * ranks_per_shard)
    ]
    wait([call for group in groups for call in group.starting])
    return join_groups(groups)


async def roll_out(sampler, groups, group_size, prompt_tokens, turns):
    """`turns` has the tokens of each reply. Between two, the environment says two tokens."""

    async def episode(prompt, group_sampler, index):
        branch = Branch(prompt.ids)
        for turn, tokens in enumerate(turns):
            between = np.ones(2 if turn else 0, np.int32)
            context = np.concatenate([branch.tokens, between])
            branch.extend(await group_sampler.sample(context, tokens, index, turn), between)
        return Sample(prompt, [branch], finished=True, reward=float(index))

    async def group(position):
        prompt = Prompt(position, None, "", np.full(prompt_tokens, position % 100, np.int32))
        with sampler.group(Sampling(), position, 1) as group_sampler:
            return await asyncio.gather(*(episode(prompt, group_sampler, index) for index in range(group_size)))

    return [sample for samples in await asyncio.gather(*map(group, range(groups))) for sample in samples]
