"""The driver's own work on a large synthetic step, for 64 ranks. Run: python -m benchmarks.driver"""

import time

import ray
import torch

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.models.shape import Shape
from nemo_rl_mg.policy import microbatch

TOKENS, PROMPT, GROUP = 4096, 512, 16
SETTINGS = {"packing": True, "share_prompts": True, "tokens_per_microbatch": 8192}
RECIPE = load_recipe({"model": {"name": "a/b"}, "cluster": {"devices_per_node": 64}, "train": SETTINGS})


def synthetic(samples):
    tokens = torch.randint(150_000, (samples // GROUP, 1, TOKENS), dtype=torch.int32).repeat(1, GROUP, 1).flatten()
    batch = Batch(
        tokens,
        (torch.arange(TOKENS) >= PROMPT).repeat(samples),
        torch.full((samples,), TOKENS),
        torch.arange(samples) // GROUP,
    )
    responses = samples * (TOKENS - PROMPT)
    fields = {"generator_logprobs": -torch.rand(responses), "lags": torch.zeros(responses, dtype=torch.int32)}
    return Batch(
        *(getattr(batch, name) for name in ("tokens", "is_response", "lengths", "groups")),
        fields,
        {"rewards": torch.rand(samples)},
    )


def phases(samples):
    batch, clock = synthetic(samples), [time.perf_counter()]
    (batch,) = minibatches(with_advantages(batch, RECIPE), RECIPE)
    clock.append(time.perf_counter())
    plan = microbatch.plan(batch, RECIPE, Shape(48, 2048, 151936, TOKENS))
    clock.append(time.perf_counter())
    stored = [ray.put([batch.select(torch.tensor(bin_, dtype=torch.long)) for bin_ in shard]) for shard in plan]
    assert len(stored) == 64
    return torch.tensor([*clock, time.perf_counter()], dtype=torch.float64).diff()


if __name__ == "__main__":
    with ray_reaper.scratch_folder() as scratch:
        ray_loopback.start(scratch, num_cpus=0, logging_level="error")
        print("| Samples | Advantages | Packing | Dispatch | Seconds in all |\n|---|---|---|---|---|")
        for samples in (2048, 20480):
            seconds = min((phases(samples) for _ in range(2)), key=sum)
            print(
                f"| {samples:,} | " + " | ".join(f"{value:.2f}" for value in (*seconds, seconds.sum())) + " |",
                flush=True,
            )
        ray.shutdown()
