"""One node of a Slurm job. The first starts Ray's head and trains; the others join it until it is done.

The nodes find each other by notes in the run directory. Each of the others then holds a connection to the first. The
kernel closes it however a process ends, so the other end knows at once, even after a SIGKILL.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from nemo_rl_mg import files
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import RunError, StoppedEarly
from nemo_rl_mg.trainer import train
from nemo_rl_mg.trainer.stopping import SIGNALS

JOIN_SECONDS = 600
POLL_SECONDS = 0.2
RAY_DAEMONS = ("raylet", "gcs_server")


def serve(source: str, overrides: list[str]) -> None:
    recipe = load_recipe(source, overrides)
    job = f"job-{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    notes = Path(recipe.output.dir, "logs", job)
    notes.mkdir(parents=True, exist_ok=True)
    number = int(os.environ["SLURM_NODEID"])
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", recipe.cluster.nodes))
    own_address = socket.gethostbyname(socket.gethostname())
    if own_address.startswith("127."):  # nodes that share one machine
        own_address = f"127.0.0.{number + 1}"
    for signal_number in SIGNALS:
        signal.signal(signal_number, _stop_starting)
    try:
        if number == 0:
            _lead(source, overrides, own_address, nodes, notes)
        else:
            # The first node's status is the job's, and a 75 from here would hide its failure.
            with suppress(StoppedEarly):
                _follow(own_address, number, notes)
    finally:
        _ignore_signals()
        (notes / "done").touch()


def _lead(source: str, overrides: list[str], own_address: str, nodes: int, notes: Path) -> None:
    # The connections close before Ray's head stops, so that no node takes its going for a failure.
    with ray_node(own_address) as head, ExitStack() as connections:
        with socket.create_server((own_address, 0), backlog=nodes) as server:
            files.write_text(notes / "head", f"{head} {own_address} {server.getsockname()[1]}")
            _wait_until(lambda: len(list(notes.glob("joined-*"))) >= nodes - 1, notes)
            others = _accept_nodes(server, notes)
        for connection in others:
            connections.enter_context(connection)
        try:
            with _exiting_on(lambda: _lost_node(others)):
                train(source, [*overrides, f"cluster.address={head}"])
        except StoppedEarly:
            (notes / "stopped").touch()  # for the job's script
            raise
        finally:
            _ignore_signals()


def _follow(own_address: str, number: int, notes: Path) -> None:
    _wait_until((notes / "head").exists, notes)
    head, first_address, port = (notes / "head").read_text().split()
    with ray_node(own_address, head), socket.create_connection((first_address, int(port))) as connection:
        # From here on there may be a run to save, for which the first node needs this one's workers.
        _ignore_signals()
        files.write_text(notes / f"joined-{number}", "{}:{}".format(*connection.getsockname()))
        with suppress(ConnectionError):
            connection.recv(1)  # nothing is ever sent, so this returns when the first node ends


def _accept_nodes(server: socket.socket, notes: Path) -> dict[socket.socket, str]:
    """The connections that the notes name, each with its node's number. Any other, such as a port scan's, is closed."""
    expected = {note.read_text(): note.name.removeprefix("joined-") for note in notes.glob("joined-*")}
    server.settimeout(JOIN_SECONDS)
    accepted = {}
    while expected:
        connection, (address, port) = server.accept()
        if number := expected.pop(f"{address}:{port}", None):
            accepted[connection] = f"Node {number} of the job, at {address},"
        else:
            connection.close()
    return accepted


def _lost_node(others: dict[socket.socket, str]) -> str | None:
    poller = select.poll()  # select() can't take the descriptors of a thousand nodes
    names = {connection.fileno(): name for connection, name in others.items()}
    for descriptor in names:
        poller.register(descriptor, select.POLLIN)
    for descriptor, _ in poller.poll(0):
        return f"{names[descriptor]} has ended."
    return None


@contextmanager
def ray_node(own_address: str, head: str | None = None) -> Iterator[str]:
    """Gives the head's address. Without one, this node is the head. If its Ray dies, this process exits.

    Every port is left to the kernel.
    """
    with ray_reaper.scratch_folder() as scratch:
        role = [f"--address={head}"] if head else ["--head", "--port=0", "--include-dashboard=false"]
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, *ports, "--num-cpus=1"]
        command += [f"--node-ip-address={own_address}", f"--temp-dir={scratch}"]
        environment = os.environ | ray_loopback.daemon_environment(scratch)
        environment |= ray_loopback.LOOPBACK if own_address == "127.0.0.1" else {}
        with (scratch / "start.log").open("w") as log:
            # In a session of its own, since Slurm's proctrack/pgid signals our whole process group.
            started = subprocess.run(
                command, env=environment, stdout=log, stderr=log, start_new_session=True, check=False
            )
        daemons = _ray_daemons(scratch)
        if started.returncode or "raylet" not in daemons:
            raise RunError(f"Ray did not start:\n{(scratch / 'start.log').read_text()[-2000:]}")
        with _exiting_on(lambda: _dead_daemon(daemons)):
            yield head or (scratch / "ray_current_cluster").read_text().strip()


def _ray_daemons(scratch: Path) -> dict[str, psutil.Process]:
    """By name. They are not our children, since `ray start` has left them behind."""
    daemons = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() in RAY_DAEMONS and f"{scratch}/" in " ".join(process.cmdline()):
                daemons[process.name()] = process
    return daemons


def _dead_daemon(daemons: dict[str, psutil.Process]) -> str | None:
    for name, process in daemons.items():
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                continue
        return f"Ray's {name} on {socket.gethostname()} has died."
    return None


@contextmanager
def _exiting_on(find_failure: Callable[[], str | None]) -> Iterator[None]:
    """Meanwhile, a thread ends the process with status 1 as soon as `find_failure` gives a message.

    It raises nothing, because the main thread may be in a call to Ray that waits for what has died. No save can finish
    without every node, and Ray's reaper clears up after us.
    """
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            if failure := find_failure():
                print(f"Error: {failure}", file=sys.stderr, flush=True)
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _stop_starting(signal_number: int, frame: object) -> None:
    """Until the nodes have joined there is nothing to save. `train` has handlers of its own."""
    _ignore_signals()
    raise StoppedEarly(f"Stopped by {signal.Signals(signal_number).name}")


def _ignore_signals() -> None:
    """Unlike a handler, this holds while Python exits. Children would inherit it, so Ray must have started first."""
    for signal_number in SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


def _wait_until(condition: Callable[[], bool], notes: Path) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while not condition():
        if (notes / "done").exists():
            raise RunError("Another node could not start Ray.")
        if time.monotonic() > deadline:
            raise RunError(f"Another node did not start Ray within {JOIN_SECONDS} s. Do all nodes see output.dir?")
        time.sleep(POLL_SECONDS)
