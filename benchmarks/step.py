"""A GRPO step of SmolLM2-135M on the CPU, here and in TRL's GRPOTrainer, one after the other.

Run: python -m benchmarks.step GSM8K.jsonl [--rows 1 2 3]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from nemo_rl_mg.processes import reuse_freed_memory

MODEL, PROMPTS, SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 8
# A row's name, its prompts' tokens, its new tokens, and TRL's sequences in a micro-batch.
ROWS = {
    1: ("GSM8K prompts, 32 new tokens", None, 32, 8),
    2: ("prompts of 512 tokens, 32 new", 512, 32, 4),
    3: ("prompts of 32 tokens, 256 new", 32, 256, 8),
}


def varied(completion_ids, **_):
    """Different for every sample, so that none is skipped."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def prepare(folder, questions, tokens):
    """The model without an end token that it would sample, so that all responses are equally long, and the prompts."""
    from transformers import AutoTokenizer

    from nemo_rl_mg.models import hub

    shutil.copytree(hub.fetch(MODEL), folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    texts = [
        tokenizer.apply_chat_template([{"role": "user", "content": q}], tokenize=False, add_generation_prompt=True)
        for q in questions[:PROMPTS]
    ]
    if tokens:
        texts = [
            tokenizer.decode(tokenizer.encode(" ".join(questions[20 * at : 20 * at + 20]))[:tokens])
            for at in range(PROMPTS)
        ]
    tokenizer.add_special_tokens({"eos_token": "<never>"})  # it has no row in the model
    (folder / "model/special_tokens_map.json").unlink()
    tokenizer.save_pretrained(folder / "model")
    for name in ("config.json", "generation_config.json"):
        ids = {"eos_token_id": tokenizer.eos_token_id}
        (folder / "model" / name).write_text(json.dumps(json.loads((folder / "model" / name).read_text()) | ids))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))


def run_trl(folder, new_tokens, microbatch, steps):
    # The allocator's settings that our workers have.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    reuse_freed_memory()
    import datasets
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

        def on_log(self, *_, logs, **__):
            assert logs.get("completions/min_length", new_tokens) == new_tokens

    seconds, rows = [], [json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()]
    config = GRPOConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        beta=0.0,
        num_generations=SAMPLES,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // microbatch,
        max_completion_length=new_tokens,
        max_steps=steps,
        learning_rate=1e-6,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )
    GRPOTrainer(
        str(folder / "model"), varied, config, datasets.Dataset.from_list(rows * steps), callbacks=[Clock()]
    ).train()
    (folder / "trl.json").write_text(json.dumps(seconds))


def peak_bytes(*arguments):
    """Of the command and all that it starts. A page that several share counts once."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process, peak = (
            psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=log, stderr=log, env=environment),
            0,
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
                )
            time.sleep(2)
        log.seek(0)
        assert process.returncode == 0, log.read()[-3000:]
    return peak


def matrix_rate():
    import torch

    square, best = torch.randn(2048, 2048), float("inf")
    for _ in range(50):
        start = time.perf_counter()
        square @ square
        best = min(best, time.perf_counter() - start)
    return 2 * 2048**3 / best


def our_step(folder, new_tokens, steps):
    """The metrics of the fastest, and the peak memory."""
    recipe = {
        "model": {"name": str(folder / "model")},
        "cluster": {"device": "cpu"},
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": False},
        "reward": f"{__file__}:varied",
        "generation": {"max_new_tokens": new_tokens, "samples_per_prompt": SAMPLES},
        "train": {"steps": steps, "prompts_per_step": PROMPTS},
        "output": {"dir": str(folder / "ours"), "save_every": None},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    peak = peak_bytes("nemo_rl_mg", "train", folder / "recipe.yaml")
    rows = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(folder / "ours")
    fastest = min(rows, key=lambda row: row["timing/train/total_step_time"])
    assert fastest["train/scored_samples"] == PROMPTS * SAMPLES and fastest["train/response_length"] == new_tokens
    return fastest, peak


def questions_in(path):
    return [json.loads(line)["question"] for line in Path(path).read_text().splitlines()]


def compare(row, questions, steps, microbatch):
    name, tokens, new_tokens, usual = ROWS[row]
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), questions, tokens)
        before = matrix_rate()
        ours, our_peak = our_step(folder, new_tokens, steps)
        rate = max(before, matrix_rate())  # a busy moment would flatter the share
        phases = {key.rpartition("/")[2]: round(value, 1) for key, value in ours.items() if key.startswith("timing")}
        print(f"Ours: {phases}, {our_peak / 2**30:.1f} GiB. The matrix rate: {rate / 1e9:.0f} GFLOPS", file=sys.stderr)
        if microbatch == 0:
            return
        their_peak = peak_bytes(
            "benchmarks.step", folder, "--as-trl", new_tokens, microbatch or usual, "--steps", steps
        )
        seconds, theirs = ours["timing/train/total_step_time"], min(json.loads((folder / "trl.json").read_text()))
    share = ours["timing/train/update_flops_per_second_per_device"] / rate
    print(
        f"| {name} | {seconds:.1f} | {theirs:.1f} | {theirs / seconds:.2f} | {our_peak / 2**30:.1f} | {their_peak / 2**30:.1f} | {share:.0%} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=list(ROWS))
    parser.add_argument("--steps", type=int, default=3, help="the fastest counts")
    parser.add_argument("--microbatch", type=int, help="TRL's, in sequences; 0 leaves TRL out")
    parser.add_argument("--as-trl", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trl:
        run_trl(options.data, *options.as_trl, options.steps)
    else:
        print(
            "| Case | Seconds | TRL's | Times as fast | Peak GiB | TRL's | Update's share of the matrix rate |\n|---|---|---|---|---|---|---|"
        )
        for row in options.rows:
            compare(row, questions_in(options.data), options.steps, options.microbatch)
