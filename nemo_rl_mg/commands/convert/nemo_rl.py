"""NeMo-RL's settings that take more than a line of nemo_rl.yaml."""

import re
from pathlib import Path

from nemo_rl_mg.commands.convert import features, nemo_data, nemo_roles, nemo_trainer
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import under
from nemo_rl_mg.errors import InputError

GENERATION = "policy.generation"
# A recipe has one of these sections, which share their keys. Each has the defaults that differ from GRPO's.
ALGORITHMS: dict[str, dict[str, object]] = {
    "grpo": {},
    "ppo": {"grpo.adv_estimator.name": "gae"},
    "distillation": {},
    "sft": {},
}
OTHER_ALGORITHMS = {"dpo": "DPO", "rm": "a reward model's training", "eval": "an evaluation"}


def translate(source: Source, file: Path) -> None:
    algorithm = _algorithm(source)
    source.rename({f"{algorithm}.async_{algorithm}": "grpo.async_grpo", algorithm: "grpo"}, ALGORITHMS[algorithm])
    nemo_trainer.rename_automodel(source, "policy")
    source.carry_table()
    is_sft = algorithm == "sft"
    prompts = source.count("policy.train_global_batch_size" if is_sft else "grpo.num_prompts_per_step")
    source.set("train.prompts_per_step", prompts)
    rows = nemo_data.translate(source, file, is_sft)
    _steps(source, prompts, rows)
    nemo_trainer.translate(source, source.ours["train.steps"])
    if is_sft:
        features.sft(source, longest_row=_length_limit(source, "data.max_input_seq_length"))
    else:
        _on_own_samples(source, algorithm, prompts)
    for block in ("policy.sequence_packing", "policy.dynamic_batching"):
        if source.flag(f"{block}.enabled"):
            source.set("train.tokens_per_microbatch", source.count(f"{block}.train_mb_tokens"))
    _checkpoints(source)
    _tracking(source)


def _algorithm(source: Source) -> str:
    for section, name in OTHER_ALGORITHMS.items():
        if under(source.given, section):
            raise InputError(f"its section {section} is for {name}. GRPO, PPO, SFT and distillation convert.")
    found = [section for section in ALGORITHMS if under(source.given, section)]
    if len(found) > 1:
        raise InputError(f"it has the sections {' and '.join(found)}, and a recipe has one algorithm.")
    return found[0] if found else "grpo"


def _on_own_samples(source: Source, algorithm: str, prompts: int) -> None:
    samples = source.count("grpo.num_generations_per_prompt")
    updates = features.updates(source, "policy.train_global_batch_size", prompts, samples)
    longest_response = _lengths(source)
    _generator(source)
    if algorithm == "distillation":
        nemo_roles.teacher(source)
        return
    _reward_shaping(source, longest_response)
    _reward_scaling(source)
    _advantage(source)
    _loss(source, updates)


def _steps(source: Source, prompts: int, rows: int | None) -> None:
    steps = source.count("grpo.max_num_steps")
    epochs = source.count("grpo.max_num_epochs")
    if rows:
        steps_in_epochs = max(1, epochs * (rows // prompts))
        steps = min(steps, steps_in_epochs)
    else:
        features.note_epochs(source, epochs, prompts, "lower train.steps if that is fewer")
    source.set("train.steps", steps)


def _length_limit(source: Source, key: str) -> int:
    total = source.count("policy.max_total_sequence_length")
    return min(total, source.count(key)) if source.peek(key) else total


def _lengths(source: Source) -> int:
    """Gives the most tokens of a response."""
    engine = _length_limit(source, f"{GENERATION}.vllm_cfg.max_model_len")
    prompt = _length_limit(source, "data.max_input_seq_length")
    response = min(_length_limit(source, f"{GENERATION}.max_new_tokens"), engine)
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
    source.notes.append(
        "Rewards are scaled but not shifted. That changes the logged reward and what a critic learns to predict, and "
        "no advantage within a group."
    )


def _advantage(source: Source) -> None:
    name = "grpo.adv_estimator.name"
    if source.peek(name) == "gae":
        source.get(name)
        nemo_roles.critic(source)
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
        _drafts(source)
        source.pass_through(f"{GENERATION}.vllm_kwargs", "generation.vllm")
    else:
        source.notes.append("vLLM generates here. Set generation.tensor_parallel if the model needs it.")
    precision = source.text(f"{engine}.precision")
    if precision == "fp8":
        features.engine_fp8(source)
    elif precision not in ("", source.peek("policy.precision")):
        reason = "the generator has the trainer's precision, or FP8"
        source.refuse(f"{engine}.precision", reason, source.peek("policy.precision"), "fp8")
    if source.get(f"{GENERATION}.stop_strings"):
        source.carry(f"{GENERATION}.stop_strings", "generation.stop")
    if not source.flag(f"{GENERATION}.colocated.enabled"):
        resources = f"{GENERATION}.colocated.resources"
        key = source.first_given(f"{resources}.gpus_per_node", "cluster.gpus_per_node")
        source.set("generation.dedicated_devices", source.count(key) * source.count(f"{resources}.num_nodes"), key)
    if source.flag("grpo.async_grpo.enabled"):
        source.carry("grpo.async_grpo.max_trajectory_age_steps", "train.max_staleness")


def _drafts(source: Source) -> None:
    """Drafts change no sample's distribution, so those of another method are left out."""
    section = f"{GENERATION}.vllm_kwargs.speculative_config"
    tokens = f"{section}.num_speculative_tokens"
    if str(source.peek(f"{section}.method")).endswith("mtp") and source.number(tokens):
        source.get(f"{section}.method")
        source.set("generation.speculation", "mtp")
        source.carry(tokens, "generation.max_draft_tokens")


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
