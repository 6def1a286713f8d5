"""Finds the files and their recipe, scores them again, and writes the result."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.commands.rescore.changes import Comparison
from nemo_rl_mg.commands.rescore.restoring import Restorer
from nemo_rl_mg.commands.sample_files import Episode, SampleFile, sample_files
from nemo_rl_mg.commands.scoring import ScoreGroups, scoring
from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.trainer.directory import json_lines
from nemo_rl_mg.trainer.recording import fields_of_row

GROUPS_AT_ONCE = 256


def rescore(path: Path, overrides: Iterable[str] = (), output: Path | None = None) -> Comparison:
    """The overrides apply to the run's own recipe. Nothing in the run is changed."""
    run, saved = _find_files(path.absolute())
    recipe = resolve(load_recipe(run / "recipe.yaml", overrides), here=False)
    if not recipe.generates:
        raise InputError("algorithm.name=sft samples nothing, so there is nothing to score.")
    if not recipe.has_rewards:
        raise InputError("The run has no reward. Name one, as in reward=my_reward.py:score.")
    chat = load_chat(recipe)
    restorer = Restorer(recipe, chat)
    comparison = Comparison()
    with ExitStack() as exits:
        draft = exits.enter_context(files.new_folder(output.absolute())) if output else None
        score = exits.enter_context(scoring(recipe, chat))
        for file in saved:
            for old_group, new_group in _rescored_groups(file, restorer, score):
                comparison.add_group(file.label, old_group, new_group)
                if draft:
                    _append_group(draft / file.path.relative_to(run), new_group)
        if 0 < comparison.total.samples == comparison.left_alone:
            raise InputError(
                f"No episode in {path} can be scored again. Each one failed, or was saved without scored_messages, "
                "as by an earlier release, and so without the reward that its environment gave."
            )
        if draft:
            files.write_text(draft / "recipe.yaml", dump_recipe(recipe))
    return comparison


def _find_files(path: Path) -> tuple[Path, list[SampleFile]]:
    """The folder that has the recipe, and the files to score."""
    if path.is_file():
        saved = [SampleFile(path)]
    elif path.is_dir():
        saved = sample_files(path) or [SampleFile(file) for file in sorted(path.glob("step_*.jsonl"))]
    else:
        raise InputError(f"There is no {path}.")
    if not saved:
        raise InputError(f"{path} has no saved samples. A run writes them unless output.rollouts is none.")
    for folder in saved[0].path.parents[:2]:
        if (folder / "recipe.yaml").is_file():
            return folder, saved
    raise InputError(f"{path} is not in a run directory, whose recipe.yaml would name its data and its tokenizer.")


def _rescored_groups(
    file: SampleFile, restorer: Restorer, score: ScoreGroups
) -> Iterator[tuple[list[Episode], list[Episode]]]:
    """Each group as it was, and as it is now."""
    for groups in itertools.batched(file.groups(), GROUPS_AT_ONCE):
        restored = [restorer.samples_of(group, file) for group in groups]
        score([[sample for sample in samples if sample is not None] for samples in restored])
        for group, samples in zip(groups, restored, strict=True):
            yield group, list(map(_with_new_reward, group, samples))


def _with_new_reward(episode: Episode, sample: Sample | None) -> Episode:
    if sample is None:
        return episode
    # An advantage is left to whoever trains on them, since it may need a critic or a reference model.
    changes = {"reward": sample.reward, "scores": sample.metrics, "extracted": sample.extracted, "advantage": None}
    changes |= fields_of_row(sample.prompt)
    lines = [line | changes | {"failure": sample.failure} for line in episode]
    if sample.failure is None:
        for line in lines:
            del line["failure"]
    return lines


def _append_group(file: Path, group: list[Episode]) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json_lines([line for episode in group for line in episode]))
