"""An update with the portable layers, over the same with Transformer Engine's, on one GPU; and memory by length.

Run: python -m benchmarks.layer_specs. It needs neither Ray nor vLLM. The models are random, and a few layers deep, at
the widths of published ones.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat.gpu_packages import is_installed
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.models.random_weights import write_random_model
from nemo_rl_mg.policy import microbatch
from nemo_rl_mg.policy.process import prepare_process
from nemo_rl_mg.resolve.recipe import resolve

# A small vocabulary, since both specs share the log-prob kernel.
COMMON = {"vocab_size": 4096, "max_position_embeddings": 1 << 18, "head_dim": 128, "num_attention_heads": 32}
MODELS = {
    "dense, as Qwen3-4B": {
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
    },
    "MoE, as Qwen3-30B-A3B at EP 8": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "hybrid, as Nemotron Nano 9B v2": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M*",
        "hidden_size": 4480,
        "intermediate_size": 15680,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "mamba_num_heads": 128,
        "mamba_head_dim": 80,
        "ssm_state_size": 128,
        "n_groups": 8,
    },
}


def loss(scores, batch):
    return -scores.logprobs


def random_batch(tokens, sequences):
    """Groups of 8 that share a prompt of a quarter of their length."""
    length = tokens // sequences
    groups = torch.arange(sequences) // 8
    prompts = torch.randint(8, (len(groups), length // 4))[groups]
    batch = Batch.from_sequences(prompts, torch.randint(8, (sequences, length - length // 4)), groups)
    return batch.with_token_fields(loss_weights=torch.ones(batch.response_tokens) / batch.response_tokens)


def update(worker, batch):
    """Its seconds, and the most bytes that it takes beyond those at rest."""
    (bins,) = microbatch.plan(batch, worker.recipe, worker.model.shape)
    microbatches = [batch.select(torch.tensor(sequences)) for sequences in bins]
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    resting, start = torch.accelerator.memory_allocated(), time.perf_counter()
    worker.update(microbatches, loss, {})
    torch.accelerator.synchronize()
    return time.perf_counter() - start, torch.accelerator.max_memory_allocated() - resting


def measure(folders, layer_spec, options, store):
    """For each model: the fastest update's seconds, and the bytes for one sequence of each length."""
    os.environ.update(LOCAL_RANK="0", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    results = []
    for folder in folders:
        model = {"name": str(folder), "layer_spec": layer_spec}
        recipe = resolve(
            load_recipe({"model": model, "cluster": {"device": "cuda"}}, ["generation.replay_routes=false"])
        )
        prepare_process(recipe)
        from nemo_rl_mg.policy.worker import PolicyWorker

        if not torch.distributed.is_initialized():
            groups.join_world(store, layer_spec, 0, 1, "cuda")
        worker, batch = PolicyWorker(recipe), random_batch(options.tokens, sequences=32)
        seconds = min(update(worker, batch)[0] for _ in range(options.repeats))
        lengths = options.lengths if layer_spec == "portable" else []
        results.append((seconds, [peak_bytes(worker, length) for length in lengths]))
        worker.offload("weights", "optimizer")  # Megatron's hooks keep a model alive
        worker.close()
    return results


def peak_bytes(worker, length):
    try:
        return update(worker, random_batch(length, sequences=1))[1]
    except torch.OutOfMemoryError:
        return float("nan")


def in_a_process_of_its_own(*arguments):
    """A process can hold only one layer spec."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def table(names, portable, theirs, lengths):
    columns = " | ".join(f"KiB a token at {length:,}" for length in lengths)
    lines = [
        f"| Model | Portable, seconds | Over Transformer Engine's | {columns} |",
        "|---" * (3 + len(lengths)) + "|",
    ]
    for index, name in enumerate(names):
        seconds, sizes = portable[index]
        ratio = f"{seconds / theirs[index][0]:.2f}" if theirs else "not installed"
        memory = " | ".join(f"{size / length / 1024:.0f}" for size, length in zip(sizes, lengths, strict=True))
        lines.append(f"| {name} | {seconds:.3f} | {ratio} | {memory} |")
    return "\n".join(lines)


def write_models(scratch, configs):
    folders = [scratch / str(index) for index in range(len(configs))]
    for folder, config in zip(folders, configs, strict=True):
        write_random_model(folder, config, [])
    return folders


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="in an update")
    parser.add_argument("--repeats", type=int, default=6, help="the first ones compile")
    parser.add_argument("--lengths", type=int, nargs="*", default=[8192, 32768, 131072])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders, store = write_models(Path(scratch), [COMMON | one for one in MODELS.values()]), Path(scratch, "store")
        portable = in_a_process_of_its_own(folders, "portable", options, store)
        theirs = None
        if is_installed("transformer_engine"):
            theirs = in_a_process_of_its_own(folders, "transformer_engine", options, store.with_name("other-store"))
    print(table(MODELS, portable, theirs, options.lengths))
