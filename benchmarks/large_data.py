"""Time and memory from a parquet file in verl's layout to the first step's prompts. Run: python -m benchmarks.large_data"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.dataset import Dataset


def write(file, rows):
    """In row groups of up to a million, as pyarrow writes them."""
    words = "Find the least whole number that leaves these remainders. " * 7
    blocks = (
        pa.Table.from_pylist(
            [
                {
                    "data_source": "math",
                    "prompt": [{"role": "user", "content": f"{words}{n}"}],
                    "reward_model": {"style": "rule", "ground_truth": str(n)},
                    "extra_info": {"index": n},
                }
                for n in range(start, start + 100_000)
            ]
        )
        for start in range(0, rows, 100_000)
    )
    pq.write_table(pa.concat_tables(blocks), file)


def first_step(file):
    start = time.perf_counter()
    dataset = Dataset(load_recipe({"model": {"name": "a/b"}, "data": {"train": str(file)}}), "train")
    opened = time.perf_counter()
    assert len({dataset[dataset.drawn_at(position)].answer for position in range(512)}) == 512
    seconds = f"{opened - start:.1f} | {time.perf_counter() - opened:.2f}"
    print(
        f"| {len(dataset):,} | {seconds} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Rows | Seconds to open | To draw 512 | Peak MiB of the process |\n|---|---|---|---|", flush=True)
    for rows in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.parquet")
            for function, arguments in ((write, (file, rows)), (first_step, (file,))):
                process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
                process.start()
                process.join()
