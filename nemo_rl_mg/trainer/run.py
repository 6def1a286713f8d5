"""A run's workers and records, put together for the loop."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, Self

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.errors import InputError, RunError, StoppedEarly, WorkerDied
from nemo_rl_mg.generation.episodes import Episodes
from nemo_rl_mg.generation.generator import Generator
from nemo_rl_mg.generation.rollouts import Rollouts
from nemo_rl_mg.generation.samples import to_batch
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.resolve import longest_prompt
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.tracking.trackers import Trackers
from nemo_rl_mg.trainer import summaries
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.engines import Engines
from nemo_rl_mg.trainer.inputs import Inputs
from nemo_rl_mg.trainer.saving import Saving
from nemo_rl_mg.trainer.stopping import Stopping
from nemo_rl_mg.trainer.stopwatch import Stopwatch
from nemo_rl_mg.trainer.summaries import prefixed

log = logging.getLogger(__name__)


class Run:
    def __init__(self, recipe: Recipe, inputs: Inputs, directory: RunDirectory, terminal: Terminal, stopping: Stopping):
        self.recipe, self._inputs, self._directory = recipe, inputs, directory
        self._terminal, self._stopping, self.timing = terminal, stopping, Stopwatch()
        self.step = 0  # the last that is done
        self._state: dict[str, Any] = {"identity": inputs.identity, "position": 0, "validation": {}}  # after that step

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._start(exits)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._exits:
            if isinstance(error, StoppedEarly):
                if self.step > self._saving.step:
                    self._saving.start(self.step, self._state)
                self._saving.finish()
                raise StoppedEarly(f"{error} after step {self.step}. Run the same command to go on.") from None
            if isinstance(error, RunError | InputError) and not isinstance(error, WorkerDied):
                self._saving.salvage()

    def steps(self) -> Iterator[int]:
        """Those that are left. After the last, the model is exported."""
        last = self.recipe.train.steps
        with self._terminal.progress(self.step, last):
            if self.step == 0 and self._inputs.validation:
                self._record(0, self._validate(0))
            for step in range(self.step + 1, last + 1):
                self._stopping.check("step", "validation" * self._validates(step))
                self.timing.lap()
                is_profiled = step == self.recipe.output.profile_step
                with (
                    self.policy.profiled(self._directory.path / f"profiles/step_{step:06}")
                    if is_profiled
                    else nullcontext()
                ):
                    yield step
        with self._terminal.stage("Exporting the model"):
            self.policy.export(self._directory.path / "hf", replace=True)
            self._saving.finish()
            self._directory.mark_exported(last, self._inputs.identity)

    def generate(self, step: int) -> Batch:
        self._samples, drawn = self._engines.run(step - 1, self._rollouts.take(step), self._stopping.check)
        scored = summaries.usable(self._samples, self.recipe)
        self._metrics = drawn | summaries.sample_metrics(self._samples, scored)
        return to_batch(scored, step - 1)

    def finish_step(self, step: int, batch: Batch, updates: list[dict[str, float]]) -> None:
        """Validate, record and save. Nothing stops the run between an update and its record."""
        recipe, output = self.recipe, self.recipe.output
        if output.rollouts != "none":
            rows = summaries.rollout_rows(self._samples, batch, self._inputs.chat, output.rollouts == "all")
            self._directory.add_rollouts(step, rows)
        metrics = summaries.update_metrics(batch, updates) | self._metrics
        metrics["generator_restarts"] = self._engines.restarts
        if metrics["outlier_share"] > recipe.algorithm.max_outlier_share:
            raise RunError(
                f"At step {step}, the trainer and the generator disagree on {metrics['outlier_share']:.0%} of the "
                "sequences, which is above algorithm.max_outlier_share."
            )
        validation = self._validate(step) if self._validates(step) else {}
        seconds = self.timing.lap()
        seconds |= summaries.speed_metrics(batch, metrics["flops"], seconds, recipe, self._peak_flops)
        self._record(step, prefixed("train", metrics) | validation | prefixed("timing/train", seconds))
        self.step, self._state = step, self._state | {"position": self._rollouts.position, "validation": validation}

        self._saving.finish(wait=False)
        if output.save_every and (step % output.save_every == 0 or step == recipe.train.steps):
            self._saving.start(step, self._state)
        self._stopping.note("step", seconds["total_step_time"])

    def _start(self, exits: ExitStack) -> None:
        recipe, stage = self.recipe, self._terminal.stage
        rewards = exits.enter_context(RewardPool(recipe, self._directory.path / "logs/rewards.log"))
        self._stopping.check()
        with stage("Starting Ray"):
            cluster = exits.enter_context(Cluster(recipe))
            self._stopping.listen()
        with stage(f"Starting the generator ({recipe.generation.backend} on {recipe.cluster.device})"):
            self._generator = exits.enter_context(Generator(cluster, self._inputs.chat.stop_ids))
            cluster.trainers.submit("run", runtime.prepare, [(recipe.cluster.device,)] * recipe.trainer_ranks)
            self._generator.wait_until_started()
            if not recipe.generation.dedicated_devices:
                self._generator.sleep()
        with stage(f"Starting the trainer ({recipe.trainer_ranks} × {recipe.cluster.device}, {recipe.model.dtype})"):
            started = time.monotonic()
            self.policy = exits.enter_context(Policy(recipe, cluster=cluster))
        self._peak_flops = self.policy.workers.call("peak_flops")[0]
        self._saving = Saving(recipe, self._directory.checkpoints, {"policy": self.policy}, self._stopping)
        exits.callback(self._saving.abandon)
        if resumed := self._saving.restore():
            log.info("Going on from %s", resumed.folder)
            self.step, self._state = resumed.step, {key: resumed.state[key] for key in self._state}
        self._directory.begin_at(self.step)
        self._trackers = exits.enter_context(Trackers(recipe))
        self._episodes = Episodes(recipe, self._inputs.chat, rewards, self._generator, longest_prompt(recipe))
        self._rollouts = Rollouts(recipe, self._episodes, self._inputs.train, self._state["position"])
        self._engines: Engines = Engines(self.policy, self._generator, self.timing)
        self._stopping.note("loading", time.monotonic() - started)

    def _validates(self, step: int) -> bool:
        is_due = step % self.recipe.validation.every == 0 or step == self.recipe.train.steps
        return is_due and bool(self._inputs.validation)

    def _validate(self, step: int) -> dict[str, float]:
        async def play() -> Any:
            return await asyncio.gather(
                *(self._episodes.play_group(prompt, step) for prompt in self._inputs.validation)
            )

        started = time.monotonic()
        with self.timing("validation"):
            metrics = summaries.validation_metrics(
                self._engines.run(step, play(), None if step else self._stopping.check), self.recipe
            )
        self._stopping.note("validation", time.monotonic() - started)
        if step == 0 and self.recipe.output.best_metric.removeprefix("validation/") not in metrics:
            raise InputError(f"output.best_metric must be one of validation/{{{', '.join(metrics)}}}.")
        return prefixed("validation", metrics)

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self._directory.add_metrics(step, metrics)
        self._trackers.send(step, metrics)
        self._terminal.show(step, metrics)
