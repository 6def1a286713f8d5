"""Starts what a recipe's agents need: the endpoint in the driver, and a launcher on each node."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.node_workers import NodeWorker
from nemo_rl_mg.rollout.agents.episodes import Agents, RunJob
from nemo_rl_mg.rollout.agents.launcher import Launcher
from nemo_rl_mg.tracking.terminal import Terminal

log = logging.getLogger(__name__)


@contextmanager
def start_agents(cluster: Cluster, terminal: Terminal) -> Iterator[Agents | None]:
    """None if the recipe has none. An agent that can't be imported is refused here."""
    recipe = cluster.recipe
    agents = [task.agent for task in recipe.tasks if task.agent]
    if not agents:
        yield None
        return
    functions = [(agent.name, agent.options) for agent in agents if agent.name]
    commands = [agent.command for agent in agents if agent.command]

    with ExitStack() as exits:
        with terminal.stage("Starting the agents' endpoint"):
            from nemo_rl_mg.rollout.endpoint.server import EndpointServer  # which imports vLLM's types, slowly

            endpoint = exits.enter_context(EndpointServer(recipe.endpoint, cluster.driver_address))
            launchers = []
            for node in _nodes_that_reach(cluster, endpoint.is_on_loopback):
                name = f"agents-{node or 0}"
                make = partial(Launcher, functions, commands, Path(recipe.output.dir, "logs", f"{name}.log"))
                launchers.append(cluster.start_node_worker(name, make, node))
                exits.callback(launchers[-1].kill)
            with ThreadPoolExecutor(1) as thread:  # this one may have an event loop already, as a notebook's has
                thread.submit(asyncio.run, _start(launchers)).result()
        nodes: list[RunJob] = [partial(launcher.call, Launcher.run) for launcher in launchers]
        yield Agents(endpoint, nodes, recipe.cluster.agents_per_node)


def _nodes_that_reach(cluster: Cluster, is_on_loopback: bool) -> list[int | None]:
    """None is the driver's own."""
    nodes: list[int | None] = list(range(cluster.recipe.cluster.nodes))
    if not is_on_loopback or cluster.is_on_drivers_machine:
        return nodes
    log.warning("The endpoint is on loopback, so all agents run on this node. endpoint.host=node spreads them.")
    return [None]


async def _start(launchers: list[NodeWorker[Launcher]]) -> None:
    await asyncio.gather(*(launcher.call(Launcher.start) for launcher in launchers))
