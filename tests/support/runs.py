"""Whole runs of the command, on small models and a task that they can learn."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from nemo_rl_mg.trainer.directory import read_metrics

COMMAND = [sys.executable, "-m", "nemo_rl_mg"]
REWARD = """
def digits(solution_str):
    return sum(map(str.isdigit, solution_str)) / 8 + len(set(solution_str)) / 1000
"""


def write_recipe(folder, model, rows=16, **sections):
    """The task is to write digits."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reward.py").write_text(REWARD)
    for name, numbers in (("train", range(rows)), ("validation", range(100, 104))):
        lines = [json.dumps({"prompt": f"Count from {number**3}"}) + "\n" for number in numbers]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    base = {
        "model": {"name": str(model)},
        "cluster": {"device": "cpu"},
        "data": {"train": "train.jsonl", "validation": "validation.jsonl", "max_prompt_tokens": 64},
        "reward": "reward.py:digits",
        "generation": {"max_new_tokens": 8},
        "optimizer": {"lr": 3e-3},
        "train": {"steps": 3, "prompts_per_step": 4},
        "output": {"dir": str(folder / "run"), "rollouts": "all"},
    }
    (folder / "base.yaml").write_text(yaml.safe_dump(base))
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"defaults": "base.yaml", **sections}))
    return folder / "recipe.yaml"


def command(*arguments, status=0, prefix=(), simulated_gpus=0, program="nemo_rl_mg", **options):
    """On simulated GPUs, the `program` may be a script."""
    simulation = ["nemo_rl_mg.compat.simulated_gpu", str(simulated_gpus)] if simulated_gpus else []
    program = [sys.executable, "-m", *simulation, str(program)]
    options.setdefault("timeout", 1500)
    result = subprocess.run([*prefix, *program, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def train(recipe, *overrides, **options):
    """The metrics of each step after the 0th."""
    command("train", recipe, *overrides, **options)
    return steps_of(recipe.parent / "run")


def steps_of(run):
    return [row for row in read_metrics(run) if row["step"]]


def rollouts(run, step):
    return [json.loads(line) for line in (run / f"rollouts/step_{step:06}.jsonl").read_text().splitlines()]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@dataclass
class Running:
    """A run in the background. Its processes are known by a mark in their environment."""

    recipe: Path
    overrides: tuple = ()

    def __enter__(self):
        self.run, self._mark = self.recipe.parent / "run", f"{self.recipe}-{time.time_ns()}"
        self._log = self.recipe.parent / "output.txt"
        with self._log.open("w") as log:
            environment = os.environ | {"RUN_MARK": self._mark, "SPT_NOENV": "1"}
            arguments = [*COMMAND, "train", self.recipe, *self.overrides]
            self.driver = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment, start_new_session=True)
        return self

    def __exit__(self, *error):
        for process in self.processes():
            process.kill()
        self.driver.wait()

    @property
    def output(self):
        return self._log.read_text()

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        return [
            p for p in found if (p.info["environ"] or {}).get("RUN_MARK") == self._mark and p.info["status"] != "zombie"
        ]

    def worker(self, name):
        lines = (self.run / f"logs/{name}.log").read_text().splitlines()
        pid = int([line for line in lines if line.startswith("Process ")][-1].split()[1])
        return next(process for process in self.processes() if process.pid == pid)

    def wait_for_step(self, step):
        wait_until(lambda: len(steps_of(self.run)) >= step or self.driver.poll() is not None)
        assert len(steps_of(self.run)) >= step, self.output

    def finish(self, status=0):
        assert self.driver.wait(600) == status, self.output
        wait_until(lambda: not self.processes(), 30)
