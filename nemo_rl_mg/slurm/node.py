"""One node of a Slurm job. The first starts Ray's head and trains; the others join it until it is done."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.trainer import train

JOIN_SECONDS = 600


def serve(source: str, overrides: list[str]) -> None:
    recipe = load_recipe(source, overrides)
    # The nodes leave each other notes in the run directory.
    notes = Path(
        recipe.output.dir, "logs", f"job-{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    )
    notes.mkdir(parents=True, exist_ok=True)
    number, own_address = int(os.environ["SLURM_NODEID"]), socket.gethostbyname(socket.gethostname())
    if own_address.startswith("127."):  # nodes that share one machine
        own_address = f"127.0.0.{number + 1}"
    try:
        if number:
            _wait_until((notes / "head").exists, notes)
            with ray_node(own_address, (notes / "head").read_text()):
                (notes / f"joined-{number}").touch()
                while not (notes / "done").exists():
                    time.sleep(1)
        else:
            with ray_node(own_address) as head:
                files.write_text(notes / "head", head)
                _wait_until(lambda: len(list(notes.glob("joined-*"))) >= recipe.cluster.nodes - 1, notes)
                train(source, [*overrides, f"cluster.address={head}"])
    finally:
        (notes / "done").touch()


@contextmanager
def ray_node(own_address: str, head: str | None = None) -> Iterator[str]:
    """Gives the head's address. Without one, this node is the head. Every port is left to the kernel."""
    with ray_reaper.scratch_folder() as scratch:
        role = [f"--address={head}"] if head else ["--head", "--port=0", "--include-dashboard=false"]
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, *ports, "--num-cpus=1"]
        command += [f"--node-ip-address={own_address}", f"--temp-dir={scratch}"]
        environment = os.environ | ray_loopback.daemon_environment(scratch)
        environment |= ray_loopback.LOOPBACK if own_address == "127.0.0.1" else {}
        with (scratch / "start.log").open("w") as log:
            if subprocess.run(command, env=environment, stdout=log, stderr=log, check=False).returncode:
                raise RunError(f"Ray did not start:\n{(scratch / 'start.log').read_text()[-2000:]}")
        yield head or (scratch / "ray_current_cluster").read_text().strip()


def _wait_until(condition: Callable[[], bool], notes: Path) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while not condition():
        if (notes / "done").exists():
            raise RunError("Another node could not start Ray.")
        if time.monotonic() > deadline:
            raise RunError(f"Another node did not start Ray within {JOIN_SECONDS} s. Do all nodes see output.dir?")
        time.sleep(0.2)
