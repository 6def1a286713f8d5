"""Scores samples in worker processes, which can be ended whatever a reward function does."""

import asyncio
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.calling import Outcome, RewardInput

IMPORT_SECONDS = 600


class _Process:
    """Starts when it is first needed, and again after a failure."""

    def __init__(self, rewards: list[Reward], log: Path) -> None:
        self._rewards, self._log = rewards, log
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> list[bool]:
        """Whether each function takes lists."""
        self._connection, theirs = Pipe()
        command = [sys.executable, "-u", "-m", "nemo_rl_mg.rewards.worker", str(theirs.fileno())]
        with self._log.open("ab") as log, theirs:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **streams)
        try:
            answer = self._ask(self._rewards, IMPORT_SECONDS)
        except (EOFError, OSError):
            answer = InputError(f"reward: its process ended or hung while importing it. See {self._log}")
        if isinstance(answer, InputError):
            self.kill()
            raise answer
        return list(answer)

    def call(self, index: int, cases: list[RewardInput], seconds: float) -> list[Outcome]:
        if self._process is None or self._process.poll() is not None:
            self.start()
        try:
            return list(self._ask((index, cases), seconds))
        except TimeoutError:
            failure = f"It took more than scoring.timeout_seconds, {seconds:g}."
        except (EOFError, OSError):
            failure = f"Its process ended. See {self._log}"
        self.kill()
        return [Outcome(failure=failure)] * len(cases)

    def kill(self) -> None:
        """With whatever the function has started."""
        if process := self._process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._process = None

    def _ask(self, question: Any, seconds: float) -> Any:
        self._connection.send(question)
        if not self._connection.poll(seconds):
            raise TimeoutError
        return self._connection.recv()


class RewardPool:
    def __init__(self, rewards: list[Reward], scoring: ResolvedScoring, log: Path) -> None:
        self._rewards, self._seconds = rewards, scoring.timeout_seconds
        self._names = [reward.name or reward.function.rpartition(":")[2] for reward in self._rewards]
        if repeated := {name for name in self._names if self._names.count(name) > 1}:
            raise InputError(f"reward: two are called {min(repeated)}. Give each a name.")
        count = scoring.workers
        self._processes = [_Process(self._rewards, log) for _ in range(count)]
        self._takes_lists = self._processes[0].start()
        self._idle: queue.LifoQueue[_Process] = queue.LifoQueue()
        for process in reversed(self._processes):
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()

    async def score(self, cases: list[RewardInput]) -> list[Outcome]:
        """Of one prompt's samples: the weighted sum, with each function's own score among the metrics."""
        source = cases[0].source
        chosen = [index for index, reward in enumerate(self._rewards) if not reward.sources or source in reward.sources]
        if self._rewards and not chosen:
            raise InputError(f"reward: none has the data source {source} among its sources.")
        results = await asyncio.gather(*(self._apply(index, cases) for index in chosen))
        return [self._combine(dict(zip(chosen, (r[at] for r in results), strict=True))) for at in range(len(cases))]

    async def _apply(self, index: int, cases: list[RewardInput]) -> list[Outcome]:
        if self._takes_lists[index] or len(cases) == 1:
            outcomes = await asyncio.wrap_future(self._threads.submit(self._call, index, cases))
            if len(cases) == 1 or not all(outcome.failure for outcome in outcomes):
                return outcomes
        # One at a time, so that a sample which breaks the function takes no other with it.
        return [outcome for (outcome,) in await asyncio.gather(*(self._apply(index, [case]) for case in cases))]

    def _call(self, index: int, cases: list[RewardInput]) -> list[Outcome]:
        process = self._idle.get()
        try:
            return process.call(index, cases, self._seconds)
        finally:
            self._idle.put(process)

    def _combine(self, outcomes: dict[int, Outcome]) -> Outcome:
        terms, metrics = [], dict[str, float]()
        for index, outcome in outcomes.items():
            name = self._names[index]
            if outcome.failure:
                return Outcome(failure=f"The reward {name} failed. {outcome.failure}")
            if outcome.score is not None:
                terms.append(self._rewards[index].weight * outcome.score)
                metrics |= {name: outcome.score} | {f"{name}/{key}": value for key, value in outcome.metrics.items()}
        return Outcome(sum(terms) if terms else None, metrics)
