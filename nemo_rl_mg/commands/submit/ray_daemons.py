"""Ray's own processes on one node of a job."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from nemo_rl_mg.commands.submit.watchdog import watchdog
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.processes import job_signals_blocked

RAY_DAEMONS = ("raylet", "gcs_server")
SHOWN_LOG_CHARACTERS = 2000


@contextmanager
def ray_node(own_address: str, head: str | None = None) -> Iterator[str]:
    """Gives the head's address. Without one, this node is the head. If its Ray dies, this process exits."""
    with ray_reaper.scratch_folder() as scratch:
        environment = os.environ | ray_loopback.daemon_environment(scratch)
        if own_address == "127.0.0.1":
            environment |= ray_loopback.LOOPBACK
        command = _start_command(own_address, head, scratch)
        log_file = scratch / "start.log"
        status = _run_start(command, environment, log_file)
        daemons = _find_daemons(scratch)
        if status != 0 or "raylet" not in daemons:
            raise RunError(f"Ray did not start:\n{log_file.read_text()[-SHOWN_LOG_CHARACTERS:]}")
        with watchdog(lambda: _dead_daemon(daemons)):
            yield head or (scratch / "ray_current_cluster").read_text().strip()


def _start_command(own_address: str, head: str | None, scratch: Path) -> list[str]:
    """Every port is left to the kernel."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start"]
    if head:
        command += [f"--address={head}"]
    else:
        command += ["--head", "--port=0", "--include-dashboard=false"]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    command += ["--num-cpus=1", f"--node-ip-address={own_address}", f"--temp-dir={scratch}"]
    return command


def _run_start(command: list[str], environment: dict[str, str], log_file: Path) -> int:
    """Gives its exit status. A signal must end the wait: `ray start` looks for minutes for a head that has gone."""
    with log_file.open("w") as log, ExitStack() as clean_up:
        with job_signals_blocked():
            # In a session of its own, since Slurm's proctrack/pgid signals our whole process group.
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            # Set up inside the block, since a signal that came meanwhile is raised as the block ends.
            clean_up.enter_context(process)
            clean_up.callback(process.kill)
        return process.wait()


def _find_daemons(scratch: Path) -> dict[str, psutil.Process]:
    """By name. They are not our children, since `ray start` has left them behind."""
    daemons = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it may end while we look
            if process.name() not in RAY_DAEMONS:
                continue
            is_ours = f"{scratch}/" in " ".join(process.cmdline())
            if is_ours:
                daemons[process.name()] = process
    return daemons


def _dead_daemon(daemons: dict[str, psutil.Process]) -> str | None:
    for name, process in daemons.items():
        if not _is_alive(process):
            return f"Ray's {name} on {socket.gethostname()} has died."
    return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
