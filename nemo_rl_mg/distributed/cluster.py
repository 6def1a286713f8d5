"""The devices of a run, and the processes on them."""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.distributed.actor import WorkerActor
from nemo_rl_mg.distributed.calls import Process, wait
from nemo_rl_mg.distributed.heartbeat import Deadlines
from nemo_rl_mg.distributed.node_workers import NodeWorker
from nemo_rl_mg.distributed.workers import SIDE_THREADS, run_in
from nemo_rl_mg.errors import InputError

NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
PLACEMENT_SECONDS = 30


@dataclass(frozen=True)
class Node:
    gpus: str  # those that the run has there, as CUDA_VISIBLE_DEVICES lists them
    cores: int
    address: str


class Cluster:
    """Devices are numbered node by node. The trainer has the first ones, and dedicated engines have the last."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self.recipe = recipe
        self._key = secrets.token_bytes(32)
        self._trainers: dict[Role, list[Process]] = {}
        self._on_gpu = recipe.cluster.device == "cuda"
        self._is_embedded = not (recipe.cluster.address or ray.is_initialized())  # Ray starts inside this process
        with ExitStack() as exits:
            self._connect(exits)
            self._reserve_devices(exits)
            self._nodes = self._survey_nodes()
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def trainer_processes(self, role: Role = "policy") -> list[Process]:
        """Each model has processes of its own on the trainer's devices. They start at the first call."""
        if role not in self._trainers:
            name = "trainer" if role == "policy" else role
            ranks = self.recipe.trainer_ranks
            self._trainers[role] = [self._spawn(f"{name}-{rank}", rank, busy_devices=ranks) for rank in range(ranks)]
        return self._trainers[role]

    def spawn_replica(self, index: int) -> list[Process]:
        """New processes for one replica of the engine, one on each of its devices."""
        devices = self.recipe.generator_devices
        first_device = self.recipe.devices - devices
        width = self.recipe.generation.replica_devices
        return [
            self._spawn(f"generator-{rank}", first_device + rank, busy_devices=devices, concurrency_groups=SIDE_THREADS)
            for rank in range(index * width, (index + 1) * width)
        ]

    def start_node_worker[Worker](self, name: str, make: Callable[[], Worker], node: int | None) -> NodeWorker[Worker]:
        """With None for its node, on the driver's, which need not be one of the run's."""
        if node is None:
            placement = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            return NodeWorker(name, make, NO_STATISTICS, placement)
        return NodeWorker(name, make, NO_STATISTICS, self._on_node(node))

    @property
    def driver_address(self) -> str:
        return ray.util.get_node_ip_address()

    @property
    def is_on_drivers_machine(self) -> bool:
        """Whether every node is."""
        return all(node.address.startswith("127.") or node.address == self.driver_address for node in self._nodes)

    @cached_property
    def store(self) -> groups.Address:
        """Where process groups meet."""
        if self._is_embedded:
            return self._scratch / "store"  # a file, because torch asks the name server about each TCP peer
        host = "127.0.0.1" if self._is_on_one_machine else self._nodes[0].address
        self._store_process = self._spawn(
            "store", device=0, busy_devices=self.recipe.devices
        )  # it ends with its handle
        (address,) = wait(run_in([self._store_process], lambda _: groups.open_store(host)))
        return address

    @property
    def _is_on_one_machine(self) -> bool:
        return len(self._nodes) == 1 or all(node.address.startswith("127.") for node in self._nodes)

    def _connect(self, exits: ExitStack) -> None:
        if ray.is_initialized():
            return
        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        address = self.recipe.cluster.address
        if address is None:
            self._scratch = exits.enter_context(ray_reaper.scratch_folder())
            exits.callback(ray.shutdown)
            if not self._on_gpu:
                options["num_gpus"] = 0
            ray_loopback.start(self._scratch, num_cpus=1, **options)
            return
        exits.callback(ray.shutdown)
        is_local = address.startswith(("127.0.0.1:", "localhost:"))
        try:
            with ray_loopback.on_loopback() if is_local else nullcontext():
                ray.init(address, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"cluster.address: no Ray cluster answers at {address}: {error}") from error

    def _reserve_devices(self, exits: ExitStack) -> None:
        """One bundle of a placement group on each node. On a CPU it is only a token, which picks the node."""
        cluster = self.recipe.cluster
        resource, amount = ("GPU", cluster.devices_per_node) if self._on_gpu else ("CPU", 0.01)
        sizes = [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
        if len([size for size in sizes if size >= amount]) < cluster.nodes:
            raise InputError(
                f"The recipe needs {cluster.nodes} nodes of {cluster.devices_per_node} devices, but Ray has "
                f"{len(sizes)}, with these {resource}s: {', '.join(f'{size:g}' for size in sizes)}."
            )
        self._placement = ray.util.placement_group([{resource: amount}] * cluster.nodes, "STRICT_SPREAD")
        if not self._is_embedded:
            exits.callback(ray.util.remove_placement_group, self._placement)  # which ends the workers
        if not self._placement.wait(PLACEMENT_SECONDS):
            raise InputError(
                f"The Ray cluster has no {cluster.nodes} nodes with {cluster.devices_per_node} free devices each."
            )

    def _survey_nodes(self) -> list[Node]:
        """A task that claims a node's whole bundle is told by Ray which GPUs those are."""

        def survey() -> tuple[str, int, str]:  # not a Node, whose module would have the task import torch
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            return gpus, len(os.sched_getaffinity(0)), ray.util.get_node_ip_address()

        cluster = self.recipe.cluster
        task = ray.remote(num_cpus=0, num_gpus=cluster.devices_per_node if self._on_gpu else 0)(survey)
        surveys = [task.options(scheduling_strategy=self._on_node(node)).remote() for node in range(cluster.nodes)]
        return [Node(*found) for found in ray.get(surveys)]

    def _on_node(self, node: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._placement, node)

    def _spawn(self, name: str, device: int, busy_devices: int, **actor_options: Any) -> Process:
        """`busy_devices` are at work at the same time as this one. Those on its node share the cores."""
        cluster = self.recipe.cluster
        node, local_rank = divmod(device, cluster.devices_per_node)
        if self.recipe.train.max_staleness:  # the trainer and dedicated engines then work at the same time
            busy_devices = self.recipe.devices
        threads = max(1, self._nodes[node].cores // min(busy_devices, cluster.devices_per_node))
        environment = NO_STATISTICS | {
            # Workers claim no GPU from Ray, since two may share one. The placement group holds them all.
            "CUDA_VISIBLE_DEVICES": self._nodes[node].gpus if self._on_gpu else "",
            "LOCAL_RANK": str(local_rank),
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
        }
        if self._is_on_one_machine:
            environment |= LOOPBACK
        log = Path(self.recipe.output.dir, "logs", f"{name}.log")
        deadlines = Deadlines(cluster.heartbeat_seconds, cluster.stall_seconds)
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=self._on_node(node), **actor_options)(WorkerActor)
        return Process(name, actor_class.remote(environment, log, self._key, deadlines), log, deadlines)
