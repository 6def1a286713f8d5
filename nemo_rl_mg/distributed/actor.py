"""The Ray actor that workers live in. `workers` is the driver's side of it."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from nemo_rl_mg.compat.ray_loopback import REAL_HOME
from nemo_rl_mg.distributed.heartbeat import Deadlines, HeartbeatThread
from nemo_rl_mg.processes import die_with_parent, reuse_freed_memory
from nemo_rl_mg.progress import mark_progress

# A unix socket's path has at most 107 bytes. vLLM adds 37 to TMPDIR, torch 34 and multiprocessing 32.
LONGEST_TMPDIR_BYTES = 107 - 37


class WorkerActor:
    """Holds workers by name: a rank of a model, and its end of the weight sync. They share one thread."""

    def __init__(self, environment: dict[str, str], log: Path, key: bytes, deadlines: Deadlines) -> None:
        """Runs before anything imports torch, which reads some of the environment only once."""
        die_with_parent()
        reuse_freed_memory()
        set_environment(environment)
        multiprocessing.current_process().authkey = key  # lets the run's processes open each other's shared memory
        _send_output_to(log)
        print(f"Process {os.getpid()} on {os.uname().nodename} at {ray.util.get_node_ip_address()}", flush=True)
        self._workers: dict[str, Any] = {}
        self._heartbeat = HeartbeatThread(ray.get_runtime_context().get_actor_id(), deadlines)
        self._heartbeat.start()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        mark_progress()
        self._heartbeat.working_thread = threading.get_ident()
        try:
            return function(*arguments)
        except Exception:
            traceback.print_exc()
            raise
        finally:
            self._heartbeat.working_thread = None

    def start(self, name: str, make: Callable[[int], Any], rank: int) -> None:
        self._workers[name] = self.run(make, rank)

    def attach(self, name: str, make: Callable[[Any, int], Any], beside: str, rank: int) -> None:
        self._workers[name] = self.run(make, self._workers[beside], rank)

    def call(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.run(method, self._workers[name], *arguments)

    def call_aside(self, name: str, method: Callable[[Any], Any]) -> Any:
        """On a side thread, where it may wait for as long as it likes."""
        return method(self._workers[name])


def set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    _shorten_tmpdir()
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a new large tensor takes far fewer page faults
    # Beside a busy process, two of our threads share a core. One that spins then holds up the one that it waits for,
    # in every operator: with 10,000 spins, decoding takes six times as long as alone, and with 300, twice.
    os.environ.setdefault("GOMP_SPINCOUNT", "300")


def _shorten_tmpdir() -> None:
    """Name a long TMPDIR by a link in Ray's folder, which is short. The files stay on the disk that the site chose."""
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) > LONGEST_TMPDIR_BYTES:
        link = Path(tempfile.mkdtemp(dir=ray.get_runtime_context().get_temp_dir()), "tmp")
        link.symlink_to(folder)
        os.environ["TMPDIR"] = tempfile.tempdir = str(link)


def _send_output_to(log: Path) -> None:
    """By descriptor, so that what C code prints goes there too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.enable()
