"""Why the reward processes are our own. Each test has one thing that `RewardPool` does, and pebble's pool does not.

Once pebble does them all, it can replace rewards/process.py.
"""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pebble
import psutil
import pytest

from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.rewards.calling import RewardInput
from nemo_rl_mg.rewards.pool import RewardPool
from tests.support.runs import wait_until

FUNCTIONS = """
import os

def own_pid(solution_str):
    return os.getpid()

def run_python(solution_str):
    exec(solution_str)
"""
# With no `if __name__ == "__main__"`, like the programs in docs/python.md.
SCRIPT_WITH_OUR_POOL = """
from pathlib import Path
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.rewards.pool import RewardPool

print("started", flush=True)
with RewardPool([Reward(function="math")], ResolvedScoring(workers=1), Path("log")):
    print(Path("log").read_text())
"""
SCRIPT_WITH_PEBBLES_POOL = """
import multiprocessing, pebble

print("started", flush=True)
with pebble.ProcessPool(1, context=multiprocessing.get_context("spawn")) as pool:
    pool.schedule(int).result(60)
"""
START_A_CHILD_AND_HANG = """
import pathlib, subprocess, time
pathlib.Path({pid_file!r}).write_text(str(subprocess.Popen(["sleep", "60"]).pid))
time.sleep(60)
"""


def our_pool(folder, function, timeout_seconds=60):
    (folder / "mine.py").write_text(FUNCTIONS)
    rewards = [Reward(function=f"{folder}/mine.py:{function}")]
    return RewardPool(rewards, ResolvedScoring(workers=1, timeout_seconds=timeout_seconds), folder / "log")


def score(pool, response=""):
    sample = RewardInput({}, "Q", None, None, response, response, np.array([4]))
    return asyncio.run(pool.score([sample]))[0]


@pytest.fixture
def pebbles_pool():
    pool = pebble.ProcessPool(1, context=multiprocessing.get_context("spawn"))
    yield pool
    pool.stop()
    pool.join()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_users_script_runs_only_once(tmp_path):
    def starts(script):
        (tmp_path / "script.py").write_text(script)
        result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
        return result.stdout.count("started"), result.returncode

    assert starts(SCRIPT_WITH_OUR_POOL) == (1, 0)
    assert starts(SCRIPT_WITH_PEBBLES_POOL) == (2, 1)


def test_a_process_that_dies_between_calls_is_replaced(tmp_path, pebbles_pool):
    with our_pool(tmp_path, "own_pid") as pool:
        first = int(score(pool).score)
        psutil.Process(first).kill()
        wait_until(lambda: not is_running(first), 10)
        second = score(pool).score
        assert second not in (None, first)

        # This one still looks alive when the request is sent, and never reads it.
        dying = psutil.Process(int(second))
        dying.suspend()
        wait_until(lambda: dying.status() == psutil.STATUS_STOPPED, 10)
        threading.Timer(0.5, dying.kill).start()
        assert score(pool).score not in (None, second)

    psutil.Process(pebbles_pool.schedule(os.getpid).result(60)).kill()
    wait_until(lambda: not pebbles_pool.active, 10)
    with pytest.raises(RuntimeError, match="Unexpected error within the Pool"):
        pebbles_pool.schedule(os.getpid)


def test_a_time_limit_ends_what_the_function_started(tmp_path, pebbles_pool):
    pid_file = tmp_path / "pid"
    code = START_A_CHILD_AND_HANG.format(pid_file=str(pid_file))

    with our_pool(tmp_path, "run_python", timeout_seconds=2) as pool:
        assert "timeout_seconds" in score(pool, code).failure
        wait_until(lambda: not is_running(int(pid_file.read_text())), 10)

    with pytest.raises(TimeoutError):
        pebbles_pool.schedule(exec, [code], timeout=2).result()
    orphan = int(pid_file.read_text())
    assert is_running(orphan)
    psutil.Process(orphan).kill()
