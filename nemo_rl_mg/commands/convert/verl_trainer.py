"""verl's settings of a model that is trained: its weights, its optimizer and its layout."""

from nemo_rl_mg.commands.convert import features, lora
from nemo_rl_mg.commands.convert.source import Source

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
OPTIMIZER = f"{ACTOR}.optim"
ENGINES = {"dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp", "veomni": "veomni", "megatron": "megatron"}
CONFIGS = {
    "ppo_trainer": "fsdp",
    "dapo_trainer": "fsdp",
    "ppo_megatron_trainer": "megatron",
    "dapo_megatron_trainer": "megatron",
}


def translate(source: Source, engine: str, steps: int | None) -> None:
    features.check_model(source, f"{MODEL}.path")
    features.tokenizer(source, f"{MODEL}.tokenizer_path", f"{MODEL}.path")
    source.pass_through(f"{MODEL}.override_config.model_config", "model.config_overrides")
    source.pass_through(f"{MODEL}.override_config", "model.config_overrides")
    _lora(source)
    if source.flag(f"{MODEL}.mtp.enable") and source.flag(f"{MODEL}.mtp.enable_train"):
        features.train_mtp(source, f"{MODEL}.mtp.enable_train", f"{MODEL}.mtp.detach_encoder")
    _optimizer(source, engine, steps)
    if engine == "megatron":
        _megatron(source)
    else:
        _sharded(source, engine)


def engine_section(engine: str) -> str:
    return f"{ACTOR}.fsdp_config" if engine == "fsdp" else f"{ACTOR}.{engine}"


def _lora(source: Source) -> None:
    """Megatron's is in a section of its own."""
    if source.number(f"{MODEL}.lora.rank"):
        names = ("lora.rank", "lora.alpha", "lora.target_modules", "lora.exclude_modules")
    elif source.number(f"{MODEL}.lora_rank"):
        names = ("lora_rank", "lora_alpha", "target_modules", "exclude_modules")
    else:
        return
    lora.translate(source, *(f"{MODEL}.{name}" for name in names))


def engine_of(source: Source) -> str:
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
    section = engine_section(engine)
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
    balancing = f"{overrides}.moe_router_load_balancing_type"
    if balancing in source.given and source.get(balancing) in ("none", None):  # an override reads `none` as null
        source.drop("model.router_aux_loss_coef")
    features.router_bias(source, overrides)
    if source.get(f"{overrides}.fp8"):
        features.trainer_fp8(source, overrides)
    if source.flag(f"{section}.use_megatron_fsdp") and sizes["pipeline"] == 1:
        source.set("parallel.fully_sharded", True)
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
