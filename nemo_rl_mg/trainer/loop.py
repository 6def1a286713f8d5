"""The loop."""

from functools import partial

from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.loss import policy_loss
from nemo_rl_mg.algorithms.updates import minibatches, needs_old_pass
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.trainer.run import Run


def run_steps(run: Run) -> None:
    recipe, algorithm = run.recipe, run.recipe.algorithm
    loss = partial(policy_loss, algorithm)
    wanted = {"unfiltered": algorithm.kl_in_loss > 0, "entropy": algorithm.entropy_coef > 0}

    for step in run.steps():
        with run.timing("generation"):
            batch = run.generate(step)  # sends the new weights, samples, and scores
        with run.timing("logprobs"):
            batch = with_starting_logprobs(batch, run)
        batch = with_advantages(batch, recipe)
        with run.timing("training"):
            updates = [run.policy.update(part, loss, **wanted) for part in minibatches(batch, recipe)]
        run.finish_step(step, batch, [mismatch.summarise(update) for update in updates])


def with_starting_logprobs(batch: Batch, run: Run) -> Batch:
    """Those of the old policy and the reference, where they are needed."""
    algorithm, logprobs, fields = run.recipe.algorithm, run.policy.logprobs, {}
    if needs_old_pass(run.recipe):
        fields["old_logprobs"] = logprobs(batch)
    if algorithm.kl_in_reward:
        fields["old_unfiltered"] = logprobs(batch, unfiltered=True)
    if algorithm.kl_coef:
        fields["reference_logprobs"] = logprobs(batch, reference=True)
    return batch.with_token_fields(**fields)
