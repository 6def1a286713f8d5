"""The process that builds models on the meta device, as the driver sees it."""

import atexit
import os
import subprocess
import sys
import tempfile
import threading
from multiprocessing import Pipe
from typing import NamedTuple

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.models.families import Config
from nemo_rl_mg.resolve.memory.architecture import Architecture

IDLE_SECONDS = 120
LOG_LINES = 10  # that an error quotes


class Request(NamedTuple):
    config: Config  # all of config.json, with the recipe's changes
    has_mtp: bool
    needs_transformer_engine: bool


class _Process:
    def __init__(self, with_transformer_engine: bool) -> None:
        self.has_transformer_engine = with_transformer_engine
        layer_spec = "transformer_engine" if with_transformer_engine else "portable"
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, worker_end = Pipe()
        # Our copy of the worker's end is closed, or its death would not show as the end of the stream.
        with worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", str(worker_end.fileno()), layer_spec],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[worker_end.fileno()],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},  # it must take no memory on a real GPU
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request) -> Architecture | Exception:
        try:
            self._connection.send(request)
            reply: Architecture | Exception = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            last_lines = "".join(self._log.readlines()[-LOG_LINES:])
            return RunError(f"The process that builds the model for a plan ended with status {status}:\n{last_lines}")
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _Builder:
    """Its process takes seconds to start, so it stays for a while, in case there is another model to build."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._timer: threading.Timer | None = None
        atexit.register(self._end_process)

    def build(self, request: Request) -> Architecture:
        with self._lock:
            try:
                reply = self._process_for(request).ask(request)
            except BaseException:  # after an interrupt, its reply would be taken for the next request's
                self._end_process()
                raise
            self._end_when_idle()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _process_for(self, request: Request) -> _Process:
        """Megatron looks for Transformer Engine only when it is imported."""
        process = self._process
        if process and process.is_alive() and process.has_transformer_engine == request.needs_transformer_engine:
            return process
        self._end_process()
        self._process = _Process(request.needs_transformer_engine)
        return self._process

    def _end_when_idle(self) -> None:
        def end() -> None:
            with self._lock:
                if self._timer is threading.current_thread():  # or a request came while this waited for the lock
                    self._end_process()

        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(IDLE_SECONDS, end)
        self._timer.daemon = True
        self._timer.start()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()


BUILDER = _Builder()
