"""1,000 calls of a judge that waits for 1 s, as an async reward. Run: python -m benchmarks.judges"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.config.schema import Reward
from nemo_rl_mg.rewards.calling import RewardInput
from nemo_rl_mg.rewards.pool import RewardPool

GROUP = 8
JUDGES = """
import asyncio, time

async def waits(solution_str):
    await asyncio.sleep(1)
    return 1

def blocks(solution_str):
    time.sleep(1)
    return 1
"""


def seconds_to_score(folder, function, calls):
    group = [RewardInput({}, "Q", None, None, "A", "A", np.array([4]))] * GROUP

    async def score_all(pool):
        return await asyncio.gather(*(pool.score(group) for _ in range(calls // GROUP)))

    rewards = [Reward(function=f"{folder}/judges.py:{function}")]
    with RewardPool(rewards, ResolvedScoring(workers=4), folder / "log") as pool:
        started = time.monotonic()
        groups = asyncio.run(score_all(pool))
        assert [outcome.score for outcomes in groups for outcome in outcomes] == [1] * calls
        return time.monotonic() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "judges.py").write_text(JUDGES)
        print("| Judge | Calls | Seconds | Calls a second |\n|---|---|---|---|")
        for name, function, calls in (("Plain, on 4 workers", "blocks", 40), ("Async", "waits", 1000)):
            seconds = seconds_to_score(Path(scratch), function, calls)
            print(f"| {name} | {calls:,} | {seconds:.1f} | {calls / seconds:.0f} |", flush=True)
