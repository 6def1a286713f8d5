"""NeMo-RL's settings of a model that is trained: its weights, its optimizer and its layout."""

from nemo_rl_mg.commands.convert import features, lora
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values, as_number, flatten, is_number, under

MEGATRON = "policy.megatron_cfg"
DTENSOR = "policy.dtensor_cfg"
DTYPES = {"bfloat16": "auto", "float32": "float32"}


def rename_automodel(source: Source, role: str) -> None:
    """It is the later name of DTensor's section."""
    if under(source.given, f"{role}.automodel_cfg"):
        source.rename({f"{role}.automodel_cfg": f"{role}.dtensor_cfg"})


def translate(source: Source, steps: int) -> None:
    features.check_model(source, "policy.model_name")
    features.tokenizer(source, "policy.tokenizer.name", "policy.model_name")
    source.set("model.dtype", source.choice("policy.precision", DTYPES))
    source.pass_through("policy.hf_config_overrides", "model.config_overrides")
    if source.flag(f"{MEGATRON}.enabled"):
        _megatron(source, steps)
    else:
        _dtensor(source, steps)


def _lora(source: Source, section: str) -> None:
    if source.flag(f"{section}.enabled"):
        lora.translate(source, *(f"{section}.{name}" for name in ("dim", "alpha", "target_modules", "exclude_modules")))


def _megatron(source: Source, steps: int) -> None:
    _lora(source, f"{MEGATRON}.peft")
    if source.flag(f"{MEGATRON}.fp8_cfg.enabled"):
        features.trainer_fp8(source, f"{MEGATRON}.fp8_cfg")
    if source.number(f"{MEGATRON}.mtp_num_layers") and source.number(f"{MEGATRON}.mtp_loss_scaling_factor"):
        features.train_mtp(source, f"{MEGATRON}.mtp_loss_scaling_factor", f"{MEGATRON}.mtp_detach_heads")
    features.router_bias(source, MEGATRON)
    _balancing_loss(source)
    dtypes = {"fp64": "float64", "fp32": "float32", None: "model"}
    source.set("model.router_dtype", source.choice(f"{MEGATRON}.moe_router_dtype", dtypes))
    source.set("optimizer.max_grad_norm", source.number(f"{MEGATRON}.optimizer.clip_grad") or None)
    source.get("policy.max_grad_norm")
    source.pass_through(f"{MEGATRON}.model_overrides", "model.megatron")
    _megatron_schedule(source, steps)


def _balancing_loss(source: Source) -> None:
    kinds = {"none": False, None: False, "aux_loss": True, "seq_aux_loss": True, "global_aux_loss": True}
    if not source.choice(f"{MEGATRON}.moe_router_load_balancing_type", kinds):
        return
    key = f"{MEGATRON}.moe_aux_loss_coeff"
    if source.get(key) is None:
        source.notes.append("If the model has experts, set model.router_aux_loss_coef for a loss that balances them.")
    elif source.number(key):
        source.carry(key, "model.router_aux_loss_coef")
        source.notes.append("The loss that balances the experts is taken over the whole update.")


def _megatron_schedule(source: Source, steps: int) -> None:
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
        decay_steps = f"{scheduler}.lr_decay_iters"
        if source.number(decay_steps) not in (0, steps):
            source.refuse(decay_steps, "the rate falls over the whole run here", steps)


def _dtensor(source: Source, steps: int) -> None:
    _lora(source, f"{DTENSOR}.lora_cfg")
    source.get(f"{DTENSOR}.enabled")
    source.set("optimizer.max_grad_norm", source.number("policy.max_grad_norm") or None)
    features.betas(source, "policy.optimizer.kwargs.betas")
    features.note_torch_decay(source)
    _torch_schedule(source, steps)
    sizes = {name: source.count(f"{DTENSOR}.{name}_parallel_size") for name in ("tensor", "context", "expert")}
    features.fully_sharded(source, **sizes)


def _torch_schedule(source: Source, steps: int) -> None:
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

    rest = steps - warmup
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
