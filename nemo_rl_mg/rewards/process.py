"""The driver's handle on one reward process, which can be ended whatever a reward function does.

pebble's `ProcessPool` is not used, for three faults that tests/rewards/test_reward_processes.py shows:

- A spawned worker runs the user's script again, unless that has a `__main__` guard. To fork is no way out, since the
  driver has threads.
- A worker that dies between calls breaks the whole pool.
- A time limit ends the worker, but not the processes that the function started.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.calling import Outcome, RewardInput, Signature

IMPORT_SECONDS = 600


def timed_out(timeout_seconds: float, samples: int) -> list[Outcome]:
    return [Outcome(failure=f"It took more than scoring.timeout_seconds, {timeout_seconds:g}.")] * samples


class RewardProcess:
    """Starts when it is first needed, and again after a failure. worker.py is the other end."""

    def __init__(self, rewards: list[Reward], log: Path, is_concurrent: bool = False) -> None:
        self._flags = ["--concurrent"] if is_concurrent else []
        self._rewards = rewards
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> list[Signature]:
        self._launch()
        reply: list[Signature] | InputError
        try:
            self.connection.send(self._rewards)
            self._wait_for_reply(IMPORT_SECONDS)
            reply = self.connection.recv()
        except (TimeoutError, EOFError, OSError):
            reply = InputError(f"reward: its process ended or hung while importing it. See {self._log}")
        if isinstance(reply, InputError):
            self.kill()
            raise reply
        return reply

    def call(self, reward_index: int, inputs: list[RewardInput], timeout_seconds: float) -> list[Outcome]:
        try:
            try:
                return self._request(reward_index, inputs, timeout_seconds)
            except ConnectionError:
                # The process ended with the request unread, so these samples are not to blame.
                # One that ends inside the function gives EOFError.
                self.kill()
                return self._request(reward_index, inputs, timeout_seconds)
        except TimeoutError:
            outcomes = timed_out(timeout_seconds, len(inputs))
        except (EOFError, OSError):
            outcomes = [Outcome(failure=f"Its process ended. See {self._log}")] * len(inputs)
        self.kill()
        return outcomes

    def kill(self) -> None:
        """With whatever the function has started."""
        process = self._process  # read once, since another thread may be killing it too
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._process = None

    def _request(self, reward_index: int, inputs: list[RewardInput], timeout_seconds: float) -> list[Outcome]:
        if self._process is None or self._process.poll() is not None:
            self.start()
        self.connection.send((reward_index, inputs))
        self._wait_for_reply(timeout_seconds)
        return self.connection.recv()

    def _launch(self) -> None:
        self.connection, worker_end = Pipe()
        # Our copy of the worker's end is closed, or its death would not show as the end of the stream.
        with self._log.open("ab") as log, worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "nemo_rl_mg.rewards.worker", str(worker_end.fileno()), *self._flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[worker_end.fileno()],
                start_new_session=True,  # a process group of its own, for `kill`
            )

    def _wait_for_reply(self, seconds: float) -> None:
        if not self.connection.poll(seconds):
            raise TimeoutError
