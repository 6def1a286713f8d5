"""NeMo-RL's settings that take more than a line of nemo_rl.yaml."""

import re
from pathlib import Path
from typing import Any

from nemo_rl_mg.commands.convert import features, nemo_data
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values, as_number, flatten, is_number, under

MEGATRON, DTENSOR, GENERATION = "policy.megatron_cfg", "policy.dtensor_cfg", "policy.generation"


def translate(source: Source, file: Path) -> None:
    source.carry_table()
    if not source.text("policy.model_name"):
        source.refuse("policy.model_name", "it is required")
    tokenizer = "policy.tokenizer.name"
    if source.text(tokenizer).lower() not in ("", source.text("policy.model_name").lower()):
        source.refuse(tokenizer, "the model's own tokenizer is used", source.peek("policy.model_name"))
    source.set("model.dtype", source.choice("policy.precision", {"bfloat16": "auto", "float32": "float32"}))
    prompts, samples = source.count("grpo.num_prompts_per_step"), source.count("grpo.num_generations_per_prompt")
    updates = features.updates(source, "policy.train_global_batch_size", prompts, samples)
    _steps(source, prompts, nemo_data.translate(source, file))
    _rewards(source, _lengths(source))
    _advantage(source)
    _loss(source, updates)
    (_megatron if source.flag(f"{MEGATRON}.enabled") else _dtensor)(source)
    for block in ("policy.sequence_packing", "policy.dynamic_batching"):
        if source.flag(f"{block}.enabled"):
            source.set("train.tokens_per_microbatch", source.count(f"{block}.train_mb_tokens"))
    _generator(source)
    _output(source)


def _steps(source: Source, prompts: int, rows: int | None) -> None:
    steps, epochs = source.count("grpo.max_num_steps"), source.count("grpo.max_num_epochs")
    source.set("train.steps", min(steps, max(1, epochs * (rows // prompts))) if rows else steps)
    if not rows:
        features.note_epochs(source, epochs, prompts, "lower train.steps if that is fewer")


def _lengths(source: Source) -> int:
    total = source.count("policy.max_total_sequence_length")
    engine, prompt, response = (
        min(total, source.count(key) if source.peek(key) else total)
        for key in (f"{GENERATION}.vllm_cfg.max_model_len", "data.max_input_seq_length", f"{GENERATION}.max_new_tokens")
    )
    source.set("data.max_prompt_tokens", prompt)
    source.set("generation.max_new_tokens", response := min(response, engine))
    if prompt + response > engine:
        source.notes.append(
            f"In NeMo-RL a prompt and its response share {engine} tokens. Here the response has {response} whatever "
            "the prompt's length, so fewer are cut off. The model must have room for data.max_prompt_tokens as well."
        )
    return response


def _rewards(source: Source, longest: int) -> None:
    shaping, scaling = "grpo.reward_shaping", "grpo.reward_scaling"
    if source.flag(f"{shaping}.enabled"):
        limit, factor = (
            source.count(f"{shaping}.max_response_length"),
            source.number(f"{shaping}.overlong_buffer_penalty"),
        )
        features.length_penalty(source, f"{shaping}.overlong_buffer_length", limit, factor, longest)
    if source.flag(f"{scaling}.enabled"):
        low, high, new_low, new_high = (
            source.number(f"{scaling}.{side}_{end}") for side in ("source", "target") for end in ("min", "max")
        )
        if high <= low:
            return source.refuse(f"{scaling}.source_max", "it must be above source_min")
        weight = (min(max(1, low), high) - min(max(0, low), high)) * (new_high - new_low) / (high - low)
        source.set("reward", [{"function": "math", "weight": weight}])
        source.set("validation.pass_reward", weight)
        source.notes.append("Rewards are scaled but not shifted. That changes the logged reward, and no advantage.")
    return None


def _advantage(source: Source) -> None:
    name = "grpo.adv_estimator.name"
    if source.peek(name) == "gae":
        features.critic(source, name)
    elif source.choice(name, {"grpo": True, "reinforce_plus_plus": False}):
        for own, ours in (("normalize_rewards", "divide_by_std"), ("use_leave_one_out_baseline", "leave_one_out")):
            source.get(f"grpo.{own}")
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
    if source.ours.get("algorithm.kl_coef") and source.flag(key := "loss_fn.use_on_policy_kl_approximation"):
        source.refuse(key, "the KL term has no importance weight here", False)
    if source.get(key := "grpo.seq_logprob_error_threshold") is not None:
        source.carry(key, "algorithm.outlier_error")
        source.set("algorithm.max_outlier_share", 1)
    if source.flag("loss_fn.use_importance_sampling_correction"):
        prefix = "loss_fn.truncated_importance_sampling"
        kind = source.choice(f"{prefix}_type", {"tis": "truncate", "icepop": "mask", None: ""})
        source.set_all("algorithm", importance=kind or "truncate", importance_level=level, importance_max=None)
        if kind:
            source.carry(f"{prefix}_ratio", "algorithm.importance_max")
            source.set("algorithm.importance_min", source.number(f"{prefix}_ratio_min"))


def _megatron(source: Source) -> None:
    if source.flag(key := f"{MEGATRON}.peft.enabled"):
        features.lora(source, key, False)
    dtypes = {"fp64": "float64", "fp32": "float32", None: "model"}
    source.set("model.router_dtype", source.choice(f"{MEGATRON}.moe_router_dtype", dtypes))
    source.set("optimizer.max_grad_norm", source.number(f"{MEGATRON}.optimizer.clip_grad") or None)
    source.get("policy.max_grad_norm")
    source.pass_through(f"{MEGATRON}.model_overrides", "model.megatron")
    scheduler = f"{MEGATRON}.scheduler"
    for end in ("start", "end"):
        if source.number(key := f"{scheduler}.{end}_weight_decay") != source.number(f"{scheduler}.start_weight_decay"):
            source.refuse(key, "weight decay is constant here", source.peek(f"{scheduler}.start_weight_decay"))
    source.get(f"{MEGATRON}.optimizer.weight_decay")
    if source.number(f"{scheduler}.lr_warmup_iters"):
        source.carry(f"{scheduler}.lr_warmup_init", "optimizer.warmup_start_lr")
    if source.peek(f"{scheduler}.lr_decay_style") != "constant":
        source.carry(f"{MEGATRON}.optimizer.min_lr", "optimizer.min_lr")
        if source.number(key := f"{scheduler}.lr_decay_iters") not in (0, source.ours["train.steps"]):
            source.refuse(key, "the rate falls over the whole run here", source.ours["train.steps"])


def _dtensor(source: Source) -> None:
    if source.flag(key := f"{DTENSOR}.lora_cfg.enabled"):
        features.lora(source, key, False)
    source.get(f"{DTENSOR}.enabled")
    source.set("optimizer.max_grad_norm", source.number("policy.max_grad_norm") or None)
    features.betas(source, "policy.optimizer.kwargs.betas")
    features.note_torch_decay(source)
    _torch_schedule(source)
    sizes = {name: source.count(f"{DTENSOR}.{name}_parallel_size") for name in ("tensor", "context", "expert")}
    features.fully_sharded(source, **sizes)


def _torch_schedule(source: Source) -> None:
    key, lr = "policy.scheduler", source.number("policy.optimizer.kwargs.lr")
    alone = {name: source.get(f"{key}.{name}") for name in under(source.given, key)}
    listed = source.get(key) or ([alone] if alone else [])
    stages: list[Values] = [flatten(stage) for stage in listed] if isinstance(listed, list) else [{}]
    milestones = stages.pop().get("milestones") if stages and "milestones" in stages[-1] else []
    kinds = [str(stage.get("name")).rpartition(".")[2] for stage in stages]

    def option(stage: int, name: str, default: Any) -> Any:
        value = as_number(stages[stage].get(f"kwargs.{name}", default))
        return value if is_number(value) else -1

    warmup = 0
    if kinds[:1] == ["LinearLR"] and option(0, "end_factor", 1) == 1 and option(0, "start_factor", 1 / 3) >= 0:
        warmup, start = option(0, "total_iters", 5), float(f"{lr * option(0, 'start_factor', 1 / 3):.12g}")
        source.set("optimizer.warmup_steps", warmup, key)
        source.set("optimizer.warmup_start_lr", start, key)
        kinds = kinds[1:]
    rest = source.ours["train.steps"] - warmup
    is_cosine = kinds == ["CosineAnnealingLR"] and option(-1, "T_max", None) == rest
    is_constant = not kinds or (kinds == ["ConstantLR"] and option(-1, "factor", 1 / 3) == 1)
    if is_cosine:
        source.set("optimizer.schedule", "cosine")
        source.set("optimizer.min_lr", option(-1, "eta_min", 0), key)
    if not (is_cosine or is_constant) or milestones not in ([], [warmup]):
        source.refuse(
            key,
            "a schedule here is a LinearLR up to the full rate, then from its end either a ConstantLR of factor 1 or "
            f"a CosineAnnealingLR over the other {rest} steps",
            None,
        )


def _generator(source: Source) -> None:
    engine = f"{GENERATION}.vllm_cfg"
    if source.text(f"{GENERATION}.backend") == "vllm":
        tensor, expert = (source.count(f"{engine}.{name}_parallel_size") for name in ("tensor", "expert"))
        has_whole_experts = source.flag(f"{engine}.enable_expert_parallel") or expert > 1
        features.engine_layout(source, tensor, max(1, expert // tensor), has_whole_experts)
        if source.flag(f"{engine}.enforce_eager"):
            source.set("generation.vllm.enforce_eager", True)
        source.pass_through(f"{GENERATION}.vllm_kwargs", "generation.vllm")
    else:
        source.notes.append("vLLM generates here. Set generation.tensor_parallel if the model needs it.")
    if source.text(key := f"{engine}.precision") not in ("", source.peek("policy.precision")):
        source.refuse(key, "the generator has the trainer's precision", source.peek("policy.precision"))
    if not source.flag(f"{GENERATION}.colocated.enabled"):
        resources = f"{GENERATION}.colocated.resources"
        key = source.first_given(f"{resources}.gpus_per_node", "cluster.gpus_per_node")
        source.set("generation.dedicated_devices", source.count(key) * source.count(f"{resources}.num_nodes"), key)
    if source.flag("grpo.async_grpo.enabled"):
        source.carry("grpo.async_grpo.max_trajectory_age_steps", "train.max_staleness")


def _output(source: Source) -> None:
    if source.flag("checkpointing.enabled"):
        keep = source.get("checkpointing.keep_top_k") and source.count("checkpointing.keep_top_k")
        is_by_metric = keep and source.get("checkpointing.metric_name") and source.ours.get("data.validation")
        source.set_all("output", **({"keep_best": keep, "keep_last": 1} if is_by_metric else {"keep_last": keep}))
        if limit := source.text(key := "checkpointing.checkpoint_must_save_by"):
            if found := re.fullmatch(r"(\d\d?):(\d\d?):(\d\d?):(\d\d?)", limit):
                days, hours, minutes, seconds = map(int, found.groups())
                source.set("train.time_limit_minutes", (days * 24 + hours) * 60 + minutes + seconds / 60, key)
            else:
                source.refuse(key, "it must be DD:HH:MM:SS")
    else:
        source.set("output.save_every", None)
    for tracker, names in (("wandb", "project name"), ("mlflow", "tracking_uri experiment_name run_name")):
        if source.label(f"logger.{tracker}_enabled") == "True":
            labels = {name: source.label(f"logger.{tracker}.{name}") for name in names.split()}
            source.set(f"tracking.{tracker}", {name: label for name, label in labels.items() if label})
    source.set("tracking.tensorboard", source.label("logger.tensorboard_enabled") == "True")
