"""`train.from_rollouts`: samples from the files that another run wrote, to make its updates again."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.rollout.samples import Branch, Sample, StepSamples

log = logging.getLogger(__name__)


class SavedRollouts:
    position = 0  # it draws no prompts

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe

    def take(self, step: int) -> StepSamples:
        file = _file_of(self._recipe, step)
        samples = _read(file, version=step - 1, vocab_size=shape_of(self._recipe).vocab_size)
        groups = len({sample.prompt.position for sample in samples})
        train = self._recipe.train
        if groups < train.updates_per_step:
            raise InputError(f"train.from_rollouts: {file} has {groups} groups, too few for train.updates_per_step.")
        if groups < train.prompts_per_step:
            log.warning(
                "%s has only %d groups, so this is not its run's update. That needs output.rollouts=all.", file, groups
            )
        return StepSamples(samples, {})


def check_saved_rollouts(recipe: ResolvedRecipe) -> None:
    if not recipe.generates:
        raise InputError("train.from_rollouts is set, but algorithm.name=sft samples nothing.")
    for step in range(1, recipe.train.steps + 1):
        file = _file_of(recipe, step)
        if not file.is_file():
            advice = f" Set train.steps={step - 1}." if step > 1 else ""
            raise InputError(f"train.from_rollouts: there is no {file}.{advice}")
    if file.resolve().is_relative_to(Path(recipe.output.dir).resolve()):
        raise InputError("train.from_rollouts is inside output.dir, and would be overwritten. Name another output.dir.")
    _read(_file_of(recipe, 1), version=0, vocab_size=shape_of(recipe).vocab_size)
    if recipe.generation.replay_routes or recipe.generation.replay_kept_set:
        log.warning("Rollouts hold no routes and no kept sets, so the trainer chooses its own.")


def _file_of(recipe: ResolvedRecipe, step: int) -> Path:
    assert recipe.train.from_rollouts is not None
    path = Path(recipe.train.from_rollouts)
    if not path.is_dir():
        return path
    folder = path / "rollouts" if (path / "rollouts").is_dir() else path
    return folder / f"step_{step:06}.jsonl"


def _read(file: Path, version: int, vocab_size: int) -> list[Sample]:
    """`version` is that of the policy which will train on them."""
    samples: dict[tuple[int, int], Sample] = {}  # by group and episode
    for number, line in enumerate(file.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            branch = read_branch(row, vocab_size)
            episode = (row["group"], row.get("episode", number))  # release 6633f5b wrote a line for each episode
            if episode not in samples:
                samples[episode] = _sample_of(row, branch)
            samples[episode].branches.append(branch)
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"train.from_rollouts: line {number} of {file} is not a rollout: {reason}") from error
    if not samples:
        raise InputError(f"train.from_rollouts: {file} is empty.")
    _shift_versions([one for sample in samples.values() for one in sample.completions], file, version)
    return list(samples.values())


def _sample_of(row: dict[str, Any], branch: Branch) -> Sample:
    example = Example({}, row["prompt"], row.get("answer"), row.get("source"))
    prompt = Prompt(int(row["group"]), example, row["prompt"], branch.prompt_ids)
    reward = None if row["reward"] is None else float(row["reward"])
    sample = Sample(prompt, finished=bool(row["finished"]), reward=reward, failure=row.get("failure"))
    sample.metrics = {name: float(score) for name, score in dict(row.get("scores", {})).items()}
    sample.extracted = row.get("extracted")
    sample.steps_done = int(row.get("steps_done", 0))
    sample.epoch = float(row.get("epoch", 0))
    return sample


def read_branch(row: dict[str, Any], vocab_size: int) -> Branch:
    """Each run of sampled tokens is a turn. With is_sampled [1, 1, 0, 1], the edges are 0, 2, 3 and 4."""
    response = np.array(row["response_ids"], np.int32)
    is_sampled = np.array(row.get("is_sampled", [True] * len(response)), bool)
    logprobs = np.array(row["logprobs"], np.float32)
    versions = np.array(row["versions"], np.int64)
    if len(is_sampled) != len(response) or not 0 < is_sampled.sum() == len(logprobs) == len(versions):
        raise ValueError("it needs a log-prob and a version for each sampled token.")

    branch = Branch(np.array(row["prompt_ids"], np.int32))
    edges = np.flatnonzero(np.diff(is_sampled, prepend=False, append=False))
    last_stop = 0
    for start, stop in edges.reshape(-1, 2):
        first = int(is_sampled[:start].sum())  # among the sampled tokens
        own = slice(first, first + stop - start)
        completion = Completion(0, response[start:stop], logprobs[own], bool(row["finished"]), versions=versions[own])
        branch.extend(completion, between=response[last_stop:start])
        last_stop = stop
    if branch.tokens.min() < 0 or branch.tokens.max() >= vocab_size:
        raise ValueError(f"its ids are not among this model's {vocab_size}.")
    return branch


def _shift_versions(completions: list[Completion], file: Path, version: int) -> None:
    """So that each token lags this policy as much as it lagged the one of the file's own step."""
    all_versions = [completion.versions for completion in completions if completion.versions is not None]
    own_step = file.stem.removeprefix("step_")
    own_version = int(own_step) - 1 if own_step.isdigit() else max(versions.max() for versions in all_versions)
    for versions in all_versions:
        versions += version - own_version
