"""Starts a run's processes in order, resumes it, and hands its parts to the loop."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.inference.pool import start_engines
from nemo_rl_mg.policy.launch import begin_imports
from nemo_rl_mg.resolve.recipe import longest_prompt
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.demonstrations import Demonstrations
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.saved import SavedRollouts
from nemo_rl_mg.rollout.scheduler import RolloutScheduler
from nemo_rl_mg.tracking.terminal import Terminal
from nemo_rl_mg.tracking.trackers import Trackers
from nemo_rl_mg.trainer.agents import start_agents
from nemo_rl_mg.trainer.diagnosis import Diagnosis
from nemo_rl_mg.trainer.directory import RunDirectory
from nemo_rl_mg.trainer.inputs import Inputs
from nemo_rl_mg.trainer.models import Models, start_models
from nemo_rl_mg.trainer.recording import Recorder
from nemo_rl_mg.trainer.saving import Saver
from nemo_rl_mg.trainer.starting import start_from
from nemo_rl_mg.trainer.stopping import Stopping
from nemo_rl_mg.trainer.timer import StepTimer
from nemo_rl_mg.weight_sync.manager import WeightSyncManager, wait_until_ready


@dataclass(frozen=True)
class Rollouts:
    """The parts of a run that samples from its policy."""

    weight_sync: WeightSyncManager
    episodes: Episodes
    scheduler: RolloutScheduler

    @property
    def position(self) -> int:
        return self.scheduler.position


@dataclass(frozen=True)
class Run:
    recipe: ResolvedRecipe
    inputs: Inputs
    models: Models
    source: Rollouts | Demonstrations | SavedRollouts
    timer: StepTimer
    recorder: Recorder
    saver: Saver
    stopping: Stopping
    diagnosis: Diagnosis


@contextmanager
def assemble(
    recipe: ResolvedRecipe, inputs: Inputs, directory: RunDirectory, terminal: Terminal, stopping: Stopping
) -> Iterator[Run]:
    """When the block ends, so do all of the run's processes."""
    with ExitStack() as exits:
        # First, so that a reward function that can't be imported costs no more than this.
        rewards = exits.enter_context(RewardPool.of(recipe, directory.path / "logs/rewards.log"))
        stopping.check()
        with terminal.stage("Starting Ray"):
            cluster = exits.enter_context(Cluster(recipe))
            stopping.listen()

        # Before the engines, so that it ends after them: their event loop runs the episodes.
        agents = exits.enter_context(start_agents(cluster, terminal))
        # Engines come before the models: vLLM starts only if its whole share of a device is free.
        has_engines = recipe.generates and not recipe.train.from_rollouts
        engines = exits.enter_context(start_engines(cluster, inputs.chat.stop_ids)) if has_engines else None
        for role, own_recipe in inputs.roles.items():
            begin_imports(cluster, own_recipe, role)
        if engines:
            with terminal.stage(f"Starting the generator ({recipe.generation.backend} on {recipe.cluster.device})"):
                wait_until_ready(engines, recipe)

        loading_started = time.monotonic()
        models = exits.enter_context(start_models(cluster, inputs.roles, terminal))
        saver = exits.enter_context(Saver(recipe, directory, models, inputs.identity, stopping))
        if inputs.start:
            start_from(inputs.start, models, is_resumed=any(directory.checkpoints.newest_first()))
        saver.resume()
        directory.begin_at(saver.steps_done)
        trackers = exits.enter_context(Trackers(recipe))
        recorder = Recorder(recipe, directory, trackers, terminal, inputs.chat, models.policy)
        stopping.note("loading", time.monotonic() - loading_started)

        source: Rollouts | Demonstrations | SavedRollouts
        if engines:
            episodes = Episodes(recipe, inputs.chat, rewards, engines, longest_prompt(recipe), agents)
            scheduler = RolloutScheduler(recipe, episodes, inputs.train, saver.position)
            source = Rollouts(WeightSyncManager(models.policy, engines), episodes, scheduler)
        elif recipe.train.from_rollouts:
            source = SavedRollouts(recipe)
        else:
            source = Demonstrations(inputs.train, recipe.train.prompts_per_step, saver.position)

        with saver.saving_on_stop():
            yield Run(recipe, inputs, models, source, StepTimer(), recorder, saver, stopping, Diagnosis(recipe))
