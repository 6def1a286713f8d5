"""The loop."""

from functools import partial

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.loss import policy_loss, value_loss
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.trainer.run import Run


def run_steps(run: Run) -> None:
    recipe, algorithm, policy, critic = run.recipe, run.recipe.algorithm, run.models.policy, run.models.critic
    loss, critic_loss = partial(policy_loss, algorithm), partial(value_loss, algorithm)
    wanted = {"unfiltered": algorithm.kl_in_loss > 0, "entropy": algorithm.entropy_coef > 0}

    for step in run.steps():
        with run.timing("generation"):
            batch = run.draw(step)  # sends the new weights, samples, and scores; or reads demonstrations
        with run.timing("logprobs"):
            batch = run.models.annotate(batch)  # with the old policy, the reference, the critic and the teacher
        batch = with_advantages(batch, recipe)
        with run.timing("training"):
            learn = policy.update if step > algorithm.critic_warmup_steps else policy.evaluate
            updates = [learn(part, loss, **wanted) for part in minibatches(batch, recipe)]
        critic_updates = []
        if critic:
            with run.timing("critic"), critic.on_device():
                critic_updates = [
                    critic.update(part, critic_loss) for part in minibatches(batch, recipe, keep_idle=True)
                ]
        run.finish_step(step, batch, updates, critic_updates)
