"""How full packs are, how even ranks are, and how the time to plan grows. Run: python -m benchmarks.packing"""

import timeit

import numpy as np

from nemo_rl_mg.policy.packing import plan_microbatches

BUDGET, HIDDEN = 8192, 2048


def long_tailed(count):
    """Groups of 16: a prompt, and log-normal responses whose scale differs by prompt."""
    random, groups = np.random.default_rng(0), np.arange(count) // 16
    prompts, scales = random.integers(50, 400, count)[groups], random.normal(6, 0.6, count)[groups]
    return np.minimum(prompts + random.lognormal(scales, 0.7), BUDGET).astype(int).tolist(), groups.tolist()


def plan(lengths, groups, ranks):
    return plan_microbatches(lengths, groups, None, ranks=ranks, budget=BUDGET, hidden_size=HIDDEN, packed=True)


def quality(lengths, groups, ranks):
    """The packs' mean fullness, and the busiest rank's arithmetic over the mean."""
    plans = plan(lengths, groups, ranks)
    costs = [sum(lengths[i] * (12 * HIDDEN + lengths[i]) for bin_ in bins for i in bin_) for bins in plans]
    return sum(lengths) / (ranks * len(plans[0]) * BUDGET), max(costs) / np.mean(costs)


if __name__ == "__main__":
    print("| Sequences | Ranks | Full | Busiest rank | Time, against 2,048 |\n|---|---|---|---|---|")
    for ranks in (8, 16):
        seconds = {}
        for count in (2048, 20480):
            case = (*long_tailed(count), ranks)
            seconds[count] = min(timeit.repeat(lambda case=case: plan(*case), number=1, repeat=7))
            fullness, busiest = quality(*case)
            print(
                f"| {count:,} | {ranks} | {fullness:.1%} | {busiest - 1:+.1%} | {seconds[count] / seconds[2048]:.1f} ({seconds[count] * 1000:.0f} ms) |"
            )
