"""One episode's keeper: the parent of its agent, which reports how that ended and leaves no process of it behind.

Its socket brings the job and takes the result. If the other end closes first, for whatever reason, the agent is killed.
"""

import json
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from nemo_rl_mg.processes import adopt_orphans, die_with_parent, unblock_signals
from nemo_rl_mg.rollout.agents import program
from nemo_rl_mg.rollout.agents.jobs import Job, Result

QUOTED_BYTES = 4000  # of the end of a failed agent's output
LARGEST_REWARD_BYTES = 1 << 20


def keep(connection: socket.socket, functions: dict[str, program.AgentFunction]) -> None:
    os.setsid()
    adopt_orphans()
    with connection.makefile("rb") as stream:
        job: Job = pickle.load(stream)
    with tempfile.TemporaryDirectory(prefix="episode", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        agent = os.fork()
        if agent == 0:
            connection.close()
            _be_the_agent(job, functions, folder)
        threading.Thread(target=_kill_on_hang_up, args=(connection, agent), daemon=True).start()
        status = _wait_for(agent)
        _kill_descendants()
        result = _result(job, status, folder)
        _copy_to_log(job, folder / "output")
    with suppress(OSError):  # nobody is waiting any more
        connection.sendall(pickle.dumps(result))


def _be_the_agent(job: Job, functions: dict[str, program.AgentFunction], folder: Path) -> NoReturn:
    status = 1
    try:
        die_with_parent()
        unblock_signals()
        os.setpgid(0, 0)  # so that a signal to its own group spares the keeper
        with (folder / "output").open("ab") as output:
            os.dup2(output.fileno(), sys.stdout.fileno())
            os.dup2(output.fileno(), sys.stderr.fileno())
        if job.function is None:
            program.become_command(job, folder / "episode.json", folder / "reward.json")
        program.call_function(functions[job.function], job, folder / "reward.json")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # without waiting for its threads, or running the keeper's clean-up


def _kill_on_hang_up(connection: socket.socket, agent: int) -> None:
    with suppress(OSError):
        connection.recv(1)
    with suppress(ProcessLookupError):
        os.kill(agent, signal.SIGKILL)


def _wait_for(agent: int) -> int:
    """Its exit status, or minus the signal that ended it. Adopted orphans are reaped meanwhile."""
    while True:
        process, status = os.wait()
        if process == agent:
            return os.waitstatus_to_exitcode(status)


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # there are none left. Usually the first line finds that, and nothing is listed.
        while True:
            reaped, _ = os.waitpid(-1, os.WNOHANG)
            if reaped:
                continue
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


def _result(job: Job, status: int, folder: Path) -> Result:
    reward_file = folder / "reward.json"
    if status != 0:
        ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return Result(failure=f"It {ending}. {_end_of(folder / 'output')}".strip())
    if not reward_file.exists():
        return Result(failure="It exited without returning.") if job.function else Result()
    if reward_file.stat().st_size > LARGEST_REWARD_BYTES:
        return Result(failure=f"Its reward takes more than {LARGEST_REWARD_BYTES:,} bytes of JSON.")
    try:
        return Result(json.loads(reward_file.read_bytes()))
    except (ValueError, RecursionError):
        return Result(failure=f"Its reward file is not JSON: {_end_of(reward_file)!r:.200}")


def _end_of(file: Path) -> str:
    if not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - QUOTED_BYTES))
        return stream.read().decode(errors="replace").strip()


def _copy_to_log(job: Job, output: Path) -> None:
    """At the end, so that episodes don't interleave. The keeper's own output is the node's log."""
    if output.exists() and output.stat().st_size > 0:
        print(f"--- {job.label}")
        with output.open("rb") as stream:
            shutil.copyfileobj(stream, sys.stdout.buffer)
