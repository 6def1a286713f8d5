"""The devices of a run, and the processes on them."""

import logging
import os
import secrets
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_mg.compat import ray_loopback
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.distributed.host import Host
from nemo_rl_mg.distributed.workers import Worker, WorkerGroup
from nemo_rl_mg.errors import InputError

NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
PLACEMENT_SECONDS = 30


class Cluster:
    """Devices are numbered node by node. The trainer has the first ones, and dedicated engines have the last."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._key = recipe, secrets.token_bytes(32)
        self._on_gpu = recipe.cluster.device == "cuda"
        with ExitStack() as exits:
            self._exits = exits
            self._connect()
            self._reserve()
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @cached_property
    def trainers(self) -> WorkerGroup:
        ranks = self.recipe.trainer_ranks
        return WorkerGroup(self._spawn(f"trainer-{rank}", range(rank, rank + 1), ranks) for rank in range(ranks))

    @cached_property
    def generators(self) -> WorkerGroup:
        """One for each replica of the engine, which sees all of that replica's devices."""
        total, generation = self.recipe.devices, self.recipe.generation
        count, width = generation.dedicated_devices or total, generation.tensor_parallel
        firsts = enumerate(range(total - count, total, width))
        return WorkerGroup(self._spawn(f"generator-{index}", range(first, first + width), count) for index, first in firsts)

    @cached_property
    def store(self) -> groups.Address:
        """Where process groups meet."""
        first = WorkerGroup(self.trainers[:1])
        host = "127.0.0.1" if self.recipe.cluster.nodes == 1 else first.run(ray.util.get_node_ip_address)[0]
        return first.run(groups.open_store, host)[0]

    def _connect(self) -> None:
        if ray.is_initialized():
            return
        quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        if address := self.recipe.cluster.address:
            self._exits.callback(ray.shutdown)
            ray.init(address, **quiet)
        else:
            # Not in the run directory: the paths of Ray's sockets must be short.
            scratch = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
            self._exits.callback(ray.shutdown)
            ray_loopback.start(Path(scratch), num_cpus=1, **quiet, **({} if self._on_gpu else {"num_gpus": 0}))

    def _reserve(self) -> None:
        cluster = self.recipe.cluster
        bundle = {"GPU": cluster.devices_per_node} if self._on_gpu else {"CPU": 0.01}
        self._placement = ray.util.placement_group([bundle] * cluster.nodes, "STRICT_SPREAD")
        self._exits.callback(ray.util.remove_placement_group, self._placement)
        if not self._placement.wait(PLACEMENT_SECONDS):
            raise InputError(f"The Ray cluster has no {cluster.nodes} nodes with {cluster.devices_per_node} free devices each.")

        def survey() -> tuple[list[str], int]:
            return os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), len(os.sched_getaffinity(0))

        task = ray.remote(num_cpus=0, num_gpus=bundle.get("GPU", 0))(survey)
        self._nodes = ray.get([task.options(scheduling_strategy=self._on(node)).remote() for node in range(cluster.nodes)])

    def _on(self, node: int) -> Any:
        return PlacementGroupSchedulingStrategy(self._placement, node)

    def _spawn(self, name: str, devices: range, peers: int) -> Worker:
        """`peers` devices are at work together, and share the cores."""
        cluster = self.recipe.cluster
        node, first = divmod(devices[0], cluster.devices_per_node)
        gpus, cores = self._nodes[node]
        environment = NO_STATISTICS | {
            # Workers claim no GPU from Ray, since two may share one. The placement group holds them all.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + len(devices)]) if self._on_gpu else "",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron's tensor-parallel overlap depends on the order of launches
        }
        environment |= LOOPBACK if cluster.nodes == 1 else {}
        environment |= {} if cluster.address else {"HOME": str(Path.home())}
        log = Path(self.recipe.output.dir, "logs", f"{name}.log")
        threads = max(1, cores // min(peers, cluster.devices_per_node))
        actor = ray.remote(num_cpus=0, scheduling_strategy=self._on(node))(Host).remote(environment, log, self._key, threads)
        self._exits.callback(ray.kill, actor)
        return Worker(name, actor, log)
