"""Runs a suite's recipes, and holds each run's metrics to its gates."""

import argparse
import statistics
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict, model_validator

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.trainer.directory import read_metrics

COMMAND = (sys.executable, "-m", "nemo_rl_mg")
SUITES = {file.stem: file for file in Path(__file__).parent.glob("*.yaml")}
STATISTICS = {
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "last_five": lambda values: statistics.fmean(values[-5:]),
    "median": statistics.median,
    "max": max,
}


class Gate(BaseModel):
    model_config = ConfigDict(extra="forbid")
    metric: str
    of: Literal[*STATISTICS]
    above: float | None = None
    below: float | None = None

    @model_validator(mode="after")
    def _has_a_bound(self):
        assert self.above is not None or self.below is not None
        return self

    def judge(self, rows):
        """Whether it holds, and why."""
        values = [row[self.metric] for row in rows if self.metric in row]
        if not values or None in values:
            return False, f"{self.metric} is missing or not finite"
        value = STATISTICS[self.of](values)
        holds = (self.above is None or value > self.above) and (self.below is None or value < self.below)
        bounds = " and ".join(f"{side} {bound:g}" for side, bound in self if side in ("above", "below") and bound)
        return holds, f"{self.of} of {self.metric} is {value:.6g}, and must be {bounds or 'past 0'}"


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")
    recipe: str
    overrides: list[str] = []
    gates: list[Gate]
    has_run: bool = True

    def judge(self, folder, status=0, overrides=()):
        rows, steps = read_metrics(folder), load_recipe(self.recipe, [*self.overrides, *overrides]).train.steps
        done = [row["step"] for row in rows if row["step"]]
        is_whole = status == 0 and done == list(range(1, steps + 1)) and (folder / "hf").is_dir()
        whole = is_whole, f"{len(done)} of {steps} steps, with exit status {status}"
        return [whole, *(gate.judge(rows) for gate in self.gates)]

    def run(self, folder, overrides=(), slurm=False, command=COMMAND):
        arguments = [self.recipe, *self.overrides, *overrides, f"output.dir={folder}"]
        arguments = ["submit", *arguments, "slurm.options.wait=true"] if slurm else ["train", *arguments]
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "output.txt").open("a") as log:
            status = subprocess.run([*command, *arguments], stdout=log, stderr=log).returncode
        return self.judge(folder, status, overrides)


def read_suite(name):
    return {key: Entry(**entry) for key, entry in yaml.safe_load(SUITES[name].read_text())["runs"].items()}


def main():
    parser = argparse.ArgumentParser("tools/nightly", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("words", nargs="*", metavar="RUN | KEY=VALUE", help="only these runs; changes to every recipe")
    parser.add_argument("--slurm", action="store_true", help="submit each run, and wait for it")
    parser.add_argument("--output", type=Path, default=f"runs/nightly-{datetime.now():%Y%m%d-%H%M%S}")
    options = parser.parse_intermixed_args()
    suite, overrides = read_suite(options.suite), [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or list(suite)
    if unknown := set(names) - set(suite):
        parser.error(f"there is no run {min(unknown)}. The suite has {', '.join(suite)}.")
    failed = []
    for name in names:
        verdicts = suite[name].run(options.output.absolute() / name, overrides, options.slurm)
        print(name, *(f"  {'pass' if holds else 'FAIL'}  {why}" for holds, why in verdicts), sep="\n", flush=True)
        failed += [name] * (not all(holds for holds, _ in verdicts))
    sys.exit(f"Failed: {', '.join(failed)}. The runs are in {options.output}" if failed else 0)


if __name__ == "__main__":
    main()
