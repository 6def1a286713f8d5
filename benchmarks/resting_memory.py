"""The bytes of all live tensors in a trainer rank between two updates, on SmolLM2-135M.

Run: python -m benchmarks.resting_memory
"""

import gc

import torch

from nemo_rl_mg import Batch, Policy

CASES = {
    "Every weight": [],
    "LoRA of rank 8": ["model.lora.rank=8"],
    "Two ranks": ["cluster.devices_per_node=2"],
    "Two ranks, fully sharded": ["cluster.devices_per_node=2", "parallel.fully_sharded=true"],
}


def live_bytes():
    gc.collect()
    gc.unfreeze()
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


if __name__ == "__main__":
    batch, first = Batch.from_sequences([[1, 2, 3]] * 2, [[4, 5], [6, 7]]), None
    print("| Case | MiB on the fullest rank | Over the first row |\n|---|---|---|")
    for name, overrides in CASES.items():
        with Policy("quickstart", ["cluster.device=cpu", "model.dtype=bfloat16", *overrides]) as policy:
            policy.update(batch, lambda scores, _: -scores.logprobs)
            size = max(policy.workers.call(lambda _: live_bytes()))
        first = first or size
        print(f"| {name} | {size / 2**20:.0f} | {size / first:.0%} |", flush=True)
