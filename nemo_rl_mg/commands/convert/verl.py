"""verl's settings that take more than a line of verl.yaml."""

from nemo_rl_mg.commands.convert import features
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values, nest, under

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
OPTIMIZER = f"{ACTOR}.optim"
ENGINES = {"dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp", "veomni": "veomni", "megatron": "megatron"}
CONFIGS = {
    "ppo_trainer": "fsdp",
    "dapo_trainer": "fsdp",
    "ppo_megatron_trainer": "megatron",
    "dapo_megatron_trainer": "megatron",
}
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
    source.carry_table()
    if not source.text(f"{MODEL}.path"):
        source.refuse(f"{MODEL}.path", "it is required")
    for key in (f"{MODEL}.lora_rank", f"{MODEL}.lora.rank"):
        if source.number(key):
            features.refuse_lora(source, key, off=0)
    prompts = source.count("data.train_batch_size")
    longest = source.count("data.max_response_length")
    features.updates(source, f"{ACTOR}.ppo_mini_batch_size", prompts)
    steps = _steps(source, prompts)
    _data(source)
    _validation(source, steps)
    _reward(source, longest)
    if source.peek("algorithm.adv_estimator") == "gae":
        features.refuse_critic(source, "algorithm.adv_estimator")
    else:
        _advantage(source)
        _dynamic_sampling(source, prompts)
    _loss(source, longest)
    _kl(source)
    _importance(source)
    engine = _engine(source)
    _optimizer(source, engine, steps)
    if engine == "megatron":
        _megatron(source)
    else:
        _sharded(source, engine)
    if source.flag(f"{ACTOR}.use_dynamic_bsz"):
        tokens = source.count(f"{ACTOR}.ppo_max_token_len_per_gpu") * source.ours["parallel.context"]
        source.set("train.tokens_per_microbatch", tokens)
    _generator(source)
    _checkpoints(source)
    _tracking(source)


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
    if not source.flag("data.filter_overlong_prompts"):
        source.set("data.long_prompts", "refuse")
        if source.text("data.truncation") != "error":
            source.notes.append("verl cuts a long prompt. Here it stops the run, or data.long_prompts=drop skips it.")
    if source.text("data.prompt_key") != "prompt":
        source.carry("data.prompt_key", "data.prompt_column")
    if source.get("data.seed") is not None:
        source.carry("data.seed", "train.seed")
    source.pass_through("data.apply_chat_template_kwargs", "data.chat_template_options")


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


def _engine(source: Source) -> str:
    if source.peek("--config-name") is not None and source.choice("--config-name", CONFIGS) == "megatron":
        return "megatron"
    return source.choice("model_engine" if source.peek("model_engine") else f"{ACTOR}.strategy", ENGINES)


def _optimizer(source: Source, engine: str, steps: int | None) -> None:
    lr = source.number(f"{OPTIMIZER}.lr")
    features.betas(source, f"{OPTIMIZER}.betas")
    clip = source.first_given(f"{OPTIMIZER}.clip_grad", f"{ACTOR}.grad_clip")
    source.set("optimizer.max_grad_norm", source.number(clip) or None, clip)
    schedule = _schedule(source, engine)
    _warmup(source, engine, schedule, steps)
    if schedule != "constant":
        _decay(source, engine, lr, steps)
    _optimizer_offload(source, engine)


def _schedule(source: Source, engine: str) -> str:
    if engine == "megatron":
        key = f"{OPTIMIZER}.lr_decay_style"
    else:
        key = source.first_given(f"{OPTIMIZER}.warmup_style", f"{OPTIMIZER}.lr_scheduler_type")
    default = "cosine" if engine == "veomni" else "constant"
    schedule = source.text(key) or default
    source.set("optimizer.schedule", schedule, key)
    if engine == "veomni" and key not in source.given:
        source.notes.append("The rate follows a cosine, which is the default of verl's VeOmni engine.")
    return schedule


def _warmup(source: Source, engine: str, schedule: str, steps: int | None) -> None:
    warmup = source.number(f"{OPTIMIZER}.lr_warmup_steps")
    ratio = source.number(f"{OPTIMIZER}.lr_warmup_steps_ratio")
    needs_steps = schedule != "constant" or (warmup <= 0 and ratio > 0)
    if needs_steps and steps is None:
        source.refuse("trainer.total_training_steps", "the rate's schedule needs it, and epochs can't be counted here")
    if warmup <= 0:
        warmup = int(ratio * (steps or 0))
    source.set("optimizer.warmup_steps", warmup, f"{OPTIMIZER}.lr_warmup_steps")
    if warmup and engine != "fsdp":
        start = "lr_warmup_init" if engine == "megatron" else "lr_start"
        source.set("optimizer.warmup_start_lr", source.number(f"{OPTIMIZER}.{start}"))


def _decay(source: Source, engine: str, lr: float, steps: int | None) -> None:
    if engine == "fsdp":
        min_lr = source.number(f"{OPTIMIZER}.min_lr_ratio") * lr
    elif engine == "veomni":
        min_lr = source.number(f"{OPTIMIZER}.lr_min")
    else:
        min_lr = source.number(f"{OPTIMIZER}.min_lr")
    source.set("optimizer.min_lr", min_lr)
    if source.number(f"{OPTIMIZER}.lr_decay_steps") not in (0, steps):
        source.refuse(f"{OPTIMIZER}.lr_decay_steps", "the rate falls over the whole run here", None)


def _optimizer_offload(source: Source, engine: str) -> None:
    section = f"{ACTOR}.fsdp_config" if engine == "fsdp" else f"{ACTOR}.{engine}"
    keys = [f"{section}.{name}" for name in ("optimizer_offload", "offload_policy", "enable_fsdp_offload")]
    keys.append(f"{OPTIMIZER}.override_optimizer_config.optimizer_cpu_offload")
    flags = [source.flag(key) for key in keys]  # all are read, so that all count as carried over
    source.set("optimizer.on_host", any(flags))


def _megatron(source: Source) -> None:
    section = f"{ACTOR}.megatron"
    overrides = f"{section}.override_transformer_config"
    sizes = {
        name: source.count(f"{section}.{name}_model_parallel_size")
        for name in ("tensor", "pipeline", "expert", "virtual_pipeline")
    }
    source.set_all("parallel", **sizes, context=source.count(f"{section}.context_parallel_size"))
    expert_tensor = f"{section}.expert_tensor_parallel_size"
    if source.peek(expert_tensor) is not None and sizes["expert"] > 1:
        source.carry(expert_tensor, "parallel.expert_tensor")
    elif sizes["expert"] > 1:  # Megatron's default, which a dense model must not be given here
        source.set("parallel.expert_tensor", sizes["tensor"])
    dtypes = {"fp32": "float32", "fp64": "float64", None: "float32"}
    source.set_all(
        "model",
        recompute_activations=source.text(f"{overrides}.recompute_granularity") == "full",
        router_dtype=source.choice(f"{overrides}.moe_router_dtype", dtypes),
        router_aux_loss_coef=source.number(f"{overrides}.moe_aux_loss_coeff"),
        freeze_router=source.flag(f"{MODEL}.override_config.moe_config.freeze_moe_router"),
    )
    source.pass_through(overrides, "model.megatron")


def _sharded(source: Source, engine: str) -> None:
    source.carry(f"{MODEL}.enable_gradient_checkpointing", "model.recompute_activations")
    features.note_torch_decay(source)
    context_key = source.first_given(
        f"{ACTOR}.ulysses_sequence_parallel_size",
        f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size",
        f"{ACTOR}.veomni.ulysses_parallel_size",
    )
    context = source.count(context_key)
    expert = source.count(f"{ACTOR}.veomni.expert_parallel_size") if engine == "veomni" else 1
    features.fully_sharded(source, context=context, expert=expert)


def _generator(source: Source) -> None:
    tensor = source.count(f"{ROLLOUT}.tensor_model_parallel_size")
    pipeline = source.count(f"{ROLLOUT}.pipeline_model_parallel_size")
    data = source.count(f"{ROLLOUT}.data_parallel_size")
    expert = source.count(f"{ROLLOUT}.expert_parallel_size")
    features.engine_layout(source, tensor, pipeline, data, has_whole_experts=expert > 1)
    if source.flag(f"{ROLLOUT}.enforce_eager"):
        source.set("generation.vllm.enforce_eager", True)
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
