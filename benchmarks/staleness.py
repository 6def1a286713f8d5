"""Steps an hour at a staleness of 0 and of 1, with long-tailed episodes in a slow environment.

Run: python -m benchmarks.staleness
"""

import asyncio
import random
import tempfile
import zlib
from pathlib import Path

from nemo_rl_mg import Feedback

STEPS = 16


class Slow:
    """Each call waits for a log-normal time with a median of 0.2 s, and another turn follows half of them."""

    def reset(self, row, messages):
        return messages

    async def step(self, reply):
        chance = random.Random(zlib.crc32(reply.text.encode()))
        await asyncio.sleep(min(0.2 * chance.lognormvariate(0, 1), 4))
        return Feedback([{"role": "user", "content": "More"}] * (chance.random() < 0.5))


if __name__ == "__main__":
    from tests.support import runs
    from tests.support.models import save_model

    with tempfile.TemporaryDirectory() as scratch:
        model, rates = save_model(Path(scratch, "model"), "qwen3", eos_token_id=tuple(range(2, 13))), []
        for staleness in (0, 1):
            sections = {
                "cluster": {"devices_per_node": 2},
                "generation": {"dedicated_devices": 1, "max_new_tokens": 96},
                "environment": {"name": f"{__file__}:Slow"},
                "optimizer": {"lr": 1e-5},  # so that the episodes' lengths stay the same
                "train": {"max_staleness": staleness, "steps": STEPS},
            }
            steps = runs.train(
                runs.write_recipe(Path(scratch, str(staleness)), model, **sections), "data.validation=null"
            )
            rates.append(3600 * STEPS / sum(row["timing/train/total_step_time"] for row in steps))
            abandoned = sum(row["train/abandoned_groups"] for row in steps)
            print(f"Staleness {staleness}: {rates[-1]:.0f} steps an hour, {abandoned:.0f} groups given up", flush=True)
        print(f"{rates[1] / rates[0]:.2f} times as many")
