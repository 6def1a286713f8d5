"""Records a run: its metrics, its samples and its profile, in the run directory, the trackers and the terminal."""

import json
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.rollout.samples import Branch, Sample
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.tracking.trackers import Trackers
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.summaries import Metrics, prefixed, speed_metrics

SAMPLED_GROUPS = 4  # that `output.rollouts=sample` writes
LONGEST_ANSWER = 10_000  # characters. A coding task's may be megabytes of tests, and each sample would repeat it.


class Recorder:
    def __init__(
        self,
        recipe: ResolvedRecipe,
        directory: RunDirectory,
        trackers: Trackers,
        terminal: Terminal,
        chat: Chat,
        policy: Policy,
    ) -> None:
        self._recipe = recipe
        self._directory = directory
        self._trackers = trackers
        self._terminal = terminal
        self._chat = chat
        self._policy = policy
        self._peak_flops = policy.peak_flops()

    def stage(self, name: str) -> AbstractContextManager[None]:
        return self._terminal.stage(name)

    def progress(self, steps_done: int) -> AbstractContextManager[None]:
        return self._terminal.progress(steps_done, self._recipe.train.steps)

    def profiling(self, step: int) -> AbstractContextManager[None]:
        if step != self._recipe.output.profile_step:
            return nullcontext()
        return self._policy.profiled(self._directory.path / f"profiles/step_{step:06}")

    def record(self, step: int, metrics: Metrics) -> None:
        self._directory.add_metrics(step, metrics)
        self._trackers.send(step, metrics)
        self._terminal.show(step, metrics)

    def record_step(self, step: int, batch: Batch, train: Metrics, validation: Metrics, seconds: Metrics) -> None:
        timing = seconds | speed_metrics(batch, train["flops"], seconds, self._recipe, self._peak_flops)
        self.record(step, prefixed("train", train) | validation | prefixed("timing/train", timing))

    def record_samples(self, step: int, samples: list[Sample], batch: Batch) -> None:
        """`batch` has those of the samples that have a reward."""
        which = self._recipe.output.rollouts
        if which == "none":
            return
        advantages: dict[Sample, float] = {}
        if "advantages" in batch:
            rewarded = [sample for sample in samples if sample.reward is not None]
            means = batch.by_episode().mean_by_sequence(batch["advantages"].double()).tolist()
            advantages = dict(zip(rewarded, means, strict=False))  # a recipe may have no rewards at all
        if which == "sample":
            first_groups = sorted({sample.prompt.position for sample in samples})[:SAMPLED_GROUPS]
            samples = [sample for sample in samples if sample.prompt.position in first_groups]
        self._directory.add_rollouts(step, rollout_rows(samples, self._chat, advantages))

    def record_validation_samples(self, step: int, groups: list[list[Sample]]) -> None:
        if self._recipe.output.rollouts != "none":
            samples = [sample for group in groups for sample in group]
            self._directory.add_rollouts(step, rollout_rows(samples, self._chat, advantages={}), "validation")


def rollout_rows(samples: list[Sample], chat: Chat, advantages: dict[Sample, float]) -> list[dict[str, Any]]:
    """The lines of a rollouts file: one for each branch."""
    rows = []
    episodes_so_far: Counter[int] = Counter()  # in each group
    for sample in samples:
        group = sample.prompt.position
        of_row = fields_of_row(sample.prompt)
        for index, branch in enumerate(sample.branches):
            row: dict[str, Any] = {"group": group, "episode": episodes_so_far[group], "branch": index}
            row |= {"steps_done": sample.steps_done, "epoch": sample.epoch}
            rows.append(row | of_row | _of_branch(sample, branch, chat, advantages.get(sample)))
        episodes_so_far[group] += 1
    return rows


def fields_of_row(prompt: Prompt) -> dict[str, Any]:
    example = prompt.example
    row = {"source": example.source, "answer": _stored_answer(example.answer)}
    if prompt.origin is None:
        return row
    return prompt.origin._asdict() | {"prompt_hash": example.prompt_hash()} | row


def _stored_answer(answer: object) -> object:
    """As it is, or as text if it is too long or JSON can't hold it."""
    try:
        is_storable = len(json.dumps(answer, allow_nan=False, ensure_ascii=False)) <= LONGEST_ANSWER
    except (TypeError, ValueError):
        is_storable = False
    return answer if is_storable else str(answer)[:LONGEST_ANSWER]


def _of_branch(sample: Sample, branch: Branch, chat: Chat, advantage: float | None) -> dict[str, Any]:
    has_turns = len(branch.completions) > 1
    row = {
        "prompt": chat.tokenizer.decode(branch.prompt_ids.tolist()),
        "response": chat.decode(branch.response_ids, markup=has_turns),
        "reward": sample.reward,
        "scores": sample.metrics,
        "extracted": sample.extracted,
        "advantage": advantage,
        "finished": sample.finished,
        "prompt_ids": branch.prompt_ids.tolist(),
        "response_ids": branch.response_ids.tolist(),
    }
    if branch.completions[0].versions is not None:  # a demonstration has none
        row["logprobs"] = branch.joined("logprobs").tolist()
        row["versions"] = branch.joined("versions").tolist()
    if has_turns:
        row["is_sampled"] = branch.is_response[len(branch.prompt_ids) :].tolist()
    if branch.messages:
        row["messages"] = branch.messages
    if branch.messages and branch is sample.branches[sample.last_branch]:
        row["scored_messages"] = sample.messages
    if sample.failure:
        row["failure"] = sample.failure
    return row
