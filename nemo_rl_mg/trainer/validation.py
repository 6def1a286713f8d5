"""How the policy does on the held-out prompts. The `evaluate` command gives the same metrics."""

import time
from functools import partial

from nemo_rl_mg.algorithms.loss import imitation
from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.config.algorithm import IMITATIONS
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout.demonstrations import Demonstrations, demonstration
from nemo_rl_mg.rollout.samples import Sample, to_batch
from nemo_rl_mg.trainer import summaries
from nemo_rl_mg.trainer.assembly import Rollouts, Run
from nemo_rl_mg.trainer.models import Models
from nemo_rl_mg.trainer.summaries import Metrics


def is_validated(run: Run, step: int) -> bool:
    is_due = step % run.recipe.validation.every == 0 or step == run.recipe.train.steps
    return is_due and bool(run.inputs.validation)


def validate(run: Run, step: int) -> Metrics:
    """With the weights from after this step."""
    started = time.monotonic()
    with run.timer.phase("validation"):
        groups = _held_out_groups(run, step)
        if run.recipe.generates:
            run.recorder.record_validation_samples(step, groups)  # first, since they show why a reward failed
        metrics = validation_metrics(groups, run.recipe, run.models, step)
    run.stopping.note("validation", time.monotonic() - started)

    if step == 0 and run.recipe.output.best_metric not in metrics:
        names = ", ".join(name.removeprefix("validation/") for name in metrics)
        raise InputError(f"output.best_metric must be one of validation/{{{names}}}.")
    return metrics


def has_validation_loss(recipe: Recipe) -> bool:
    """Which is the one metric that needs the trainer's models."""
    return recipe.algorithm.loss in IMITATIONS


def validation_metrics(groups: list[list[Sample]], recipe: ResolvedRecipe, models: Models | None, step: int) -> Metrics:
    samples = [sample for group in groups for sample in group]
    rewarded = summaries.usable(samples, recipe)
    metrics = summaries.sample_metrics(samples, rewarded) | summaries.group_metrics(groups, recipe)
    if has_validation_loss(recipe):
        assert models is not None
        batch = to_batch(rewarded, step)
        batch = batch.with_token_fields(**models.teachers_fields(batch))
        metrics["loss"] = models.policy.evaluate(batch, partial(imitation, recipe.algorithm))["loss"]
    return summaries.prefixed("validation", metrics)


def _held_out_groups(run: Run, step: int) -> list[list[Sample]]:
    prompts = run.inputs.validation
    if isinstance(run.source, Demonstrations):
        return [[demonstration(prompt)] for prompt in prompts]
    assert isinstance(run.source, Rollouts)  # a run from saved rollouts has no validation
    weight_sync = run.source.weight_sync
    # Dedicated engines keep these weights, so this is the next step's sync. Colocated ones will need another.
    with run.timer.phase("validation" if run.recipe.generation.is_colocated else "weight_sync"):
        weight_sync.send_weights(version=step)
    interrupt = run.stopping.check if step == 0 else None  # a later one lies between an update and its save
    return weight_sync.generate(run.source.episodes.roll_out_validation(prompts, step), interrupt)
