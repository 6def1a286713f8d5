"""The files of samples that a run has written, for the commands that read them."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.checkpoints import step_in_name
from nemo_rl_mg.trainer.directory import SAMPLE_FOLDERS

Line = dict[str, Any]
Episode = list[Line]  # its branches

EVALUATION_FILE = "samples.jsonl"
# Only `group` must be there: an earlier release wrote fewer fields, and a user may have cut a file down.
FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "group": (int,),
    "row": (int,),
    "reward": (int, float, NoneType),
    "scores": (dict,),
    "prompt": (str,),
    "response": (str,),
    "response_ids": (list,),
    "messages": (list,),
    "scored_messages": (list,),
}


@dataclass(frozen=True)
class SampleFile:
    path: Path

    @property
    def step(self) -> int | None:
        return step_in_name(self.path.stem)

    @property
    def split(self) -> str:
        is_validation = self.path.parent.name == SAMPLE_FOLDERS["validation"] or self.path.name == EVALUATION_FILE
        return "validation" if is_validation else "train"

    @property
    def label(self) -> str:
        if self.step is None:
            return self.path.name
        return f"step {self.step}" if self.split == "train" else f"validation {self.step}"

    def episodes(self) -> Iterator[Episode]:
        """One at a time, since a file may be huge."""
        episode: Episode = []
        for line in self._lines():
            if episode and not line.get("branch"):
                yield episode
                episode = []
            episode.append(line)
        if episode:
            yield episode

    def groups(self) -> Iterator[list[Episode]]:
        for _, episodes in itertools.groupby(self.episodes(), key=lambda episode: episode[0]["group"]):
            yield list(episodes)

    def _lines(self) -> Iterator[Line]:
        with self.path.open("rb") as stream:
            for number, text in enumerate(stream, start=1):
                if not text.strip():
                    continue
                try:
                    line = json.loads(text)
                    _check_line(line)
                except (ValueError, RecursionError) as error:
                    raise InputError(f"{self.path} is damaged, in line {number}: {error}") from error
                yield line


def sample_files(run: Path) -> list[SampleFile]:
    """In the order in which they were written. The folder of an evaluation has one."""
    paths = [path for folder in SAMPLE_FOLDERS.values() for path in run.glob(f"{folder}/step_*.jsonl")]
    files = [file for file in map(SampleFile, paths) if file.step is not None]
    if not files and (run / EVALUATION_FILE).is_file():
        return [SampleFile(run / EVALUATION_FILE)]
    return sorted(files, key=lambda file: (file.step, file.split))


def _check_line(line: object) -> None:
    if not isinstance(line, dict) or "group" not in line:
        raise ValueError("it is not a sample with a group.")
    for name, types in FIELD_TYPES.items():
        if name in line and not isinstance(line[name], types):
            raise ValueError(f"its {name} can't be {line[name]!r:.40}.")
    if not all(isinstance(score, int | float) for score in line.get("scores", {}).values()):
        raise ValueError("its scores must be numbers.")
