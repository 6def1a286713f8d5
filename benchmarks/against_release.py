"""Generation on real vLLM, beside the last release's. Run: python -m benchmarks.against_release

A small model makes the decoding steps short, so that whatever the driver costs shows.
"""

import statistics
import tempfile
from pathlib import Path

from tests.support import runs
from tests.support.models import save_model
from tests.support.releases import RELEASES, check_out

ROUNDS = 2
SECTIONS = {
    "cluster": {"devices_per_node": 2},
    # The release's engines had these limits.
    "generation": {
        "backend": "vllm",
        "dedicated_devices": 1,
        "max_new_tokens": 256,
        "vllm": {"max_num_seqs": 128, "max_num_batched_tokens": 2048},
    },
    "optimizer": {"lr": 1e-6},
    "train": {"steps": 6},
}


def seconds_a_step(folder, model, environment):
    recipe = runs.write_recipe(folder, model, **SECTIONS)
    steps = runs.train(recipe, "data.validation=null", env=environment, cwd=folder)[1:]  # the first warms up
    return [row["timing/train/generation"] + row["timing/train/weight_sync"] for row in steps]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"), "llama", eos_token_id=None)
        environments = {RELEASES[-1]: check_out(RELEASES[-1], Path(scratch, "release")), "this code": None}
        assert environments[RELEASES[-1]], "this copy does not have the release's commit"
        seconds = {name: [] for name in environments}
        for number in range(ROUNDS):
            for name, environment in environments.items():
                seconds[name] += seconds_a_step(Path(scratch, f"{name}-{number}"), model, environment)
    released, ours = map(statistics.median, seconds.values())
    print(
        f"Sync and generation: {ours:.2f} s a step, and {released:.2f} s in {RELEASES[-1]}: {ours / released:.2f} times as long"
    )
