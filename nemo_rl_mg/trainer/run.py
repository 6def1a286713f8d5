"""A run's workers and records, put together for the loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Self

from nemo_rl_mg.algorithms.loss import imitation
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.algorithm import IMITATIONS
from nemo_rl_mg.config.roles import error_context
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.errors import InputError, RunError, StoppedEarly, WorkerDied
from nemo_rl_mg.inference.generator import Generator
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.policy.launch import prepare_process
from nemo_rl_mg.resolve.recipe import longest_prompt
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.samples import to_batch
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.tracking.trackers import Trackers
from nemo_rl_mg.trainer import summaries
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.engines import Engines
from nemo_rl_mg.trainer.inputs import Inputs
from nemo_rl_mg.trainer.models import Models
from nemo_rl_mg.trainer.saving import Saving
from nemo_rl_mg.trainer.sources import Demonstrations, Generated, Source
from nemo_rl_mg.trainer.stopping import Stopping
from nemo_rl_mg.trainer.stopwatch import Stopwatch
from nemo_rl_mg.trainer.summaries import Metrics, prefixed

log = logging.getLogger(__name__)


class Run:
    def __init__(
        self, recipe: ResolvedRecipe, inputs: Inputs, directory: RunDirectory, terminal: Terminal, stopping: Stopping
    ):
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
                    self.models.policy.profiled(self._directory.path / f"profiles/step_{step:06}")
                    if is_profiled
                    else nullcontext()
                ):
                    yield step
        with self._terminal.stage("Exporting the model"):
            self.models.policy.export(self._directory.path / "hf", replace=True)
            if self.recipe.model.lora:
                self.models.policy.export_adapter(self._directory.path / "adapter", replace=True)
            self._saving.finish()
            self._directory.mark_exported(last, self._inputs.identity)

    def draw(self, step: int) -> Batch:
        self._samples, drawn = self._source.take(step, self._stopping.check)
        scored = summaries.usable(self._samples, self.recipe)
        self._metrics = drawn | summaries.sample_metrics(self._samples, scored)
        return to_batch(scored, step - 1)

    def finish_step(self, step: int, batch: Batch, updates: list[Metrics], critic_updates: list[Metrics]) -> None:
        """Validate, record and save. Nothing stops the run between an update and its record."""
        recipe, output = self.recipe, self.recipe.output
        if output.rollouts != "none":
            rows = summaries.rollout_rows(self._samples, batch, self._inputs.chat, output.rollouts == "all")
            self._directory.add_rollouts(step, rows)
        metrics = summaries.update_metrics(batch, updates, critic_updates) | self._metrics
        if metrics.get("outlier_share", 0) > recipe.algorithm.max_outlier_share:
            raise RunError(
                f"At step {step}, the trainer and the generator disagree on {metrics['outlier_share']:.0%} of the "
                "sequences, which is above algorithm.max_outlier_share."
            )
        validation = self._validate(step) if self._validates(step) else {}
        seconds = self.timing.lap()
        seconds |= summaries.speed_metrics(batch, metrics["flops"], seconds, recipe, self._peak_flops)
        self._record(step, prefixed("train", metrics) | validation | prefixed("timing/train", seconds))
        self.step, self._state = step, self._state | {"position": self._source.position, "validation": validation}

        self._saving.finish(wait=False)
        if output.save_every and (step % output.save_every == 0 or step == recipe.train.steps):
            self._saving.start(step, self._state)
        self._stopping.note("step", seconds["total_step_time"])

    def _start(self, exits: ExitStack) -> None:
        recipe, inputs, stage = self.recipe, self._inputs, self._terminal.stage
        rewards = exits.enter_context(
            RewardPool(recipe.rewards, recipe.scoring, self._directory.path / "logs/rewards.log")
        )
        self._stopping.check()
        with stage("Starting Ray"):
            cluster = exits.enter_context(Cluster(recipe))
            self._stopping.listen()
        generator = exits.enter_context(Generator(cluster, inputs.chat.stop_ids)) if recipe.generates else None
        for role, own in inputs.roles.items():  # they import Megatron while the generator starts
            cluster.trainers(role).submit("run", prepare_process, [(own,)] * recipe.trainer_ranks)
        if generator:
            with stage(f"Starting the generator ({recipe.generation.backend} on {recipe.cluster.device})"):
                generator.wait_until_started()
                if not recipe.generation.dedicated_devices:
                    generator.sleep()
        started, models = time.monotonic(), dict[str, Policy]()
        for role, own in inputs.roles.items():
            setting = f"{own.trainer_ranks} × {own.cluster.device}, {own.model.dtype}"
            if own.cluster.device == "cuda":
                setting += f", {own.model.layer_spec} layers"
            with stage(f"Starting the {role} ({setting})"), error_context(role):
                models[role] = exits.enter_context(Policy(own, cluster=cluster, role=role))
        self.models = Models(**models)
        self._peak_flops = self.models.policy.workers.call("peak_flops")[0]
        self._saving = Saving(recipe, self._directory.checkpoints, self.models.trained, self._stopping)
        exits.callback(self._saving.abandon)
        if resumed := self._saving.restore():
            log.info("Going on from %s", resumed.folder)
            self.step, self._state = resumed.step, {key: resumed.state[key] for key in self._state}
        self._directory.begin_at(self.step)
        self._trackers = exits.enter_context(Trackers(recipe))
        if generator:
            episodes = Episodes(recipe, inputs.chat, rewards, generator, longest_prompt(recipe))
            engines = Engines(self.models.policy, generator, self.timing)
            self._source: Source = Generated(recipe, inputs, self._state["position"], engines, episodes)
        else:
            self._source = Demonstrations(recipe, inputs, self._state["position"])
        self._stopping.note("loading", time.monotonic() - started)

    def _validates(self, step: int) -> bool:
        is_due = step % self.recipe.validation.every == 0 or step == self.recipe.train.steps
        return is_due and bool(self._inputs.validation)

    def _validate(self, step: int) -> Metrics:
        started, algorithm = time.monotonic(), self.recipe.algorithm
        with self.timing("validation"):
            groups = self._source.held_out(step, None if step else self._stopping.check)
            samples = [sample for group in groups for sample in group]
            scored = summaries.usable(samples, self.recipe)
            metrics = summaries.sample_metrics(samples, scored) | summaries.group_metrics(groups, self.recipe)
            if algorithm.loss in IMITATIONS:
                batch = self.models.with_teachers_choices(to_batch(scored, step))
                metrics["loss"] = self.models.policy.evaluate(batch, partial(imitation, algorithm))["loss"]
        self._stopping.note("validation", time.monotonic() - started)
        if step == 0 and self.recipe.output.best_metric.removeprefix("validation/") not in metrics:
            raise InputError(f"output.best_metric must be one of validation/{{{', '.join(metrics)}}}.")
        return prefixed("validation", metrics)

    def _record(self, step: int, metrics: Metrics) -> None:
        self._directory.add_metrics(step, metrics)
        self._trackers.send(step, metrics)
        self._terminal.show(step, metrics)
