"""verl's on-policy distillation."""

from nemo_rl_mg.commands.convert.source import Source

LOSS = "distillation.distillation_loss"
TEACHER = "distillation.teacher_models.teacher_model"
DIRECTIONS = {"forward_kl_topk": "forward"} | dict.fromkeys(("k1", "kl", "k2", "mse", "k3", "low_var_kl"), "reverse")


def translate(source: Source) -> None:
    direction = source.choice(f"{LOSS}.loss_mode", DIRECTIONS)
    source.set_all("algorithm", name="distill", distill_kl=direction)
    source.carry(f"{LOSS}.topk", "algorithm.distill_top_k")
    source.drop("algorithm.entropy_coef")  # which verl leaves out with the task's rewards
    if source.flag(f"{LOSS}.use_task_rewards"):
        source.refuse(f"{LOSS}.use_task_rewards", "a reward is only reported in distillation here", False)
    source.notes.append(
        "The loss is the KL divergence over the teacher's likeliest tokens, with all others counted as one. It is "
        "neither estimated from the sampled token nor clamped."
    )

    for key in source.given:
        if key.startswith("distillation.teacher_models.") and not key.startswith(f"{TEACHER}."):
            source.refuse(key, "there is one teacher here, which is teacher_model")
    if not source.text(f"{TEACHER}.model_path"):
        source.refuse(f"{TEACHER}.model_path", "it is required")
    source.carry(f"{TEACHER}.model_path", "teacher.model.name")
    source.carry(f"{TEACHER}.inference.tensor_model_parallel_size", "teacher.parallel.tensor")
    source.notes.append("The teacher runs on the trainer's devices, so those that verl gives it are not asked for.")
