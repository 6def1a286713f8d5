"""What the page shows, and where in a run directory that comes from."""

import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import jinja2
import yaml

from nemo_rl_mg.commands.report.charts import COLOURS, Line, draw
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.directory import read_metrics

PHASES = ("generation", "weight_sync", "logprobs", "training", "critic", "validation")
# Each chart's title, its metric, and a second one that is dashed.
CHARTS = {
    "Reward": ("train/reward",),
    "Validation": ("validation/reward", "validation/loss"),
    "Loss": ("train/loss",),
    "Critic's loss": ("train/critic/loss",),
    "Trainer against generator": ("train/token_mult_prob_error",),
    "Tokens": ("train/response_length", "train/prompt_length"),
    "Truncated responses": ("train/truncated_share",),
    "Gradient norm": ("train/grad_norm",),
    "Expert load, over the mean": ("train/expert_load_max", "train/expert_load_min"),
    "Seconds a step": ("timing/train/total_step_time",),
}
SAMPLES, LONGEST_TEXT = 4, 6000


class Run:
    def __init__(self, folder: Path, name: str, colour: str) -> None:
        self.name, self.colour, self._folder = name, colour, folder
        self.metrics = read_metrics(folder)
        if not self.metrics:
            raise InputError(f"{folder} is not a run directory with a step in its metrics.jsonl.")
        self.settings = _flat(self._read(folder / "recipe.yaml", yaml.safe_load) or {})
        self.seconds = {phase: sum(value for _, value in self.points(f"timing/train/{phase}")) for phase in PHASES}

    def points(self, metric: str) -> list[tuple[float, float]]:
        values = ((row["step"], row.get(metric)) for row in self.metrics)
        return [
            (float(step), value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)
        ]

    def last(self, metric: str) -> str:
        return next((f"{value:.6g}" for _, value in reversed(self.points(metric))), "")

    def samples(self) -> dict[int, list[dict[str, Any]]]:
        """Of the first and the last step: a group's best and worst."""
        files, found = sorted(self._folder.glob("rollouts/step_[0-9]*.jsonl")), {}
        for file in files[:1] + files[1:][-1:]:
            rows = self._read(file, lambda lines: [json.loads(line) for line in itertools.islice(lines, 64)])
            group = [row for row in rows if row["group"] == rows[0]["group"]]
            group.sort(key=lambda row: -(row.get("reward") or 0))
            found[int(file.stem[5:])] = group[: SAMPLES // 2] + group[SAMPLES // 2 :][-SAMPLES // 2 :]
        return {step: group for step, group in found.items() if group}

    def _read(self, file: Path, parse: Any) -> Any:
        try:
            with file.open("rb") as stream:
                return parse(stream)
        except FileNotFoundError:
            return None
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(f"{file} is damaged: {error}") from error


def render(folders: list[Path]) -> str:
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    root = os.path.commonpath([folder.parent for folder in folders])
    runs = [Run(one, str(one.relative_to(root)), colour) for one, colour in zip(folders, itertools.cycle(COLOURS))]
    charts = {title: lines_of(runs, metrics) for title, metrics in CHARTS.items()}
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output.dir")
    differences = [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"draw": draw, "shortened": _shortened}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text())
    return template.render(runs=runs, charts=charts, differences=differences, colours=COLOURS)


def lines_of(runs: list[Run], metrics: tuple[str, ...]) -> list[Line]:
    lines = (Line(name, run.colour, run.points(name), name != metrics[0]) for name in metrics for run in runs)
    return [line for line in lines if line.points]


def _shortened(text: object) -> str:
    whole, half = str(text).encode(errors="backslashreplace").decode(), LONGEST_TEXT // 2
    cut = len(whole) - LONGEST_TEXT
    return f"{whole[:half]}\n[{cut:,} characters are left out]\n{whole[-half:]}" if cut > 0 else whole


def _flat(recipe: dict[str, Any]) -> dict[str, Any]:
    sections = {name: values if isinstance(values, dict) else {"": values} for name, values in recipe.items()}
    return {f"{name}.{key}".rstrip("."): value for name, values in sections.items() for key, value in values.items()}
