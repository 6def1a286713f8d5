"""One node of a Slurm job. The first starts Ray's head and trains; the others join it until it is done.

The nodes find each other by files in the job's folder, which is in the run's `logs`:

    head       written by the first node: Ray's address, then the address and the port that the node listens on
    joined-N   written by node N, once it is in Ray and has connected to that port: its own end of the connection
    stopped    the run stopped early, which the job's script reads
    done       some node has ended

Each of the others holds its connection to the first. The kernel closes it however a process ends, so the other end
knows at once, even after a SIGKILL.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from nemo_rl_mg import files
from nemo_rl_mg.commands.submit.ray_daemons import ray_node
from nemo_rl_mg.commands.submit.watchdog import POLL_SECONDS, watchdog
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import RunError, StoppedEarly
from nemo_rl_mg.trainer import train
from nemo_rl_mg.trainer.stopping import SIGNALS

JOIN_SECONDS = 600


def serve(source: str, overrides: list[str]) -> None:
    recipe = load_recipe(source, overrides)
    job_id = os.environ["SLURM_JOB_ID"]
    restart_count = os.environ.get("SLURM_RESTART_COUNT", "0")  # a requeued job keeps its id
    job_folder = Path(recipe.output.dir, "logs", f"job-{job_id}-{restart_count}")
    job_folder.mkdir(parents=True, exist_ok=True)
    node_rank = int(os.environ["SLURM_NODEID"])
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", recipe.cluster.nodes))
    own_address = _own_address(node_rank)

    for signal_number in SIGNALS:
        signal.signal(signal_number, _stop_starting)
    try:
        if node_rank == 0:
            _run_head(source, overrides, own_address, nodes, job_folder)
        else:
            # The first node's status is the job's, and a 75 from here would hide its failure.
            with suppress(StoppedEarly):
                _run_worker(own_address, node_rank, job_folder)
    finally:
        _ignore_signals()
        (job_folder / "done").touch()


def _own_address(node_rank: int) -> str:
    address = socket.gethostbyname(socket.gethostname())
    if address.startswith("127."):  # nodes that share one machine
        return f"127.0.0.{node_rank + 1}"
    return address


def _run_head(source: str, overrides: list[str], own_address: str, nodes: int, job_folder: Path) -> None:
    def all_have_joined() -> bool:
        joined = list(job_folder.glob("joined-*"))
        return len(joined) >= nodes - 1

    # The connections close before Ray's head stops, so that no node takes its going for a failure.
    with ray_node(own_address) as ray_address, ExitStack() as connections:
        # The backlog has room for every node, since none is accepted until all have connected.
        with socket.create_server((own_address, 0), backlog=nodes) as server:
            _, port = server.getsockname()
            files.write_text(job_folder / "head", f"{ray_address} {own_address} {port}")
            _wait_until(all_have_joined, job_folder)
            other_nodes = _accept_nodes(server, job_folder)
        for connection in other_nodes:
            connections.enter_context(connection)
        try:
            with watchdog(lambda: _lost_node(other_nodes)):
                train(source, [*overrides, f"cluster.address={ray_address}"])
        except StoppedEarly:
            (job_folder / "stopped").touch()
            raise
        finally:
            _ignore_signals()


def _run_worker(own_address: str, node_rank: int, job_folder: Path) -> None:
    head_file = job_folder / "head"
    _wait_until(head_file.exists, job_folder)
    ray_address, head_address, head_port = head_file.read_text().split()
    with ray_node(own_address, ray_address), socket.create_connection((head_address, int(head_port))) as connection:
        # From here on there may be a run to save, for which the first node needs this one's workers.
        _ignore_signals()
        address, port = connection.getsockname()
        files.write_text(job_folder / f"joined-{node_rank}", f"{address}:{port}")
        with suppress(ConnectionError):
            connection.recv(1)  # nothing is ever sent, so this returns when the first node ends


def _accept_nodes(server: socket.socket, job_folder: Path) -> dict[socket.socket, str]:
    """The connections that the joined files name, each with how a message names its node.

    Any other, such as a port scan's, is closed.
    """
    awaited_ranks = {}  # by address and port
    for file in job_folder.glob("joined-*"):
        awaited_ranks[file.read_text()] = file.name.removeprefix("joined-")
    server.settimeout(JOIN_SECONDS)
    accepted = {}
    while awaited_ranks:
        connection, (address, port) = server.accept()
        node_rank = awaited_ranks.pop(f"{address}:{port}", None)
        if node_rank is None:
            connection.close()
        else:
            accepted[connection] = f"Node {node_rank} of the job, at {address},"
    return accepted


def _lost_node(other_nodes: dict[socket.socket, str]) -> str | None:
    """Nothing is ever sent, so a connection that can be read has been closed."""
    poller = select.poll()  # select() can't take the descriptors of a thousand nodes
    names = {connection.fileno(): name for connection, name in other_nodes.items()}
    for descriptor in names:
        poller.register(descriptor, select.POLLIN)
    readable = poller.poll(0)
    if not readable:
        return None
    descriptor, _ = readable[0]
    return f"{names[descriptor]} has ended."


def _stop_starting(signal_number: int, frame: FrameType | None) -> None:
    """Until the nodes have joined there is nothing to save. `train` has handlers of its own."""
    _ignore_signals()
    raise StoppedEarly(f"Stopped by {signal.Signals(signal_number).name}")


def _ignore_signals() -> None:
    """Unlike a handler, this holds while Python exits. Children would inherit it, so Ray must have started first."""
    for signal_number in SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


def _wait_until(condition: Callable[[], bool], job_folder: Path) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while not condition():
        if (job_folder / "done").exists():
            raise RunError("Another node could not start Ray.")
        if time.monotonic() > deadline:
            raise RunError(f"Another node did not start Ray within {JOIN_SECONDS} s. Do all nodes see output.dir?")
        time.sleep(POLL_SECONDS)
