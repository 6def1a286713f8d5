"""verl's PPO."""

from nemo_rl_mg.commands.convert import features, verl_trainer
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.verl_trainer import ACTOR, MODEL

# The critic's sections, and the actor's that have the same keys. The first that matches holds.
AS_THE_ACTORS = {
    "critic.model.fsdp_config": f"{ACTOR}.fsdp_config",
    "critic.fsdp": f"{ACTOR}.fsdp_config",
    "critic.model": MODEL,
    "critic": ACTOR,
}


def translate(source: Source, engine: str, steps: int | None) -> None:
    source.set("algorithm.name", "ppo")
    source.carry("algorithm.gamma", "algorithm.discount")
    source.carry("algorithm.lam", "algorithm.gae_lambda")
    source.carry("critic.cliprange_value", "algorithm.value_clip")
    # verl counts steps from 1, and the policy learns in the one that this names.
    warmup = max(0, source.number("trainer.critic_warmup") - 1)
    source.set("algorithm.critic_warmup_steps", warmup, "trainer.critic_warmup")
    if source.get("critic.enable") is False:
        source.refuse("critic.enable", "GAE needs a critic", True)
    for name in ("ppo_mini_batch_size", "loss_agg_mode"):
        features.require_same(source, f"critic.{name}", f"{ACTOR}.{name}", "the critic's is the policy's here")

    defaults = {f"{MODEL}.path": source.peek(f"{MODEL}.path"), f"{ACTOR}.optim.lr": 1e-5}
    critic = source.split_off(AS_THE_ACTORS, defaults)
    critic.carry_table()
    verl_trainer.translate(critic, engine, steps)
    features.adopt_critic(source, critic)
