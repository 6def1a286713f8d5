"""The critic of NeMo-RL's PPO, and the teacher of its distillation."""

from nemo_rl_mg.commands.convert import features, nemo_trainer
from nemo_rl_mg.commands.convert.source import Source

GAE = "grpo.adv_estimator"


def critic(source: Source) -> None:
    source.set_all("algorithm", name="ppo", kl_in="reward" if source.flag("loss_fn.use_kl_in_reward") else "loss")
    source.carry(f"{GAE}.gae_gamma", "algorithm.discount")
    source.carry("value_loss_fn.cliprange", "algorithm.value_clip")
    source.carry("grpo.policy_training_start_step", "algorithm.critic_warmup_steps")
    _gae_lambda(source)
    batch_size = "train_global_batch_size"
    features.require_same(source, f"value.{batch_size}", f"policy.{batch_size}", "the critic's is the policy's here")

    value = source.split_off({"value": "policy"}, {"policy.model_name": source.peek("policy.model_name")})
    nemo_trainer.rename_automodel(value, "policy")
    value.carry_table()
    nemo_trainer.translate(value, source.ours["train.steps"])
    # Adam undoes a factor on the loss, so all that is left of it is where the gradient is clipped.
    scale = source.number("value_loss_fn.scale")
    if scale <= 0:
        source.refuse("value_loss_fn.scale", "it must be above 0")
    elif value.ours["optimizer.max_grad_norm"]:
        value.ours["optimizer.max_grad_norm"] /= scale
    features.adopt_critic(source, value)


def _gae_lambda(source: Source) -> None:
    both = f"{GAE}.gae_lambda"
    of_policy = both if source.get(f"{both}_policy") is None else f"{both}_policy"
    of_critic = both if source.get(f"{both}_value") is None else f"{both}_value"
    source.carry(of_policy, "algorithm.gae_lambda")
    if source.number(of_critic) != source.number(of_policy):
        source.refuse(of_critic, "the policy and the critic have one lambda here", source.peek(of_policy))


def teacher(source: Source) -> None:
    direction = source.choice("loss_fn.kl_type", {"reverse": "reverse", "forward": "forward"})
    source.drop("algorithm")
    source.set_all("algorithm", name="distill", distill_kl=direction, outlier_error=None)
    source.carry("grpo.topk_logits_k", "algorithm.distill_top_k")
    source.set("reward", "math")
    source.notes.append(
        "The tokens outside the teacher's likeliest count as one in the loss, whatever zero_outside_topk is. "
        "The reward is only reported."
    )

    nemo_trainer.rename_automodel(source, "teacher")
    if not source.text("teacher.model_name"):
        source.refuse("teacher.model_name", "it is required")
    source.carry("teacher.model_name", "teacher.model.name")
    source.set("teacher.model.dtype", source.choice("teacher.precision", nemo_trainer.DTYPES))
    source.pass_through("teacher.hf_config_overrides", "teacher.model.config_overrides")
    if source.flag("teacher.megatron_cfg.enabled"):
        sizes = {
            "tensor": "megatron_cfg.tensor_model_parallel_size",
            "pipeline": "megatron_cfg.pipeline_model_parallel_size",
            "context": "megatron_cfg.context_parallel_size",
            "expert": "megatron_cfg.expert_model_parallel_size",
            "expert_tensor": "megatron_cfg.expert_tensor_parallel_size",
        }
    else:
        sizes = {name: f"dtensor_cfg.{name}_parallel_size" for name in ("tensor", "context", "expert")}
    for name, key in sizes.items():
        source.set(f"teacher.parallel.{name}", source.count(f"teacher.{key}"))
