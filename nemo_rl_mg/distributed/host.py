"""The Ray actor that every worker lives in."""

import faulthandler
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Host:
    def __init__(self, environment: dict[str, str], log: Path, key: bytes, threads: int) -> None:
        """Runs before anything imports torch, which reads some of the environment only once."""
        os.environ.update(environment, OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
        multiprocessing.current_process().authkey = key  # lets the run's processes open each other's shared memory
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        faulthandler.enable()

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
