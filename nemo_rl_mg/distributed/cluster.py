"""The devices of a run, and the processes on them."""

import logging
import os
import secrets
from contextlib import ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.distributed.host import Host
from nemo_rl_mg.distributed.workers import Worker, WorkerGroup
from nemo_rl_mg.errors import InputError

NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
PLACEMENT_SECONDS = 30


class Cluster:
    """Devices are numbered node by node. The trainer has the first ones, and dedicated engines have the last."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self.recipe, self._key = recipe, secrets.token_bytes(32)
        self._trainers: dict[str, WorkerGroup] = {}
        self._on_gpu = recipe.cluster.device == "cuda"
        self._is_embedded = not (recipe.cluster.address or ray.is_initialized())
        with ExitStack() as exits:
            self._exits = exits
            self._connect()
            self._reserve()
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def trainers(self, role: str = "policy") -> WorkerGroup:
        """Each model has processes of its own on the trainer's devices."""
        ranks, name = self.recipe.trainer_ranks, "trainer" if role == "policy" else role
        if role not in self._trainers:
            self._trainers[role] = WorkerGroup(self._spawn(f"{name}-{rank}", rank, ranks) for rank in range(ranks))
        return self._trainers[role]

    def spawn_replica(self, index: int) -> WorkerGroup:
        """New processes for one replica of the engine, one on each of its devices."""
        count, width = self.recipe.generator_devices, self.recipe.generation.replica_devices
        ranks = range(index * width, (index + 1) * width)
        return WorkerGroup(
            self._spawn(f"generator-{rank}", self.recipe.devices - count + rank, count) for rank in ranks
        )

    @cached_property
    def store(self) -> groups.Address:
        """Where process groups meet."""
        if self._is_embedded:
            return self._scratch / "store"  # a file, because torch asks the name server about each TCP peer
        host = "127.0.0.1" if self._is_on_one_machine else self._nodes[0][2]
        return WorkerGroup(self.trainers()[:1]).run(groups.open_store, host)[0]

    @property
    def _is_on_one_machine(self) -> bool:
        return len(self._nodes) == 1 or all(address.startswith("127.") for *_, address in self._nodes)

    def _connect(self) -> None:
        if ray.is_initialized():
            return
        quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        if address := self.recipe.cluster.address:
            self._exits.callback(ray.shutdown)
            try:
                with ray_loopback.on_loopback() if address.startswith(("127.0.0.1:", "localhost:")) else nullcontext():
                    ray.init(address, **quiet)
            except (OSError, ValueError) as error:
                raise InputError(f"cluster.address: no Ray cluster answers at {address}: {error}") from error
        else:
            self._scratch = self._exits.enter_context(ray_reaper.scratch_folder())
            self._exits.callback(ray.shutdown)
            ray_loopback.start(self._scratch, num_cpus=1, **quiet, **({} if self._on_gpu else {"num_gpus": 0}))

    def _reserve(self) -> None:
        cluster = self.recipe.cluster
        bundle = {"GPU": cluster.devices_per_node} if self._on_gpu else {"CPU": 0.01}
        ((kind, amount),) = bundle.items()
        sizes = [node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"]]
        if sum(size >= amount for size in sizes) < cluster.nodes:
            raise InputError(
                f"The recipe needs {cluster.nodes} nodes of {cluster.devices_per_node} devices, but Ray has "
                f"{len(sizes)}, with these {kind}s: {', '.join(f'{size:g}' for size in sizes)}."
            )
        self._placement = ray.util.placement_group([bundle] * cluster.nodes, "STRICT_SPREAD")
        if not self._is_embedded:
            self._exits.callback(ray.util.remove_placement_group, self._placement)  # which ends the workers
        if not self._placement.wait(PLACEMENT_SECONDS):
            raise InputError(
                f"The Ray cluster has no {cluster.nodes} nodes with {cluster.devices_per_node} free devices each."
            )

        def survey() -> tuple[list[str], int, str]:
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            return gpus, len(os.sched_getaffinity(0)), ray.util.get_node_ip_address()

        task = ray.remote(num_cpus=0, num_gpus=bundle.get("GPU", 0))(survey)
        self._nodes = ray.get(
            [task.options(scheduling_strategy=self._on(node)).remote() for node in range(cluster.nodes)]
        )

    def _on(self, node: int) -> Any:
        return PlacementGroupSchedulingStrategy(self._placement, node)

    def _spawn(self, name: str, device: int, peers: int) -> Worker:
        """`peers` devices are at work together, and share the cores."""
        cluster = self.recipe.cluster
        node, index = divmod(device, cluster.devices_per_node)
        gpus, cores, _ = self._nodes[node]
        environment = NO_STATISTICS | {
            # Workers claim no GPU from Ray, since two may share one. The placement group holds them all.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus) if self._on_gpu else "",
            "LOCAL_RANK": str(index),
        }
        environment |= LOOPBACK if self._is_on_one_machine else {}
        log = Path(self.recipe.output.dir, "logs", f"{name}.log")
        peers = self.recipe.devices if self.recipe.train.max_staleness else peers
        threads = max(1, cores // min(peers, cluster.devices_per_node))
        host = ray.remote(num_cpus=0, scheduling_strategy=self._on(node))(Host)
        return Worker(name, host.remote(environment, log, self._key, threads), log, cluster.heartbeat_seconds)
