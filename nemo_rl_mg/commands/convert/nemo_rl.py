"""NeMo-RL's settings that take more than a line of nemo_rl.yaml."""

import re
from pathlib import Path

from nemo_rl_mg.commands.convert import features, nemo_data
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values, as_number, flatten, is_number, under

MEGATRON = "policy.megatron_cfg"
DTENSOR = "policy.dtensor_cfg"
GENERATION = "policy.generation"


def translate(source: Source, file: Path) -> None:
    source.carry_table()
    if not source.text("policy.model_name"):
        source.refuse("policy.model_name", "it is required")
    tokenizer = "policy.tokenizer.name"
    if source.text(tokenizer).lower() not in ("", source.text("policy.model_name").lower()):
        source.refuse(tokenizer, "the model's own tokenizer is used", source.peek("policy.model_name"))
    source.set("model.dtype", source.choice("policy.precision", {"bfloat16": "auto", "float32": "float32"}))
    prompts = source.count("grpo.num_prompts_per_step")
    samples = source.count("grpo.num_generations_per_prompt")
    updates = features.updates(source, "policy.train_global_batch_size", prompts, samples)
    rows = nemo_data.translate(source, file)
    _steps(source, prompts, rows)  # before the schedules, which need train.steps
    longest_response = _lengths(source)
    _reward_shaping(source, longest_response)
    _reward_scaling(source)
    _advantage(source)
    _loss(source, updates)
    if source.flag(f"{MEGATRON}.enabled"):
        _megatron(source)
    else:
        _dtensor(source)
    for block in ("policy.sequence_packing", "policy.dynamic_batching"):
        if source.flag(f"{block}.enabled"):
            source.set("train.tokens_per_microbatch", source.count(f"{block}.train_mb_tokens"))
    _generator(source)
    _checkpoints(source)
    _tracking(source)


def _steps(source: Source, prompts: int, rows: int | None) -> None:
    steps = source.count("grpo.max_num_steps")
    epochs = source.count("grpo.max_num_epochs")
    if rows:
        steps_in_epochs = max(1, epochs * (rows // prompts))
        steps = min(steps, steps_in_epochs)
    else:
        features.note_epochs(source, epochs, prompts, "lower train.steps if that is fewer")
    source.set("train.steps", steps)


def _lengths(source: Source) -> int:
    """Gives the most tokens of a response."""
    total = source.count("policy.max_total_sequence_length")

    def limit(key: str) -> int:
        return min(total, source.count(key)) if source.peek(key) else total

    engine = limit(f"{GENERATION}.vllm_cfg.max_model_len")
    prompt = limit("data.max_input_seq_length")
    response = min(limit(f"{GENERATION}.max_new_tokens"), engine)
    source.set("data.max_prompt_tokens", prompt)
    source.set("generation.max_new_tokens", response)
    if prompt + response > engine:
        source.notes.append(
            f"In NeMo-RL a prompt and its response share {engine} tokens. Here the response has {response} whatever "
            "the prompt's length, so fewer are cut off. The model must have room for data.max_prompt_tokens as well."
        )
    return response


def _reward_shaping(source: Source, longest_response: int) -> None:
    section = "grpo.reward_shaping"
    if source.flag(f"{section}.enabled"):
        limit = source.count(f"{section}.max_response_length")
        factor = source.number(f"{section}.overlong_buffer_penalty")
        features.length_penalty(source, f"{section}.overlong_buffer_length", limit, factor, longest_response)


def _reward_scaling(source: Source) -> None:
    """NeMo-RL clamps a reward to one range, and maps that to another. The weight is what that leaves of 1 - 0."""
    section = "grpo.reward_scaling"
    if not source.flag(f"{section}.enabled"):
        return
    low = source.number(f"{section}.source_min")
    high = source.number(f"{section}.source_max")
    new_low = source.number(f"{section}.target_min")
    new_high = source.number(f"{section}.target_max")
    if high <= low:
        source.refuse(f"{section}.source_max", "it must be above source_min")
        return
    clamped_right = min(max(1, low), high)
    clamped_wrong = min(max(0, low), high)
    weight = (clamped_right - clamped_wrong) * (new_high - new_low) / (high - low)
    source.set("reward", [{"function": "math", "weight": weight}])
    source.set("validation.pass_reward", weight)
    source.notes.append("Rewards are scaled but not shifted. That changes the logged reward, and no advantage.")


def _advantage(source: Source) -> None:
    name = "grpo.adv_estimator.name"
    if source.peek(name) == "gae":
        features.refuse_critic(source, name)
    elif source.choice(name, {"grpo": True, "reinforce_plus_plus": False}):
        for own, ours in (("normalize_rewards", "divide_by_std"), ("use_leave_one_out_baseline", "leave_one_out")):
            source.get(f"grpo.{own}")  # counts as carried over, through the estimator's key
            source.set(f"algorithm.{ours}", source.flag(f"grpo.adv_estimator.{own}"))
        if source.flag("loss_fn.use_kl_in_reward"):
            source.set("algorithm.kl_coef", 0)
            source.notes.append("With use_kl_in_reward, NeMo-RL's GRPO applies no KL penalty at all. Nor does this.")
    else:
        source.set("algorithm.advantage", "return")
        for key in ("grpo.adv_estimator.minus_baseline", "loss_fn.use_kl_in_reward"):
            if source.flag(key):
                source.refuse(key, "REINFORCE++ here whitens each token's reward to come", False)
    if source.flag("grpo.use_dynamic_sampling"):
        rounds = source.count("grpo.dynamic_sampling_max_gen_batches") * source.number("grpo.batch_multiplier")
        source.set_all("algorithm", dynamic_sampling=True, max_sampling_rounds=max(1, round(rounds)))


def _loss(source: Source, updates: int) -> None:
    level = "sequence" if source.flag("loss_fn.sequence_level_importance_ratios") else "token"
    source.set_all(
        "algorithm",
        loss="cispo" if source.flag("loss_fn.use_cispo") else "clipped",
        ratio=level,
        aggregation="token_mean" if source.flag("loss_fn.token_level_loss") else "sequence_mean",
        kl_gradient="score_function",
        importance="none",
        outlier_error=None,
    )
    for key in ("loss_fn.disable_ppo_ratio", "loss_fn.force_on_policy_ratio"):
        if updates > 1 and source.flag(key):  # with one update the ratio is 1, and the gradient the same
            source.refuse(key, "with several updates a step, the ratio is always used", False)
    weighted_kl = "loss_fn.use_on_policy_kl_approximation"
    if source.ours.get("algorithm.kl_coef") and source.flag(weighted_kl):
        source.refuse(weighted_kl, "the KL term has no importance weight here", False)
    threshold = "grpo.seq_logprob_error_threshold"
    if source.get(threshold) is not None:
        source.carry(threshold, "algorithm.outlier_error")
        source.set("algorithm.max_outlier_share", 1)
    if source.flag("loss_fn.use_importance_sampling_correction"):
        prefix = "loss_fn.truncated_importance_sampling"
        kind = source.choice(f"{prefix}_type", {"tis": "truncate", "icepop": "mask", None: ""})
        source.set_all("algorithm", importance=kind or "truncate", importance_level=level, importance_max=None)
        if kind:
            source.carry(f"{prefix}_ratio", "algorithm.importance_max")
            source.set("algorithm.importance_min", source.number(f"{prefix}_ratio_min"))


def _megatron(source: Source) -> None:
    if source.flag(f"{MEGATRON}.peft.enabled"):
        features.refuse_lora(source, f"{MEGATRON}.peft.enabled", off=False)
    dtypes = {"fp64": "float64", "fp32": "float32", None: "model"}
    source.set("model.router_dtype", source.choice(f"{MEGATRON}.moe_router_dtype", dtypes))
    source.set("optimizer.max_grad_norm", source.number(f"{MEGATRON}.optimizer.clip_grad") or None)
    source.get("policy.max_grad_norm")
    source.pass_through(f"{MEGATRON}.model_overrides", "model.megatron")
    _megatron_schedule(source)


def _megatron_schedule(source: Source) -> None:
    scheduler = f"{MEGATRON}.scheduler"
    start_decay = f"{scheduler}.start_weight_decay"
    end_decay = f"{scheduler}.end_weight_decay"
    if source.number(start_decay) != source.number(end_decay):
        source.refuse(end_decay, "weight decay is constant here", source.peek(start_decay))
    source.get(f"{MEGATRON}.optimizer.weight_decay")
    if source.number(f"{scheduler}.lr_warmup_iters"):
        source.carry(f"{scheduler}.lr_warmup_init", "optimizer.warmup_start_lr")
    if source.peek(f"{scheduler}.lr_decay_style") != "constant":
        source.carry(f"{MEGATRON}.optimizer.min_lr", "optimizer.min_lr")
        steps = source.ours["train.steps"]
        decay_steps = f"{scheduler}.lr_decay_iters"
        if source.number(decay_steps) not in (0, steps):
            source.refuse(decay_steps, "the rate falls over the whole run here", steps)


def _dtensor(source: Source) -> None:
    if source.flag(f"{DTENSOR}.lora_cfg.enabled"):
        features.refuse_lora(source, f"{DTENSOR}.lora_cfg.enabled", off=False)
    source.get(f"{DTENSOR}.enabled")
    source.set("optimizer.max_grad_norm", source.number("policy.max_grad_norm") or None)
    features.betas(source, "policy.optimizer.kwargs.betas")
    features.note_torch_decay(source)
    _torch_schedule(source)
    sizes = {name: source.count(f"{DTENSOR}.{name}_parallel_size") for name in ("tensor", "context", "expert")}
    features.fully_sharded(source, **sizes)


def _torch_schedule(source: Source) -> None:
    """A list of PyTorch's schedulers, with the steps at which each takes over in a last item."""
    key = "policy.scheduler"
    lr = source.number("policy.optimizer.kwargs.lr")
    stages = _stages(source, key)
    milestones = []
    if stages and "milestones" in stages[-1]:
        milestones = stages.pop()["milestones"]

    warmup: float = 0
    if stages and _is_warmup(stages[0]):
        stage = stages.pop(0)
        warmup = _option(stage, "total_iters", 5)
        start_lr = lr * _option(stage, "start_factor", 1 / 3)
        source.set("optimizer.warmup_steps", warmup, key)
        source.set("optimizer.warmup_start_lr", float(f"{start_lr:.12g}"), key)  # without the product's rounding error

    rest = source.ours["train.steps"] - warmup
    classes = [_class_name(stage) for stage in stages]
    is_cosine = classes == ["CosineAnnealingLR"] and _option(stages[0], "T_max", None) == rest
    is_constant = not stages or (classes == ["ConstantLR"] and _option(stages[0], "factor", 1 / 3) == 1)
    if is_cosine:
        source.set("optimizer.schedule", "cosine")
        source.set("optimizer.min_lr", _option(stages[0], "eta_min", 0), key)
    if not (is_cosine or is_constant) or milestones not in ([], [warmup]):
        source.refuse(
            key,
            "a schedule here is a LinearLR up to the full rate, then from its end either a ConstantLR of factor 1 or "
            f"a CosineAnnealingLR over the other {rest} steps",
            None,
        )


def _stages(source: Source, key: str) -> list[Values]:
    """The setting is a list of schedulers, or a section that is one."""
    single = {name: source.get(f"{key}.{name}") for name in under(source.given, key)}
    listed = source.get(key)
    if not listed:
        return [flatten(single)] if single else []
    if not isinstance(listed, list):
        return [{}]  # a stage of no known class, which is refused
    return [flatten(stage) for stage in listed]


def _class_name(stage: Values) -> str:
    return str(stage.get("name")).rpartition(".")[2]


def _is_warmup(stage: Values) -> bool:
    if _class_name(stage) != "LinearLR":
        return False
    return _option(stage, "end_factor", 1) == 1 and _option(stage, "start_factor", 1 / 3) >= 0


def _option(stage: Values, name: str, torch_default: float | None) -> float:
    """What is no number gives -1, which is refused wherever it goes."""
    value = as_number(stage.get(f"kwargs.{name}", torch_default))
    return value if is_number(value) else -1


def _generator(source: Source) -> None:
    engine = f"{GENERATION}.vllm_cfg"
    if source.text(f"{GENERATION}.backend") == "vllm":
        tensor = source.count(f"{engine}.tensor_parallel_size")
        pipeline = source.count(f"{engine}.pipeline_parallel_size")
        expert = source.count(f"{engine}.expert_parallel_size")
        has_whole_experts = source.flag(f"{engine}.enable_expert_parallel") or expert > 1
        features.engine_layout(source, tensor, pipeline, max(1, expert // tensor), has_whole_experts)
        if source.flag(f"{engine}.enforce_eager"):
            source.set("generation.vllm.enforce_eager", True)
        source.pass_through(f"{GENERATION}.vllm_kwargs", "generation.vllm")
    else:
        source.notes.append("vLLM generates here. Set generation.tensor_parallel if the model needs it.")
    if source.text(f"{engine}.precision") not in ("", source.peek("policy.precision")):
        source.refuse(
            f"{engine}.precision", "the generator has the trainer's precision", source.peek("policy.precision")
        )
    if not source.flag(f"{GENERATION}.colocated.enabled"):
        resources = f"{GENERATION}.colocated.resources"
        key = source.first_given(f"{resources}.gpus_per_node", "cluster.gpus_per_node")
        source.set("generation.dedicated_devices", source.count(key) * source.count(f"{resources}.num_nodes"), key)
    if source.flag("grpo.async_grpo.enabled"):
        source.carry("grpo.async_grpo.max_trajectory_age_steps", "train.max_staleness")


def _checkpoints(source: Source) -> None:
    if not source.flag("checkpointing.enabled"):
        source.set("output.save_every", None)
        return
    keep = source.get("checkpointing.keep_top_k")
    if keep:
        keep = source.count("checkpointing.keep_top_k")
    if keep and source.get("checkpointing.metric_name") and source.ours.get("data.validation"):
        source.set_all("output", keep_best=keep, keep_last=1)
    else:
        source.set("output.keep_last", keep)
    _time_limit(source)


def _time_limit(source: Source) -> None:
    key = "checkpointing.checkpoint_must_save_by"
    limit = source.text(key)
    if not limit:
        return
    found = re.fullmatch(r"(\d\d?):(\d\d?):(\d\d?):(\d\d?)", limit)
    if not found:
        source.refuse(key, "it must be DD:HH:MM:SS")
        return
    days, hours, minutes, seconds = map(int, found.groups())
    source.set("train.time_limit_minutes", (days * 24 + hours) * 60 + minutes + seconds / 60, key)


def _tracking(source: Source) -> None:
    options = {"wandb": ("project", "name"), "mlflow": ("tracking_uri", "experiment_name", "run_name")}
    for tracker, names in options.items():
        if source.label(f"logger.{tracker}_enabled") == "True":
            labels = {name: source.label(f"logger.{tracker}.{name}") for name in names}
            source.set(f"tracking.{tracker}", {name: label for name, label in labels.items() if label})
    source.set("tracking.tensorboard", source.label("logger.tensorboard_enabled") == "True")
