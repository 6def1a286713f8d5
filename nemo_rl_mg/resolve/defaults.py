"""What each `auto` means, for this model on this machine."""

import os
from typing import Any

from nemo_rl_mg.compat.gpu_packages import is_installed
from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.config.resolved import Device, LayerSpec
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import config_of, shape_of

TOKENS_PER_MICROBATCH = {"cuda": 8192, "cpu": 1024}  # on each context-parallel rank
LARGEST_REPLAYED_TOP_K = 256
MOST_REWARD_WORKERS = 16


def fill_in(recipe: Recipe, here: bool) -> ResolvedRecipe:
    """Unless it is to run `here`, a recipe's device is taken on trust, and `auto` means GPUs."""
    is_tested = config_of(recipe.model).family.is_tested
    device = _device(recipe) if here else _or(recipe.cluster.device, "cuda")
    on_gpu = device == "cuda"
    values = recipe.model_dump()
    values["cluster"]["device"] = device

    model = values["model"]
    model["dtype"] = _or(model["dtype"], "bfloat16" if on_gpu else "float32")
    model["layer_spec"] = _layer_spec(recipe, device, model["dtype"], here)

    generation = values["generation"]
    generation["backend"] = backend_of(recipe, on_gpu)
    has_routes = recipe.generates and generation["backend"] == "vllm" and shape_of(recipe).experts > 0
    generation["replay_routes"] = _or(generation["replay_routes"], has_routes and is_tested)
    has_small_top_k = generation["top_k"] is not None and generation["top_k"] <= LARGEST_REPLAYED_TOP_K
    generation["replay_kept_set"] = _or(generation["replay_kept_set"], has_small_top_k)
    generation["offload"] = _or(generation["offload"], on_gpu)

    train = values["train"]
    tokens = TOKENS_PER_MICROBATCH[device] * recipe.parallel.context
    train["tokens_per_microbatch"] = _or(train["tokens_per_microbatch"], tokens)
    train["packing"] = _or(train["packing"], is_tested)
    train["share_prompts"] = _or(train["share_prompts"], train["packing"] and is_tested)

    half_of_the_cores = max(1, len(os.sched_getaffinity(0)) // 2)
    values["scoring"]["workers"] = _or(recipe.scoring.workers, min(half_of_the_cores, MOST_REWARD_WORKERS))
    return ResolvedRecipe.model_validate(values)


def backend_of(recipe: Recipe, on_gpu: bool) -> str:
    needs_vllm = on_gpu or recipe.generation.speculation == "mtp"
    return _or(recipe.generation.backend, "vllm" if needs_vllm else "transformers")


def _or(written: Any, default: Any) -> Any:
    return default if written == "auto" else written


def _device(recipe: Recipe) -> Device:
    cluster = recipe.cluster
    if cluster.nodes > 1 and cluster.address is None:
        raise InputError(f"cluster.nodes is {cluster.nodes}, which needs `submit`, or a Ray cluster.address.")
    if cluster.device == "cpu":
        return "cpu"
    if cluster.device == "cuda" and cluster.address:
        return "cuda"  # the GPUs may be on other machines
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


def _layer_spec(recipe: Recipe, device: Device, dtype: str, here: bool) -> LayerSpec:
    if recipe.model.layer_spec == "portable":
        return "portable"
    if device != "cuda":
        obstacle = "needs cluster.device=cuda"
    elif not config_of(recipe.model).family.runs_on_transformer_engine:
        obstacle = "has no layers for this family"
    elif here and not is_installed("transformer_engine"):
        obstacle = "is not installed. `nemo-rl-mg setup --gpu` builds it"
    elif dtype == "float32" and recipe.parallel.context > 1:
        obstacle = "has no float32 attention for parallel.context"
    else:
        return "transformer_engine"
    if recipe.model.layer_spec == "transformer_engine":
        raise InputError(f"model.layer_spec: Transformer Engine {obstacle}.")
    return "portable"
