"""verl's settings that take more than a line of verl.yaml."""

from typing import Any

from nemo_rl_mg.commands.convert import features
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import nest, under

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
OPTIMIZER = f"{ACTOR}.optim"
ENGINES = {"dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp", "veomni": "veomni", "megatron": "megatron"}
CONFIGS = {
    **{f"{name}_trainer": "fsdp" for name in ("ppo", "dapo")},
    **{f"{name}_megatron_trainer": "megatron" for name in ("ppo", "dapo")},
}
ADVANTAGES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("grpo", "grpo_vectorized")},
    **{name: {"leave_one_out": True, "divide_by_std": False} for name in ("rloo", "rloo_vectorized")},
    "reinforce_plus_plus": {"advantage": "return"},
}
LOSSES: dict[str, dict[str, Any]] = {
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
    *(f"{section}.reward_kwargs.overlong_buffer_cfg" for section in ("reward", "reward_model")),
    *(f"{section}.overlong_buffer" for section in ("reward_model", "custom_reward_function")),
)
KL_ESTIMATORS = {"low_var_kl": "k3", "k3": "k3", "kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2"}


def translate(source: Source) -> None:
    source.carry_table()
    if not source.text(key := f"{MODEL}.path"):
        source.refuse(key, "it is required")
    for key in (f"{MODEL}.lora_rank", f"{MODEL}.lora.rank"):
        if source.number(key):
            features.lora(source, key, 0)
    prompts, longest = source.count("data.train_batch_size"), source.count("data.max_response_length")
    features.updates(source, f"{ACTOR}.ppo_mini_batch_size", prompts)
    steps = _steps(source, prompts)
    _data(source, steps)
    _reward(source, longest)
    _advantage(source, prompts)
    _loss(source, longest)
    _kl(source)
    _importance(source)
    engine = _engine(source)
    _optimizer(source, engine, steps)
    (_megatron if engine == "megatron" else _sharded)(source, engine)
    if source.flag(f"{ACTOR}.use_dynamic_bsz"):
        tokens = source.count(f"{ACTOR}.ppo_max_token_len_per_gpu") * source.ours["parallel.context"]
        source.set("train.tokens_per_microbatch", tokens)
    _generator(source)
    _output(source)


def _steps(source: Source, prompts: int) -> int | None:
    epochs = source.count("trainer.total_epochs")
    if source.get(key := "trainer.total_training_steps") is None:
        features.note_epochs(source, epochs, prompts, "train.steps is NOT set: set it to that")
        return None
    source.set("train.steps", steps := source.count(key))
    if steps > epochs:
        features.note_epochs(source, epochs, prompts, "lower train.steps if that is fewer")
    return steps


def _data(source: Source, steps: int | None) -> None:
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
    every = source.number("trainer.test_freq")
    if source.peek("data.val_files") and (every > 0 or source.flag("trainer.val_before_train")):
        source.carry("data.val_files", "data.validation")
        source.set("validation.every", every if every > 0 else steps or features.NEVER, "trainer.test_freq")
        source.carry(f"{ROLLOUT}.val_kwargs.n", "validation.samples_per_prompt")
        for name in ("temperature", "top_p", "top_k") if source.flag(f"{ROLLOUT}.val_kwargs.do_sample") else ():
            source.carry(f"{ROLLOUT}.val_kwargs.{name}", f"validation.{name}")


def _reward(source: Source, longest: int) -> None:
    path = source.first_given("reward.custom_reward_function.path", "custom_reward_function.path")
    if file := source.text(path):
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
            features.length_penalty(
                source, f"{section}.len", longest, source.number(f"{section}.penalty_factor"), longest
            )
    if not file and "algorithm.overlong_share" in source.ours:
        source.set("reward", [{"function": "math", "weight": 2}])
        source.set("validation.pass_reward", 2)
        source.notes.append(
            "The reward has weight 2 against the length penalty, since verl grades DAPO's data with 1 or -1. "
            "For other data, take the weight away."
        )


def _advantage(source: Source, prompts: int) -> None:
    if source.peek(key := "algorithm.adv_estimator") == "gae":
        return features.critic(source, key)
    source.set_all("algorithm", **(keys := source.choice(key, ADVANTAGES)))
    if not keys:
        source.set("algorithm.divide_by_std", source.flag("algorithm.norm_adv_by_std_in_grpo"))
    if "advantage" in keys:
        source.carry("algorithm.gamma", "algorithm.discount")
    elif source.peek(f"{ROLLOUT}.n") == 1:
        source.refuse(f"{ROLLOUT}.n", "a group of one has no advantage here, where verl uses its reward", "2 or more")
    if source.flag("algorithm.filter_groups.enable"):
        batches = source.number("algorithm.filter_groups.max_num_gen_batches")
        rounds = round(batches * max(1, source.number("data.gen_batch_size") / prompts))
        source.set_all("algorithm", dynamic_sampling=True, max_sampling_rounds=rounds if rounds > 0 else 100)
        source.notes.append(
            "Dynamic sampling compares a group's rewards, whatever filter_groups.metric is. After "
            "algorithm.max_sampling_rounds it fills the step with groups of equal rewards."
        )
    return None


def _loss(source: Source, longest: int) -> None:
    for side in ("low", "high"):
        key = f"{ACTOR}.clip_ratio_{side}"
        source.carry(f"{ACTOR}.clip_ratio" if source.get(key) is None else key, f"algorithm.clip_{side}")
    keys = source.choice(f"{ACTOR}.policy_loss.loss_mode", LOSSES)
    if not keys:
        source.carry(f"{ACTOR}.clip_ratio_c", "algorithm.dual_clip")
    keys = (
        keys if "aggregation" in keys else keys | {"aggregation": source.choice(f"{ACTOR}.loss_agg_mode", AGGREGATIONS)}
    )
    source.set_all("algorithm", **keys)
    if keys["aggregation"] == "fixed_length" and source.number(key := f"{ACTOR}.loss_scale_factor") not in (0, longest):
        source.refuse(key, "the divisor is the longest response here", longest)
    if keys["aggregation"] == "token_mean":
        source.notes.append("The token mean is over the whole update. Older verl takes it within each micro-batch.")


def _kl(source: Source) -> None:
    in_loss, in_reward = source.flag(f"{ACTOR}.use_kl_loss"), source.flag("algorithm.use_kl_in_reward")
    if in_loss and in_reward:
        source.refuse("algorithm.use_kl_in_reward", "the KL penalty is in the loss or the reward, not both", False)
    if in_loss or in_reward:
        source.carry(f"{ACTOR}.kl_loss_coef" if in_loss else "algorithm.kl_ctrl.kl_coef", "algorithm.kl_coef")
        estimator = source.choice(f"{ACTOR}.kl_loss_type" if in_loss else "algorithm.kl_penalty", KL_ESTIMATORS)
        source.set_all("algorithm", kl_in="loss" if in_loss else "reward", kl_estimator=estimator)
        if estimator == "k3":
            source.set_all("algorithm", kl_input_clamp=20, kl_output_clamp=10)


def _importance(source: Source) -> None:
    section = "algorithm.rollout_correction"
    source.set_all("algorithm", importance="none", outlier_error=None)
    if source.flag(f"{section}.bypass_mode"):
        source.set("algorithm.old_policy", "generator")
    elif level := source.choice(f"{section}.rollout_is", {"token": "token", "sequence": "sequence", None: None}):
        source.set_all("algorithm", importance="truncate", importance_level=level)
        source.carry(f"{section}.rollout_is_threshold", "algorithm.importance_max")
    elif (cap := source.number(f"{ACTOR}.tis_imp_ratio_cap")) > 0:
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
    names = ("lr_decay_style",) if engine == "megatron" else ("warmup_style", "lr_scheduler_type")
    style = source.first_given(*(f"{OPTIMIZER}.{name}" for name in names))
    schedule = source.text(style) or ("cosine" if engine == "veomni" else "constant")
    source.set("optimizer.schedule", schedule, style)
    if engine == "veomni" and style not in source.given:
        source.notes.append("The rate follows a cosine, which is the default of verl's VeOmni engine.")
    warmup, ratio = source.number(f"{OPTIMIZER}.lr_warmup_steps"), source.number(f"{OPTIMIZER}.lr_warmup_steps_ratio")
    if steps is None and (schedule != "constant" or (warmup <= 0 < ratio)):
        source.refuse("trainer.total_training_steps", "the rate's schedule needs it, and epochs can't be counted here")
    warmup = warmup if warmup > 0 else int(ratio * (steps or 0))
    source.set("optimizer.warmup_steps", warmup, f"{OPTIMIZER}.lr_warmup_steps")
    if warmup and engine != "fsdp":
        start = "lr_warmup_init" if engine == "megatron" else "lr_start"
        source.set("optimizer.warmup_start_lr", source.number(f"{OPTIMIZER}.{start}"))
    if schedule != "constant":
        name = {"fsdp": "min_lr_ratio", "veomni": "lr_min", "megatron": "min_lr"}[engine]
        floor = source.number(f"{OPTIMIZER}.{name}")
        source.set("optimizer.min_lr", floor * lr if engine == "fsdp" else floor)
        if source.number(key := f"{OPTIMIZER}.lr_decay_steps") not in (0, steps):
            source.refuse(key, "the rate falls over the whole run here", None)
    section = f"{ACTOR}.{'fsdp_config' if engine == 'fsdp' else engine}"
    offloads = [f"{section}.{name}" for name in ("optimizer_offload", "offload_policy", "enable_fsdp_offload")]
    offloads.append(f"{OPTIMIZER}.override_optimizer_config.optimizer_cpu_offload")
    source.set("optimizer.on_host", True in [source.flag(key) for key in offloads])


def _megatron(source: Source, engine: str) -> None:
    section, overrides = f"{ACTOR}.{engine}", f"{ACTOR}.{engine}.override_transformer_config"
    sizes = {
        name: source.count(f"{section}.{name}_model_parallel_size")
        for name in ("tensor", "pipeline", "expert", "virtual_pipeline")
    }
    source.set_all("parallel", **sizes, context=source.count(f"{section}.context_parallel_size"))
    if source.peek(key := f"{section}.expert_tensor_parallel_size") is not None and sizes["expert"] > 1:
        source.carry(key, "parallel.expert_tensor")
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
    names = (
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "veomni.ulysses_parallel_size",
    )
    context = source.count(source.first_given(*(f"{ACTOR}.{name}" for name in names)))
    expert = source.count(f"{ACTOR}.veomni.expert_parallel_size") if engine == "veomni" else 1
    features.fully_sharded(source, context=context, expert=expert)


def _generator(source: Source) -> None:
    tensor, data, expert = (
        source.count(f"{ROLLOUT}.{name}_parallel_size") for name in ("tensor_model", "data", "expert")
    )
    features.engine_layout(source, tensor, data, expert > 1)
    if source.flag(f"{ROLLOUT}.enforce_eager"):
        source.set("generation.vllm.enforce_eager", True)
    if source.text(f"{ROLLOUT}.name") == "vllm":
        source.pass_through(f"{ROLLOUT}.engine_kwargs.vllm", "generation.vllm")
    else:
        source.notes.append("vLLM generates here, whichever engine the source names.")


def _output(source: Source) -> None:
    every = source.number("trainer.save_freq")
    source.set("output.save_every", every if every > 0 else None, "trainer.save_freq")
    if every > 0:
        source.set("output.keep_last", source.number("trainer.max_actor_ckpt_to_keep") or None)
    loggers = source.label("trainer.logger") or ""
    source.set("tracking.tensorboard", "tensorboard" in loggers)
    for tracker, names in (("wandb", ("project", "name")), ("mlflow", ("experiment_name", "run_name"))):
        if tracker in loggers:
            labels = zip(names, map(source.label, ("trainer.project_name", "trainer.experiment_name")), strict=True)
            source.set(f"tracking.{tracker}", {name: label for name, label in labels if label})
