"""What the page shows, and where in a run directory that comes from."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import yaml

from nemo_rl_mg.commands.report.charts import COLOURS, Line, Point, draw
from nemo_rl_mg.commands.report.conditions import Condition, check_scores, check_stored
from nemo_rl_mg.commands.sample_files import Episode, SampleFile, sample_files
from nemo_rl_mg.data.messages import arguments_as_text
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
    "Calls and branches of an episode": ("train/calls", "train/branches"),
    "Gradient norm": ("train/grad_norm",),
    "Expert load, over the mean": ("train/expert_load_max", "train/expert_load_min"),
    "Seconds a step": ("timing/train/total_step_time",),
}
READ_EPISODES = 64  # from the start of a rollouts file, which may be huge
SHOWN_BRANCHES = 8
SHOWN_AT_EACH_END = 2  # of a group, by reward
SHOWN_MATCHES = 200
LONGEST_TEXT = 6000


class Matches(NamedTuple):
    shown: list[tuple[SampleFile, Episode]]
    counts: dict[str, tuple[int, int]]  # by file: the samples that match, and all of them

    @property
    def total(self) -> int:
        return sum(matching for matching, _ in self.counts.values())


class Run:
    """`page.html` reads its attributes and calls its methods."""

    def __init__(self, folder: Path, name: str, colour: str) -> None:
        self.name = name
        self.colour = colour
        self._folder = folder
        self._files = sample_files(folder)
        self.score_names: set[str] = set()  # that `matches` has come across
        self.metrics = read_metrics(folder)
        if not (self.metrics or self._files):  # `rescore` and `evaluate` write samples alone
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

    def samples(self) -> dict[str, list[Episode]]:
        """Of the first and the last step, and of the last validation: a group's best and worst."""
        train = [file for file in self._files if file.split == "train"]
        validation = [file for file in self._files if file.split == "validation"]
        by_file = {}
        for file in [*_both_ends(train, 1), *validation[-1:]]:
            group = list(itertools.islice(next(file.groups(), []), READ_EPISODES))
            if group:
                best_first = sorted(group, key=_reward_of, reverse=True)
                by_file[file.label] = _both_ends(best_first, SHOWN_AT_EACH_END)
        return by_file

    def matches(self, conditions: list[Condition]) -> Matches:
        """The newest come first."""
        matches = Matches([], {})
        stored_fields: set[str] = set()
        for file in reversed(self._files):
            matching = total = 0
            for episode in file.episodes():
                total += 1
                self.score_names.update(episode[0].get("scores", ()))
                fields = {"step": file.step, "split": file.split} | episode[-1]
                stored_fields.update(fields)
                if all(condition.holds(fields) for condition in conditions):
                    matching += 1
                    if len(matches.shown) < SHOWN_MATCHES:
                        matches.shown.append((file, episode))
            matches.counts[file.label] = (matching, total)
        if stored_fields:
            check_stored(conditions, stored_fields, self._folder)
        return matches

    def _total(self, metric: str) -> float:
        return sum(point.value for point in self.points(metric))


def render(folders: list[Path], where: Sequence[str] = ()) -> str:
    """`where` are conditions that each of the samples shown must meet."""
    conditions = [Condition.parse(text) for text in where]
    runs = _read_runs(folders)
    matches = {run.name: run.matches(conditions) for run in runs} if conditions else {}
    check_scores(conditions, {name for run in runs for name in run.score_names})
    charts = {title: _chart_lines(runs, metrics) for title, metrics in CHARTS.items()}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["draw"] = draw
    environment.filters["shortened"] = _shortened
    environment.filters["as_text"] = arguments_as_text
    template = environment.from_string(Path(__file__).with_name("page.html").read_text())
    differences = _differing_keys(runs)
    return template.render(
        runs=runs,
        charts=charts,
        differences=differences,
        where=where,
        matches=matches,
        colours=COLOURS,
        shown_branches=SHOWN_BRANCHES,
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
    try:
        recipe = yaml.safe_load(file.read_bytes()) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{file} is damaged: {error}") from error
    settings = {}
    for name, section in recipe.items():
        if isinstance(section, dict):
            for key, value in section.items():
                settings[f"{name}.{key}"] = value
        else:  # such as `reward`
            settings[name] = section
    return settings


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
