"""Starts the episodes of one node. It knows nothing of Ray.

launcher ── fork server ─┬─ keeper ── agent ── whatever that starts
                         └─ keeper ── agent
"""

import asyncio
import os
import pickle
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.processes import allow_many_files
from nemo_rl_mg.rollout.agents.jobs import Job, Result

IMPORT_SECONDS = 600


class Launcher:
    def __init__(self, functions: list[tuple[str, dict[str, Any]]], commands: list[list[str]], log: Path) -> None:
        """Each function comes with its options."""
        allow_many_files()
        self._functions = functions
        self._commands = commands
        self._log = log
        self._server: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        # So that `python` in a command is the one that has the clients, whether or not it was activated.
        self._path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])

    async def start(self) -> None:
        """Unless the fork server is running. Raises InputError for an agent that can't work."""
        async with self._starting:
            if self._server is None or self._server.poll() is not None:
                await asyncio.to_thread(self._start_server)

    def close(self) -> None:
        if self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()
        self._server = None

    async def run(self, job: Job) -> Result:
        """Cancelling this kills the episode's processes."""
        await self.start()
        own_end, keepers_end = socket.socketpair()
        with own_end:
            with keepers_end, suppress(ConnectionError):  # the server has just died, which the read below will show
                socket.send_fds(self._control, [b"."], [keepers_end.fileno()])
            reader, writer = await asyncio.open_unix_connection(sock=own_end)
            try:
                writer.write(pickle.dumps(job))
                result: Result = pickle.loads(await reader.read())
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                result = Result(failure=f"Its processes were killed. See {self._log}")
            finally:
                writer.transport.abort()
        return result

    def _start_server(self) -> None:
        self.close()
        for command in self._commands:
            if not shutil.which(command[0], path=self._path):
                raise InputError(f"agent.command: {socket.gethostname()} has no program {command[0]} that can be run.")
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._control, servers_end = socket.socketpair()
        with self._log.open("ab") as log, servers_end:
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-m", "nemo_rl_mg.rollout.agents.fork_server", str(servers_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PATH": self._path},
                pass_fds=[servers_end.fileno()],
                start_new_session=True,  # or Ctrl-C would reach the agents, while the run means to end its step
            )
        error: InputError | None
        try:
            self._control.sendall(pickle.dumps(self._functions))
            self._control.settimeout(IMPORT_SECONDS)
            with self._control.makefile("rb") as stream:
                error = pickle.load(stream)
            self._control.settimeout(None)
        except (EOFError, OSError):
            error = InputError(f"agent.name: its process ended or hung while importing it. See {self._log}")
        if error:
            self.close()
            raise error
