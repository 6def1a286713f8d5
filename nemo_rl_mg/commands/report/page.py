"""What the page shows, and where in a run directory that comes from."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import yaml

from nemo_rl_mg.commands.report.charts import COLOURS, Line, Point, draw
from nemo_rl_mg.data.messages import arguments_as_text
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.directory import read_metrics

Sample = dict[str, Any]  # a line of a rollouts file
Episode = list[Sample]  # its branches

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
    "Calls and branches of an episode": ("train/calls", "train/branches"),
    "Gradient norm": ("train/grad_norm",),
    "Expert load, over the mean": ("train/expert_load_max", "train/expert_load_min"),
    "Seconds a step": ("timing/train/total_step_time",),
}
READ_EPISODES = 64  # from the start of a rollouts file, which may be huge
SHOWN_BRANCHES = 8
SHOWN_AT_EACH_END = 2  # of a group, by reward
LONGEST_TEXT = 6000


class Run:
    """`page.html` reads its attributes and calls its methods."""

    def __init__(self, folder: Path, name: str, colour: str) -> None:
        self.name = name
        self.colour = colour
        self._folder = folder
        self.metrics = read_metrics(folder)
        if not self.metrics:
            raise InputError(f"{folder} is not a run directory with a step in its metrics.jsonl.")
        self.settings = _read_settings(folder / "recipe.yaml")
        self.seconds = {phase: self._total(f"timing/train/{phase}") for phase in PHASES}

    def points(self, metric: str) -> list[Point]:
        """Of the steps at which it is a finite number."""
        points = []
        for row in self.metrics:
            value = row.get(metric)
            if isinstance(value, int | float) and math.isfinite(value):
                points.append(Point(float(row["step"]), value))
        return points

    def last(self, metric: str) -> str:
        points = self.points(metric)
        return f"{points[-1].value:.6g}" if points else ""

    def samples(self) -> dict[int, list[Episode]]:
        """Of the first and the last step: a group's best and worst."""
        files = sorted(self._folder.glob("rollouts/step_[0-9]*.jsonl"))
        by_step = {}
        for file in _both_ends(files, 1):
            group = _read_first_group(file)
            if group:
                step = int(file.stem.removeprefix("step_"))
                best_first = sorted(group, key=_reward_of, reverse=True)
                by_step[step] = _both_ends(best_first, SHOWN_AT_EACH_END)
        return by_step

    def _total(self, metric: str) -> float:
        return sum(point.value for point in self.points(metric))


def render(folders: list[Path]) -> str:
    runs = _read_runs(folders)
    charts = {title: _chart_lines(runs, metrics) for title, metrics in CHARTS.items()}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["draw"] = draw
    environment.filters["shortened"] = _shortened
    environment.filters["as_text"] = arguments_as_text
    template = environment.from_string(Path(__file__).with_name("page.html").read_text())
    differences = _differing_keys(runs)
    return template.render(
        runs=runs, charts=charts, differences=differences, colours=COLOURS, shown_branches=SHOWN_BRANCHES
    )


def _read_runs(folders: list[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others: /x/a/run and /x/b/run are a/run and b/run."""
    distinct_folders = dict.fromkeys(folder.resolve() for folder in folders)
    common_parent = os.path.commonpath([folder.parent for folder in distinct_folders])
    runs = []
    for folder, colour in zip(distinct_folders, itertools.cycle(COLOURS)):
        name = str(folder.relative_to(common_parent))
        runs.append(Run(folder, name, colour))
    return runs


def _chart_lines(runs: list[Run], metrics: tuple[str, ...]) -> list[Line]:
    lines = []
    for metric in metrics:
        for run in runs:
            points = run.points(metric)
            if points:
                lines.append(Line(metric, run.colour, points, is_dashed=metric != metrics[0]))
    return lines


def _differing_keys(runs: list[Run]) -> list[str]:
    """Without output.dir, which always differs."""
    all_settings: dict[str, object] = {}
    for run in runs:
        all_settings |= run.settings
    differing = []
    for key in all_settings:
        values = {str(run.settings.get(key)) for run in runs}  # as text, since a list has no hash
        if len(values) > 1 and key != "output.dir":
            differing.append(key)
    return differing


def _read_settings(file: Path) -> dict[str, object]:
    """By dotted key. It is read as plain YAML, so that a recipe of another release is shown too."""
    if not file.exists():
        return {}
    with _naming_damage(file), file.open("rb") as stream:
        recipe = yaml.safe_load(stream) or {}
    settings = {}
    for name, section in recipe.items():
        if isinstance(section, dict):
            for key, value in section.items():
                settings[f"{name}.{key}"] = value
        else:  # such as `reward`
            settings[name] = section
    return settings


def _read_first_group(file: Path) -> list[Episode]:
    episodes: list[Episode] = []
    with _naming_damage(file), file.open("rb") as stream:
        for line in stream:
            sample = json.loads(line)
            if episodes and sample.get("branch"):
                episodes[-1].append(sample)
            elif episodes and (sample["group"] != episodes[0][0]["group"] or len(episodes) == READ_EPISODES):
                break
            else:
                episodes.append([sample])
    return episodes


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{file} is damaged: {error}") from error


def _reward_of(episode: Episode) -> float:
    return episode[0].get("reward") or 0


def _both_ends[T](items: list[T], count: int) -> list[T]:
    """The first `count` and the last `count`, with none twice."""
    if len(items) <= 2 * count:
        return items
    return items[:count] + items[-count:]


def _shortened(text: object) -> str:
    whole = str(text).encode(errors="backslashreplace").decode()  # half of a surrogate pair can't be written as UTF-8
    left_out = len(whole) - LONGEST_TEXT
    if left_out <= 0:
        return whole
    half = LONGEST_TEXT // 2
    return f"{whole[:half]}\n[{left_out:,} characters are left out]\n{whole[-half:]}"
