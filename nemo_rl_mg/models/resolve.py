"""A recipe, checked against its model and the machine, with a value in place of each `auto`."""

import logging
from typing import Any

from nemo_rl_mg.compat.gpu_packages import is_installed
from nemo_rl_mg.config import Recipe, Role
from nemo_rl_mg.config.roles import blaming, recipe_of
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import family_of, tested_families
from nemo_rl_mg.models.fp8 import check_fp8
from nemo_rl_mg.models.layout import check_generator_layout, check_layout
from nemo_rl_mg.models.shape import Shape

log = logging.getLogger(__name__)


def shape_of(recipe: Recipe) -> Shape:
    config = hub.read_config(recipe.model.name)
    try:
        return family_of(config).shape(config)
    except KeyError as error:
        raise InputError(f"model.name: its config.json has no {error.args[0]}.") from error


def uses_transformer_engine(recipe: Recipe) -> bool:
    return recipe.model.layer_spec == "transformer_engine"


def resolve(recipe: Recipe, here: bool = True) -> Recipe:
    """Unless it is to run `here`, a recipe's device is taken on trust, and `auto` means GPUs."""
    config = hub.read_config(recipe.model.name)
    is_tested = family_of(config).is_tested
    shape = shape_of(recipe)
    check_layout(recipe, shape)
    check_generator_layout(recipe, shape)
    recipe = recipe.but(
        cluster=recipe.cluster.but(device=_device(recipe)) if here else _fill(recipe.cluster, device="cuda")
    )
    on_gpu = recipe.cluster.device == "cuda"
    recipe = recipe.but(model=_fill(recipe.model, dtype="bfloat16" if on_gpu else "float32"))
    recipe = recipe.but(model=recipe.model.but(layer_spec=_layer_spec(recipe, here)))
    has_engine = uses_transformer_engine(recipe)
    if not is_tested and not has_engine:
        raise InputError(
            f"model.name: {config.get('model_type')} models need a GPU and Transformer Engine. "
            f"These run anywhere: {', '.join(tested_families())}."
        )
    if not is_tested:
        log.warning("%s models are untested here. Watch train/token_mult_prob_error.", config.get("model_type"))

    recipe = recipe.but(
        generation=_fill(recipe.generation, backend="vllm" if on_gpu else "transformers"),
        train=_fill(
            recipe.train, tokens_per_microbatch=(8192 if on_gpu else 1024) * recipe.parallel.context, packing=is_tested
        ),
    )
    check_fp8(recipe, has_engine)
    _check_lora(recipe, groups_experts=has_engine and config.get("model_type") == "nemotron_h" and shape.experts > 0)
    generation, top_k = recipe.generation, recipe.generation.top_k
    if generation.backend == "transformers" and (
        generation.replica_devices > 1 or generation.expert_parallel or generation.vllm
    ):
        raise InputError(
            "generation.tensor_parallel, data_parallel, expert_parallel and vllm need generation.backend=vllm."
        )
    can_replay = recipe.generates and generation.backend == "vllm" and shape.experts > 0
    can_share = recipe.train.packing and recipe.parallel.context == 1
    for key, value, is_possible, need in (
        ("generation.replay_routes", generation.replay_routes, can_replay, "an MoE and generation.backend=vllm"),
        ("generation.replay_kept_set", generation.replay_kept_set, top_k, "generation.top_k"),
        ("train.share_prompts", recipe.train.share_prompts, can_share, "train.packing and parallel.context=1"),
    ):
        if value is True and not is_possible:
            raise InputError(f"{key} needs {need}. Set it to auto.")
    if recipe.train.share_prompts == "auto" and not can_share:
        log.info("Prompts are computed for each sample: sharing them needs train.packing and parallel.context=1.")
    recipe = recipe.but(
        generation=_fill(
            generation, replay_routes=can_replay and is_tested, replay_kept_set=0 < (top_k or 0) <= 256, offload=on_gpu
        ),
        train=_fill(recipe.train, share_prompts=can_share and is_tested),
    )
    if recipe.model.megatron.get("moe_router_fusion") and recipe.generation.replay_routes:
        raise InputError(
            "model.megatron.moe_router_fusion can't be used with generation.replay_routes: the fused router always "
            "chooses its own experts. Turn one of them off."
        )
    return recipe


def resolve_roles(recipe: Recipe, here: bool = True) -> dict[Role, Recipe]:
    """The recipe of each model in the run. The policy's must be resolved."""
    recipes: dict[Role, Recipe] = {"policy": recipe}
    for role in recipe.roles[1:]:
        own = recipe_of(role, recipe)
        with blaming(role):
            recipes[role] = resolve(own, here)
            if (length := shape_of(own).max_tokens) < longest_prompt(recipe) + recipe.generation.max_new_tokens:
                raise InputError(f"its model takes only {length} tokens. Lower data.max_prompt_tokens.")
    return recipes


def longest_prompt(recipe: Recipe) -> int:
    length, asked = shape_of(recipe).max_tokens, recipe.data.max_prompt_tokens
    if (asked or 1) + recipe.generation.max_new_tokens > length:
        raise InputError(
            f"generation.max_new_tokens and data.max_prompt_tokens together must fit in the model's {length} tokens."
        )
    return asked or length - recipe.generation.max_new_tokens


def _layer_spec(recipe: Recipe, here: bool) -> str:
    """The recipe's device and dtype must be resolved."""
    obstacles = {
        "needs cluster.device=cuda": recipe.cluster.device != "cuda",
        "is not installed. `nemo-rl-mg setup --gpu` builds it": here and not is_installed("transformer_engine"),
        "has no float32 attention for parallel.context": recipe.model.dtype == "float32"
        and recipe.parallel.context > 1,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if recipe.model.layer_spec == "auto":
        return "portable" if obstacle else "transformer_engine"
    if recipe.model.layer_spec == "transformer_engine" and obstacle:
        raise InputError(f"model.layer_spec: Transformer Engine {obstacle}.")
    return recipe.model.layer_spec


def _check_lora(recipe: Recipe, groups_experts: bool) -> None:
    """`groups_experts`: the model's layer spec has grouped products, whatever the options say."""
    if not (lora := recipe.model.lora):
        return
    if lora.rank % recipe.parallel.tensor:
        raise InputError(f"parallel.tensor must divide model.lora.rank, {lora.rank}.")
    if recipe.parallel.fully_sharded:
        raise InputError("model.lora can't be used with parallel.fully_sharded.")
    if recipe.model.megatron.get("gradient_accumulation_fusion"):
        raise InputError("model.lora can't be used with model.megatron.gradient_accumulation_fusion.")
    for obstacle, holds in {
        "parallel.expert_tensor": recipe.parallel.expert_tensor > 1,
        "model.megatron.moe_grouped_gemm": recipe.model.megatron.get("moe_grouped_gemm"),
        "Transformer Engine's layers for this family": groups_experts,
    }.items():
        if holds and "experts" in lora.targets:
            raise InputError(f"model.lora.targets has experts, which can't have adapters with {obstacle}.")


def _fill(section: Any, **values: Any) -> Any:
    return section.but(**{key: value for key, value in values.items() if getattr(section, key) == "auto"})


def _device(recipe: Recipe) -> str:
    cluster = recipe.cluster
    if cluster.nodes > 1 and cluster.address is None:
        raise InputError(f"cluster.nodes is {cluster.nodes}, which needs `submit`, or a Ray cluster.address.")
    if cluster.device == "cpu" or (cluster.device == "cuda" and cluster.address):
        return cluster.device
    import torch

    gpus = torch.cuda.device_count()
    if gpus == 0 and cluster.device == "auto":
        return "cpu"
    if gpus < cluster.devices_per_node and not cluster.address:
        raise InputError(
            f"The recipe needs {cluster.devices_per_node} GPUs (cluster.device and cluster.devices_per_node), "
            f"but this machine has {gpus}."
        )
    return "cuda"
