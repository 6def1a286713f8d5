"""The loop. docs/architecture.md has a picture of a step."""

import logging
from functools import partial

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.loss import policy_loss, value_loss
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.errors import RunError, WorkerDied
from nemo_rl_mg.rollout.samples import to_batch
from nemo_rl_mg.trainer import summaries
from nemo_rl_mg.trainer.assembly import Rollouts, Run
from nemo_rl_mg.trainer.early_scoring import EARLY_SHARE, score_ended, score_the_rest, scores_early
from nemo_rl_mg.trainer.summaries import Metrics
from nemo_rl_mg.trainer.validation import is_validated, validate

log = logging.getLogger(__name__)


def run_steps(run: Run) -> None:
    """Those that are left, and then the export."""
    steps_done = run.saver.steps_done
    with run.recorder.progress(steps_done):
        if steps_done == 0 and run.inputs.validation:
            run.recorder.record(0, validate(run, 0))
        for step in range(steps_done + 1, run.recipe.train.steps + 1):
            run.stopping.check_before_step(validates=is_validated(run, step))
            with run.recorder.profiling(step):
                run_step(run, step)
    with run.recorder.stage("Exporting the model"):
        run.saver.export()


def run_step(run: Run, step: int) -> None:
    recipe = run.recipe
    timer = run.timer
    version = step - 1  # of the policy: the steps that it has been through
    timer.restart()

    early = None
    if not isinstance(run.source, Rollouts):
        with timer.phase("generation"):
            drawn = run.source.take(step)
    else:
        weight_sync = run.source.weight_sync
        with timer.phase("weight_sync"):
            weight_sync.send_weights(version)
        if scores_early(recipe):
            with timer.phase("generation"):
                ended = weight_sync.generate(run.source.scheduler.first_to_end(step, EARLY_SHARE), run.stopping.check)
            with timer.phase("logprobs"):
                early = score_ended(run.models, ended, version)
        # `take` runs on the rollouts thread, where each group gets its rewards as soon as it ends. After it, colocated
        # engines go to sleep. With a staleness they keep later steps' groups, and dedicated ones go on with those.
        with timer.phase("generation"):
            drawn = weight_sync.generate(run.source.scheduler.take(step), interrupt=run.stopping.check)
        run.stopping.check()  # a signal to every process also ends agents and rewards, whose samples would be missing
        drawn.metrics["generator_restarts"] = weight_sync.engines.restarts
        drawn.metrics["tokens_per_decode_step"] = summaries.tokens_per_decode_step(drawn.samples)
    rewarded = summaries.usable(drawn.samples, recipe, drawn.filtered)
    batch = to_batch(rewarded, version)

    with timer.phase("logprobs"):
        batch = score_the_rest(run.models, batch, early)

    batch = with_advantages(batch, recipe)

    # From here to the save, no signal stops the run: a checkpoint's weights must be those of its step.
    updates = update_policy(run, step, batch)
    critic_updates = update_critic(run, batch)

    metrics = summaries.update_metrics(batch, updates, critic_updates)
    metrics |= drawn.metrics | summaries.sample_metrics(drawn.samples, rewarded)
    metrics["failed_samples"] += len([sample for sample in drawn.filtered if sample.failure])
    run.recorder.record_samples(step, drawn.samples, batch)
    check_agreement(run, step, metrics)  # after the samples are written, since they are the evidence

    run.diagnosis.observe(step, rewarded, batch)

    validation = validate_before_save(run, step) if is_validated(run, step) else {}

    seconds = timer.totals()
    run.recorder.record_step(step, batch, metrics, validation, seconds)
    run.stopping.note("step", seconds["total_step_time"])

    run.saver.save_if_due(step, run.source.position, validation)


def validate_before_save(run: Run, step: int) -> Metrics:
    """A signal to every process ends the agents and rewards that are under way. That must not cost the step."""
    try:
        metrics = validate(run, step)
        if not (run.stopping.is_signalled and metrics["validation/failed_samples"]):
            return metrics
    except RunError as error:
        if isinstance(error, WorkerDied) or not run.stopping.is_signalled:
            raise
    log.warning("The signal cut the validation after step %d short, so it is left out.", step)
    return {}


def update_policy(run: Run, step: int, batch: Batch) -> list[Metrics]:
    """An optimizer step for each mini-batch. While the critic warms up, only their metrics."""
    algorithm = run.recipe.algorithm
    policy = run.models.policy
    update = policy.update if step > algorithm.critic_warmup_steps else policy.evaluate
    loss = partial(policy_loss, algorithm)
    with run.timer.phase("training"):
        return [
            update(minibatch, loss, unfiltered=algorithm.kl_in_loss > 0, entropy=algorithm.entropy_coef > 0)
            for minibatch in minibatches(batch, run.recipe)
        ]


def update_critic(run: Run, batch: Batch) -> list[Metrics]:
    critic = run.models.critic
    if critic is None:
        return []
    loss = partial(value_loss, run.recipe.algorithm)
    with run.timer.phase("critic"), critic.on_device():
        return [critic.update(minibatch, loss) for minibatch in minibatches(batch, run.recipe, keep_idle=True)]


def check_agreement(run: Run, step: int, metrics: Metrics) -> None:
    share = metrics.get("outlier_share", 0)
    if share > run.recipe.algorithm.max_outlier_share:
        raise RunError(
            f"At step {step}, the trainer and the generator disagree on {share:.0%} of the sequences that were "
            "trained on, which is above algorithm.max_outlier_share."
        )
