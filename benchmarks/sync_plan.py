"""Plans the weight sync of the largest models, with the real mappings, loaders and planner, on meta tensors.

Run: python -m benchmarks.sync_plan SHAPES [MODEL ...]

SHAPES has a folder with a config.json for each of MODELS. Each rank's part of the model is really built and traced, in a
process whose peers are not there. A run does that on all ranks at once, so its planning takes as long as the slowest
trainer rank, the slowest engine rank and the planner together. Here they take turns, and that takes minutes.
"""

import multiprocessing
import os
import pickle
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_rl_mg import load_recipe
from nemo_rl_mg.resharding.slices import all_tensors
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.weight_sync.planning import plan_sync
from tests.support import meta_ranks

LINK_BYTES_PER_SECOND = 50e9  # 400 Gb/s for each GPU, in each direction

# The GPUs, the trainer's layout, and the engine's tensor and data parallelism. Engines have expert parallelism.
MODELS = {
    "qwen3-235b-a22b": (128, {"tensor": 4, "pipeline": 4, "expert": 16}, (8, 2)),
    "deepseek-v3": (512, {"tensor": 2, "pipeline": 8, "expert": 32}, (8, 4)),
    "kimi-k2": (1024, {"tensor": 2, "pipeline": 16, "expert": 32}, (8, 8)),
}


def recipe_for(folder, name, is_colocated):
    gpus, parallel, (tensor, data) = MODELS[name]
    generation = {"backend": "vllm", "tensor_parallel": tensor, "data_parallel": data, "expert_parallel": True}
    generation |= {"dedicated_devices": 0 if is_colocated else gpus // 2, "replay_routes": False}
    written = {
        "model": {"name": str(folder), "dtype": "bfloat16"},
        "cluster": {"device": "cpu", "nodes": gpus // 8, "devices_per_node": 8},
        "data": {"max_prompt_tokens": 512},
        "parallel": parallel,
        "generation": generation,
    }
    return resolve(load_recipe(written), here=False)


def on_each_rank(function, ranks):
    """Each one's result, and the seconds of the slowest."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as importer:
        results = importer.submit(meta_ranks.in_forks, function, ranks, len(os.sched_getaffinity(0))).result()
    return [result for result, _ in results], max(seconds for _, seconds in results)


def with_copies(holdings, recipe):
    """From those of the smallest trainer of this layout. A larger one has data-parallel copies within each stage."""
    stage_ranks = len(holdings) // recipe.parallel.pipeline
    copies = recipe.trainer_ranks // len(holdings)
    stages = [holdings[start : start + stage_ranks] for start in range(0, len(holdings), stage_ranks)]
    return [held for stage in stages for held in stage * copies]


def lower_bound(recipe, holdings, tensors, needs):
    """Whatever the plan, an engine rank must receive all that it needs and its own device lacks."""
    most = 0
    for device in range(recipe.devices - recipe.generator_devices, recipe.devices):
        held = defaultdict(list)
        for name, box in holdings[device].slices if device < len(holdings) else []:
            held[name].append(box)
        size = 0
        for need in needs[device % len(needs)]:
            for name, box in need:
                own = sum(part.size for other in held.get(name, []) if (part := box.intersection(other)))
                size += (box.size - own) * tensors[name].dtype.itemsize
        most = max(most, size)
    return most


def busiest_link(plan):
    """Its bytes; and the sum over the steps of each step's busiest, which is what ranks in lockstep would wait for."""
    in_all, by_step = Counter(), defaultdict(Counter)
    for step, sender, receiver, size in plan.transfers():
        for link in ((sender, "out"), (receiver, "in")):
            in_all[link] += size
            by_step[step][link] += size
    return max(in_all.values()), sum(max(links.values()) for links in by_step.values())


def ship(plan):
    """What the driver pickles for the ranks."""
    for schedule in plan.schedules:
        pickle.dumps(replace(schedule, buckets=[]))
        if schedule.chain[:1] == [schedule.rank]:
            pickle.dumps(schedule.buckets)


def measure(folder, name):
    dedicated, colocated = recipe_for(folder, name, False), recipe_for(folder, name, True)
    smallest, trainer_seconds = on_each_rank(partial(meta_ranks.holdings, dedicated), dedicated.trainer_ranks)
    tensors = all_tensors(smallest)
    needs, engine_seconds = on_each_rank(
        partial(meta_ranks.needs, dedicated, tensors), dedicated.generation.replica_devices
    )

    for recipe in (colocated, dedicated):
        holdings = with_copies(smallest, recipe)
        start = time.process_time()
        plan = plan_sync(recipe, holdings, all_tensors(holdings), needs)
        ship(plan)
        planner_seconds = time.process_time() - start
        busiest, in_lockstep = busiest_link(plan)
        bound = lower_bound(recipe, holdings, tensors, needs)
        seconds = trainer_seconds + engine_seconds + planner_seconds
        print(
            f"| {name} | {recipe.devices} {'colocated' if recipe is colocated else 'dedicated'} "
            f"| {sum(info.nbytes for info in tensors.values()) / 1e9:,.0f} | {busiest / 1e9:.1f} | {busiest / bound:.3f} "
            f"| {seconds:.0f} ({trainer_seconds:.1f} + {engine_seconds:.1f} + {planner_seconds:.1f}) "
            f"| {busiest / LINK_BYTES_PER_SECOND:.1f} to {in_lockstep / LINK_BYTES_PER_SECOND:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    shapes, *names = sys.argv[1:]
    print(
        "| Model | GPUs | Weights, GB | Busiest link, GB | Over the lower bound | Planning, CPU s (trainer + engine + planner) | Predicted sync, s |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names or MODELS:
        measure(Path(shapes, name), name)
