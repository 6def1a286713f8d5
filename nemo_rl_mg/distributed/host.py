"""The Ray actor that every worker lives in."""

import faulthandler
import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv

from nemo_rl_mg.compat.ray_loopback import REAL_HOME
from nemo_rl_mg.processes import die_with_parent, reuse_freed_memory

# A unix socket's path has at most 107 bytes. vLLM adds 37 to TMPDIR, torch 34 and multiprocessing 32.
LONGEST_TMPDIR_BYTES = 107 - 37


def read_pulse(actor: Any) -> bytes | None:
    """It changes every second, for as long as the actor's process runs."""
    return internal_kv._internal_kv_get(f"pulse {actor._actor_id.hex()}")


def _beat(actor_id: str) -> None:
    for count in itertools.count():
        internal_kv._internal_kv_put(f"pulse {actor_id}", str(count))
        time.sleep(1)


def _shorten_tmpdir() -> None:
    """Name a long TMPDIR by a link in Ray's folder, which is short. The files stay on the disk that the site chose."""
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) > LONGEST_TMPDIR_BYTES:
        link = Path(tempfile.mkdtemp(dir=ray.get_runtime_context().get_temp_dir()), "tmp")
        link.symlink_to(folder)
        os.environ["TMPDIR"] = tempfile.tempdir = str(link)


class Host:
    def __init__(self, environment: dict[str, str], log: Path, key: bytes, threads: int) -> None:
        """Runs before anything imports torch, which reads some of the environment only once."""
        die_with_parent()
        reuse_freed_memory()
        os.environ.update(environment, OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
        _shorten_tmpdir()
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a new large tensor takes far fewer page faults
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # an idle thread soon leaves its core to the other processes
        multiprocessing.current_process().authkey = key  # lets the run's processes open each other's shared memory
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        faulthandler.enable()
        print(f"Process {os.getpid()} on {os.uname().nodename} at {ray.util.get_node_ip_address()}", flush=True)
        threading.Thread(target=_beat, args=[ray.get_runtime_context().get_actor_id()], daemon=True).start()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception:
            traceback.print_exc()
            raise

    def start(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.worker = self.run(make, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.run(getattr(self.worker, method), *arguments)
