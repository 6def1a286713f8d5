"""Records a run: its metrics, its samples and its profile, in the run directory, the trackers and the terminal."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.tracking.trackers import Trackers
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.summaries import Metrics, prefixed, speed_metrics

SAMPLED_GROUPS = 4  # that `output.rollouts=sample` writes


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
            means = batch.mean_by_sequence(batch["advantages"].double()).tolist()
            advantages = dict(zip(rewarded, means, strict=False))  # a recipe may have no rewards at all
        if which == "sample":
            first_groups = sorted({sample.prompt.position for sample in samples})[:SAMPLED_GROUPS]
            samples = [sample for sample in samples if sample.prompt.position in first_groups]
        rows = [sample_row(sample, self._chat, advantages.get(sample)) for sample in samples if sample.completions]
        self._directory.add_rollouts(step, rows)


def sample_row(sample: Sample, chat: Chat, advantage: float | None = None) -> dict[str, Any]:
    """A line of a rollouts file."""
    has_turns = len(sample.completions) > 1
    row = {
        "group": sample.prompt.position,
        "prompt": chat.tokenizer.decode(sample.prompt_ids.tolist()),
        "response": chat.decode(sample.response_ids, markup=has_turns),
        "reward": sample.reward,
        "advantage": advantage,
        "finished": sample.finished,
        "prompt_ids": sample.prompt_ids.tolist(),
        "response_ids": sample.response_ids.tolist(),
    }
    if sample.completions[0].versions is not None:  # a demonstration has none
        row["logprobs"] = sample.joined("logprobs").tolist()
        row["versions"] = sample.joined("versions").tolist()
    if has_turns:
        row["is_sampled"] = sample.is_response[len(sample.prompt_ids) :].tolist()
    if sample.failure:
        row["failure"] = sample.failure
    return row
