"""verl's settings that take more than a line of verl.yaml."""

import re

from nemo_rl_mg.commands.convert import features, verl_critic, verl_distillation, verl_sft, verl_trainer
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values, nest, under
from nemo_rl_mg.commands.convert.verl_trainer import ACTOR, MODEL

ROLLOUT = "actor_rollout_ref.rollout"
IMAGE_DATA = re.compile(r"geo3k|geometry3k|clevr|refcoco", re.IGNORECASE)
ADVANTAGES: dict[str, Values] = {
    "grpo": {},
    "grpo_vectorized": {},
    "rloo": {"leave_one_out": True, "divide_by_std": False},
    "rloo_vectorized": {"leave_one_out": True, "divide_by_std": False},
    "reinforce_plus_plus": {"advantage": "return"},
}
LOSSES: dict[str, Values] = {
    "vanilla": {},
    "gspo": {"ratio": "sequence", "aggregation": "sequence_mean"},
    "cispo": {"loss": "cispo"},
}
AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "fixed_length",
}
LENGTH_PENALTIES = (
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
    "custom_reward_function.overlong_buffer",
)
KL_ESTIMATORS = {"low_var_kl": "k3", "k3": "k3", "kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2"}


def translate(source: Source) -> None:
    engine = verl_trainer.engine_of(source)
    is_sft = verl_sft.is_sft(source.given)
    if is_sft:
        verl_sft.rename(source, engine)
    source.carry_table()
    prompts = source.count("data.train_batch_size")
    steps = _steps(source, prompts)
    _data(source)
    verl_trainer.translate(source, engine, steps)
    if source.flag(f"{ACTOR}.use_dynamic_bsz"):
        tokens = source.count(f"{ACTOR}.ppo_max_token_len_per_gpu") * source.ours["parallel.context"]
        source.set("train.tokens_per_microbatch", tokens)
    if is_sft:
        verl_sft.translate(source, steps)
    else:
        _on_own_samples(source, engine, prompts, steps)
    _checkpoints(source)
    _tracking(source)


def _on_own_samples(source: Source, engine: str, prompts: int, steps: int | None) -> None:
    features.updates(source, f"{ACTOR}.ppo_mini_batch_size", prompts)
    _prompts(source)
    length_key = f"{ROLLOUT}.response_length"
    if source.get(length_key) is None:
        length_key = "data.max_response_length"
    longest = source.count(length_key)
    source.set("generation.max_new_tokens", longest)
    _validation(source, steps)
    _reward(source, longest)
    _generator(source)
    if source.flag("distillation.enabled"):
        verl_distillation.translate(source)
        source.drop("algorithm.overlong_share")
        source.set_all("algorithm", aggregation=source.choice(f"{ACTOR}.loss_agg_mode", AGGREGATIONS))
        _importance(source)
        source.ours.setdefault("reward", "math")
        return
    if source.peek("algorithm.adv_estimator") == "gae":
        source.get("algorithm.adv_estimator")
        verl_critic.translate(source, engine, steps)
    else:
        _advantage(source)
    _dynamic_sampling(source, prompts)
    _loss(source, longest)
    _kl(source)
    _importance(source)


def _steps(source: Source, prompts: int) -> int | None:
    """None if the source gives only epochs."""
    epochs = source.count("trainer.total_epochs")
    if source.get("trainer.total_training_steps") is None:
        features.note_epochs(source, epochs, prompts, "train.steps is NOT set: set it to that")
        return None
    steps = source.count("trainer.total_training_steps")
    source.set("train.steps", steps)
    if steps > epochs:  # else the epochs can't end first, since each is at least a step
        features.note_epochs(source, epochs, prompts, "lower train.steps if that is fewer")
    return steps


def _data(source: Source) -> None:
    if not source.get("data.train_files"):
        source.refuse("data.train_files", "it is required")
    elif IMAGE_DATA.search(str(source.get("data.train_files"))):
        source.refuse("data.train_files", f"this data set has images, and {features.ONLY_TEXT}")
    if source.text(f"{MODEL}.custom_chat_template"):
        source.carry(f"{MODEL}.custom_chat_template", "data.chat_template")
    source.pass_through("data.apply_chat_template_kwargs", "data.chat_template_options")


def _prompts(source: Source) -> None:
    if not source.flag("data.filter_overlong_prompts"):
        source.set("data.long_prompts", "refuse")
        if source.text("data.truncation") != "error":
            source.notes.append("verl cuts a long prompt. Here it stops the run, or data.long_prompts=drop skips it.")
    if source.text("data.prompt_key") != "prompt":
        source.carry("data.prompt_key", "data.prompt_column")
    if source.get("data.seed") is not None:
        source.carry("data.seed", "train.seed")


def _validation(source: Source, steps: int | None) -> None:
    every = source.number("trainer.test_freq")
    if not source.peek("data.val_files"):
        return
    if every <= 0:
        if not source.flag("trainer.val_before_train"):
            return
        every = steps or features.NEVER
    source.carry("data.val_files", "data.validation")
    source.set("validation.every", every, "trainer.test_freq")
    source.carry(f"{ROLLOUT}.val_kwargs.n", "validation.samples_per_prompt")
    if source.flag(f"{ROLLOUT}.val_kwargs.do_sample"):
        for name in ("temperature", "top_p", "top_k"):
            source.carry(f"{ROLLOUT}.val_kwargs.{name}", f"validation.{name}")


def _reward(source: Source, longest: int) -> None:
    path = source.first_given("reward.custom_reward_function.path", "custom_reward_function.path")
    file = source.text(path)
    if file:
        section = path.removesuffix(".path")
        function = file.removeprefix("pkg://") + ":" + source.text(f"{section}.name", "compute_score")
        names = under(source.given, f"{section}.reward_kwargs")
        options = nest({name: source.get(f"{section}.reward_kwargs.{name}") for name in names})
        source.set("reward", [{"function": function, "options": options}] if options else function, path)
    else:
        source.notes.append(
            "verl picks a grader by each row's data_source. The reward here is our `math`, 1 or 0, which is more "
            "lenient about the answer's format. For data that is not math, name your own function."
        )
    manager = source.first_given("reward.reward_manager.name", "reward_manager.name", "reward_model.reward_manager")
    may_penalise = source.choice(manager, {"dapo": True, "naive": False, "prime": False, None: True})
    for section in LENGTH_PENALTIES:
        if may_penalise and source.flag(f"{section}.enable"):
            factor = source.number(f"{section}.penalty_factor")
            features.length_penalty(source, f"{section}.len", limit=longest, factor=factor, longest=longest)
    if not file and "algorithm.overlong_share" in source.ours:
        source.set("reward", [{"function": "math", "weight": 2}])
        source.set("validation.pass_reward", 2)
        source.notes.append(
            "The reward has weight 2 against the length penalty, since verl grades DAPO's data with 1 or -1. "
            "For other data, take the weight away."
        )


def _advantage(source: Source) -> None:
    keys = source.choice("algorithm.adv_estimator", ADVANTAGES)
    source.set_all("algorithm", **keys)
    if keys == ADVANTAGES["grpo"]:
        source.set("algorithm.divide_by_std", source.flag("algorithm.norm_adv_by_std_in_grpo"))
    if "advantage" in keys:
        source.carry("algorithm.gamma", "algorithm.discount")
    elif source.peek(f"{ROLLOUT}.n") == 1:
        source.refuse(f"{ROLLOUT}.n", "a group of one has no advantage here, where verl uses its reward", "2 or more")


def _dynamic_sampling(source: Source, prompts: int) -> None:
    if source.flag("algorithm.filter_groups.enable"):
        batches = source.number("algorithm.filter_groups.max_num_gen_batches")
        rounds_per_batch = max(1, source.number("data.gen_batch_size") / prompts)
        rounds = round(batches * rounds_per_batch)
        if rounds <= 0:  # no limit in verl
            rounds = 100
        source.set_all("algorithm", dynamic_sampling=True, max_sampling_rounds=rounds)
        source.notes.append(
            "Dynamic sampling compares a group's rewards, whatever filter_groups.metric is. After "
            "algorithm.max_sampling_rounds it fills the step with groups of equal rewards."
        )


def _loss(source: Source, longest: int) -> None:
    for side in ("low", "high"):
        key = f"{ACTOR}.clip_ratio_{side}"
        source.carry(f"{ACTOR}.clip_ratio" if source.get(key) is None else key, f"algorithm.clip_{side}")
    keys = source.choice(f"{ACTOR}.policy_loss.loss_mode", LOSSES)
    if keys == LOSSES["vanilla"]:
        source.carry(f"{ACTOR}.clip_ratio_c", "algorithm.dual_clip")
    if "aggregation" not in keys:
        keys = keys | {"aggregation": source.choice(f"{ACTOR}.loss_agg_mode", AGGREGATIONS)}
    source.set_all("algorithm", **keys)
    divisor = f"{ACTOR}.loss_scale_factor"
    if keys["aggregation"] == "fixed_length" and source.number(divisor) not in (0, longest):
        source.refuse(divisor, "the divisor is the longest response here", longest)
    if keys["aggregation"] == "token_mean":
        source.notes.append("The token mean is over the whole update. Older verl takes it within each micro-batch.")


def _kl(source: Source) -> None:
    in_loss = source.flag(f"{ACTOR}.use_kl_loss")
    in_reward = source.flag("algorithm.use_kl_in_reward")
    if in_loss and in_reward:
        source.refuse("algorithm.use_kl_in_reward", "the KL penalty is in the loss or the reward, not both", False)
    if in_loss:
        source.carry(f"{ACTOR}.kl_loss_coef", "algorithm.kl_coef")
        estimator = source.choice(f"{ACTOR}.kl_loss_type", KL_ESTIMATORS)
    elif in_reward:
        source.carry("algorithm.kl_ctrl.kl_coef", "algorithm.kl_coef")
        estimator = source.choice("algorithm.kl_penalty", KL_ESTIMATORS)
    else:
        return
    source.set_all("algorithm", kl_in="loss" if in_loss else "reward", kl_estimator=estimator)
    if estimator == "k3":
        source.set_all("algorithm", kl_input_clamp=20, kl_output_clamp=10)


def _importance(source: Source) -> None:
    section = "algorithm.rollout_correction"
    source.set_all("algorithm", importance="none", outlier_error=None)
    if source.flag(f"{section}.bypass_mode"):
        source.set("algorithm.old_policy", "generator")
        return
    level = source.choice(f"{section}.rollout_is", {"token": "token", "sequence": "sequence", None: None})
    if level:
        source.set_all("algorithm", importance="truncate", importance_level=level)
        source.carry(f"{section}.rollout_is_threshold", "algorithm.importance_max")
        return
    cap = source.number(f"{ACTOR}.tis_imp_ratio_cap")
    if cap > 0:
        source.set_all("algorithm", importance="truncate", importance_max=cap)


def _generator(source: Source) -> None:
    tensor = source.count(f"{ROLLOUT}.tensor_model_parallel_size")
    pipeline = source.count(f"{ROLLOUT}.pipeline_model_parallel_size")
    data = source.count(f"{ROLLOUT}.data_parallel_size")
    expert = source.count(f"{ROLLOUT}.expert_parallel_size")
    features.engine_layout(source, tensor, pipeline, data, has_whole_experts=expert > 1)
    if source.flag(f"{ROLLOUT}.enforce_eager"):
        source.set("generation.vllm.enforce_eager", True)
    if source.choice(f"{ROLLOUT}.quantization", {None: False, "fp8": True}):
        features.engine_fp8(source)
    if source.flag(f"{MODEL}.mtp.enable") and source.flag(f"{MODEL}.mtp.enable_rollout"):
        source.set("generation.speculation", "mtp")
        source.carry(f"{MODEL}.mtp.num_speculative_tokens", "generation.max_draft_tokens")
    if source.text(f"{ROLLOUT}.name") == "vllm":
        source.pass_through(f"{ROLLOUT}.engine_kwargs.vllm", "generation.vllm")
    else:
        source.notes.append("vLLM generates here, whichever engine the source names.")


def _checkpoints(source: Source) -> None:
    every = source.number("trainer.save_freq")
    source.set("output.save_every", every if every > 0 else None, "trainer.save_freq")
    if every > 0:
        source.set("output.keep_last", source.number("trainer.max_actor_ckpt_to_keep") or None)


def _tracking(source: Source) -> None:
    loggers = source.label("trainer.logger") or ""
    source.set("tracking.tensorboard", "tensorboard" in loggers)
    options = {"wandb": ("project", "name"), "mlflow": ("experiment_name", "run_name")}
    for tracker, (project_option, run_option) in options.items():
        if tracker in loggers:
            labels = {
                project_option: source.label("trainer.project_name"),
                run_option: source.label("trainer.experiment_name"),
            }
            source.set(f"tracking.{tracker}", {name: label for name, label in labels.items() if label})
