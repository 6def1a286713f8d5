"""The driver's memory and CPU time in a step of grpo-qwen3-30ba3b-8n8g, by its routes. Run: python -m benchmarks.routes

The pool, the batch, the dispatcher and Ray are the real ones, on one node. The 16 engines and the 64 trainer ranks are
stand-ins that share two processes. Every response runs to the limit. A rank reads its pipeline stage's routes, once
for the reference's pass and once for the update. It takes ten minutes and 8 GB. Recipe keys may follow, and
`train.prompts_per_step=16` makes a quarter of the step.
"""

import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import ray

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.batch import Stretches
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.policy.dispatch import Dispatcher
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.rollout.sampler import Sampler
from nemo_rl_mg.rollout.samples import to_batch
from tests.support import stand_ins

LAYERS, TOP_K = 48, 8
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": TOP_K,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
STORE_BYTES = 5 * 10**9
# A name, the experts that are recorded for each token and layer, and whether the driver reads them.
CASES = [
    ("None", 0, False),
    ("An eighth", TOP_K // 8, False),
    ("The recipe's", TOP_K, False),
    ("An eighth, and the driver reads them", TOP_K // 8, True),
]


def run_step(recipe, pool, dispatcher, driver_reads):
    """How many values of routes there were."""
    generation, stages, ranks_per_stage = recipe.generation, recipe.parallel.pipeline, recipe.parallel.tensor
    sizes = recipe.train.prompts_per_step, generation.samples_per_prompt, recipe.data.max_prompt_tokens
    samples = pool.run(stand_ins.roll_out(Sampler(pool, 0), *sizes, [generation.max_new_tokens]), pool.find_dead)
    batch = to_batch(samples, 0)
    if driver_reads:
        assert len(batch.routes) == len(batch.tokens)

    def forward(rank, batches):
        """How many values this rank's layers have."""
        stage = rank.rank_in_shard // ranks_per_stage
        layers = list(range(stage * LAYERS // stages, (stage + 1) * LAYERS // stages))
        all_routes = [one.unjoined_routes for one in batches if one.unjoined_routes is not None]
        return sum((one.join(layers) if isinstance(one, Stretches) else one[:, layers]).numel() for one in all_routes)

    dispatcher.run(batch, forward)
    (minibatch,) = minibatches(with_advantages(batch, recipe), recipe)
    return sum(dispatcher.run(minibatch, forward).of_all_ranks) // ranks_per_stage


def measure(overrides, top_k, driver_reads):
    with ray_reaper.scratch_folder() as scratch:
        (scratch / "config.json").write_text(json.dumps(CONFIG))
        recipe = resolve(load_recipe("grpo-qwen3-30ba3b-8n8g", [f"model.name={scratch}", *overrides]), here=False)
        ray_loopback.start(scratch, num_cpus=0, object_store_memory=STORE_BYTES, logging_level="error")
        engines = recipe.generator_devices // recipe.generation.replica_devices
        host = stand_ins.spawn("engines", scratch, engines)
        options = {"route_shape": (LAYERS, top_k) if top_k else None, "step_seconds": 0.1}

        def start_replica(index):
            return stand_ins.start_engine(host, f"engine-{index}", **options)

        processes = [stand_ins.spawn("ranks", scratch)]
        ranks = stand_ins.start_ranks(processes, recipe.data_parallel, recipe.trainer_ranks // recipe.data_parallel)
        dispatcher = Dispatcher(ranks, recipe)
        with EnginePool(recipe, start_replica) as pool:
            pool.wait_until_started()
            pool.resume()
            cpu_before = time.process_time()
            values = run_step(recipe, pool, dispatcher, driver_reads)
            cpu_seconds = time.process_time() - cpu_before
        ray.shutdown()
    return values, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, cpu_seconds


if __name__ == "__main__":
    print("| Routes | GB in the store | Driver's peak MiB | Driver's CPU seconds |\n|---|---|---|---|")
    for name, *case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:  # a new one, for a new peak
            values, peak_mib, cpu_seconds = driver.submit(measure, sys.argv[1:], *case).result()
        print(f"| {name} | {values / 1e9:.1f} | {peak_mib:,.0f} | {cpu_seconds:.1f} |", flush=True)
