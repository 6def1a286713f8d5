"""A model and a recipe, made small. Each keeps every kind of layer, and every kind of parallelism."""

import itertools
import math
from pathlib import Path
from typing import Any

from nemo_rl_mg.commands.rehearse.machine import MOST_RANKS, Machine
from nemo_rl_mg.compat import vllm_kernels
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.config.schema import Model, Parallel
from nemo_rl_mg.models.families import shape_of
from nemo_rl_mg.models.layout import SIZES
from nemo_rl_mg.resolve.recipe import longest_prompt

CPU = Machine("cpu")
MOST_VLLM_RANKS, LAYERS, LORA_RANK = 2, 4, 4  # the first is for vLLM's CPU back end
NEW_TOKENS, PROMPT_TOKENS = 8, 8192
HEARTBEAT_SECONDS = 900.0  # on a busy laptop, the last of 16 processes takes minutes to start
# Megatron's options that start like this call kernels which have no stand-in.
BEYOND_THE_SIMULATION = (
    *("fp8", "tp_comm_", "cuda_graph", "enable_cuda_graph", "attention_backend", "cp_comm_type"),
    *("moe_router_fusion", "moe_token_dispatcher_type", "moe_flex_", "moe_enable_deepep"),
)

# The most that each size of a config may be. All allow two ranks of every kind.
SMALL = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that vLLM takes on a CPU
    "intermediate_size": 128,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 8),
    **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "mamba_head_dim", "ssm_state_size"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("num_experts_per_tok", "n_group", "n_groups"), 2),
    "topk_group": 1,
    "mamba_num_heads": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
# A GPU's kernels are chosen by the sizes of heads and states, so there those stay, and matrices are of whole tiles.
SMALL_ON_GPUS = {
    key: size for key, size in SMALL.items() if not key.endswith(("head_dim", "state_size", "lora_rank"))
} | {key: 256 for key in SMALL if key.endswith(("intermediate_size", "latent_size"))}


def small_config(config: dict[str, Any], machine: Machine = CPU) -> dict[str, Any]:
    """The vocabulary stays, for the real tokenizer."""
    sizes = SMALL_ON_GPUS if machine.has_real_gpus else SMALL
    small = config | {key: min(config[key], size) for key, size in sizes.items() if config.get(key)}
    if machine.has_real_gpus:
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        hidden_size = 256 if config.get("head_dim") or config.get("kv_lora_rank") else 4 * head_size
    else:
        hidden_size = 64 if config.get("head_dim") else 128
    small |= {"num_hidden_layers": LAYERS, "hidden_size": hidden_size}
    if machine.has_gpus:  # at the usual 0.02, so narrow a model attends evenly, and bfloat16 would hide its faults
        small["initializer_range"] = 0.5 / math.sqrt(hidden_size)
    if config.get("num_key_value_heads") == config["num_attention_heads"]:
        small["num_key_value_heads"] = small["num_attention_heads"]
    for key in ("hybrid_override_pattern", "layers_block_type", "layer_types"):
        if kinds := config.get(key):
            chosen = list(itertools.islice(itertools.cycle(dict.fromkeys(kinds)), LAYERS))
            small[key] = "".join(chosen) if isinstance(kinds, str) else chosen
    return {key: value for key, value in small.items() if key not in ("auto_map", "random_weights")}


def small_recipe(recipe: Recipe, folder: Path, machine: Machine = CPU) -> tuple[Recipe, list[str]]:
    """And what it leaves unchecked, of the recipe's own choices. `folder` has each role's small model."""
    recipes = {role: recipe_of(role, recipe) for role in recipe.roles}
    spare = int(recipe.generation.dedicated_devices > 0 and machine.devices() > 1)  # at least one for a generator
    most_ranks = min(MOST_RANKS, machine.devices() - spare)
    layouts = {role: _small_layout(own, most_ranks) for role, own in recipes.items()}
    parallel, ranks = layouts["policy"][0], max(ranks for _, ranks in layouts.values())
    models = {role: _small_model(own.model, folder / role, machine) for role, own in recipes.items()}
    others = {
        role: getattr(recipe, role).replace(model=models[role].model_dump(), parallel=layouts[role][0].model_dump())
        for role in recipe.roles[1:]
    }
    generation, unchecked = _small_generation(recipe, ranks, machine)
    devices = ranks + generation.dedicated_devices
    if recipe.data_parallel > 1 and ranks == parallel.tensor * parallel.pipeline * parallel.context:
        unchecked.append(f"data parallelism, which would take more than {most_ranks} ranks")
    unchecked += [
        f"parallel.{size}, which would take more than {most_ranks} ranks"
        for size in SIZES
        if getattr(recipe.parallel, size) > 1 and getattr(parallel, size) == 1
    ]
    unchecked += [
        f"the value of model.megatron.{name}" for name in recipe.model.megatron if name not in models["policy"].megatron
    ]
    unchecked += [
        f"the value of generation.vllm.{name}" for name in recipe.generation.vllm if name not in generation.vllm
    ]
    unchecked += ["the environment's steps, since a random model ends no turn"] * bool(recipe.environment.name)
    updates = min(recipe.train.updates_per_step, 2)
    algorithm = recipe.algorithm.replace(max_sampling_rounds=2, critic_warmup_steps=0)
    algorithm = algorithm.replace(max_outlier_share=1.0)  # the rehearsal goes on, to find where a disagreement starts
    if recipe.generates:  # a random model earns no reward, so the entropy moves its weights, and a lost sync would show
        algorithm = algorithm.replace(entropy_coef=algorithm.entropy_coef or 0.01)
    else:  # the loss must be the plain mean, to be checked
        unchecked += ["the keys of algorithm: plain SFT ran"] * (recipe.algorithm != Algorithm(name="sft"))
        updates, algorithm = 1, Algorithm(name="sft")
    device = "cuda" if machine.has_gpus else "cpu"
    cluster = recipe.cluster.replace(device=device, nodes=1, devices_per_node=devices, address=None, max_restarts=0)
    small = recipe.replace(
        model=models["policy"],
        **others,
        cluster=cluster.replace(heartbeat_seconds=max(cluster.heartbeat_seconds, HEARTBEAT_SECONDS)),
        parallel=parallel,
        generation=generation,
        data=recipe.data.replace(max_prompt_tokens=min(longest_prompt(recipe), PROMPT_TOKENS)),
        scoring=recipe.scoring.replace(workers=1, max_failure_share=0.0),
        validation=recipe.validation.replace(
            max_prompts=2, samples_per_prompt=min(recipe.validation.samples_per_prompt, 2)
        ),
        algorithm=algorithm,
        optimizer=recipe.optimizer.replace(
            lr=3e-3, schedule="constant", min_lr=0.0, warmup_steps=0, warmup_start_lr=0.0
        ),
        train=recipe.train.replace(
            prompts_per_step=2 * updates,
            updates_per_step=updates,
            tokens_per_microbatch="auto",
            time_limit_minutes=None,
            max_staleness=recipe.train.max_staleness if generation.dedicated_devices else 0,
        ),
        output=type(recipe.output)(
            dir=str(folder / "run"), rollouts="all", save_every=1, best_metric="validation/samples"
        ),
        tracking=type(recipe.tracking)(),
    )
    return small, unchecked


def _small_model(model: Model, folder: Path, machine: Machine) -> Model:
    lora = model.lora and model.lora.replace(rank=LORA_RANK, alpha=LORA_RANK * model.lora.scale)
    small = model.replace(name=str(folder), lora=lora)
    if not machine.has_gpus:
        return small.replace(dtype="float32", layer_spec="portable", megatron={})
    options = _without_sizes(model.megatron)
    if not machine.has_real_gpus:
        options = {name: value for name, value in options.items() if not name.startswith(BEYOND_THE_SIMULATION)}
    return small.replace(dtype="bfloat16" if model.dtype == "auto" else model.dtype, megatron=options)


def _without_sizes(options: dict[str, Any]) -> dict[str, Any]:
    """Of those that are passed through. A count or a list would be meant for the real model."""
    return {name: value for name, value in options.items() if type(value) not in (int, list)}


def _small_layout(recipe: Recipe, most_ranks: int) -> tuple[Parallel, int]:
    """Where there are too few devices for two ranks of every kind, it gives up one kind after another."""
    sizes = {size: min(getattr(recipe.parallel, size), 2) for size in SIZES}

    def needed() -> int:
        return sizes["pipeline"] * max(sizes["tensor"] * sizes["context"], sizes["expert"] * sizes["expert_tensor"])

    for given_up in (("expert_tensor",), ("context",), ("pipeline", "virtual_pipeline"), ("expert",), ("tensor",)):
        if needed() > most_ranks:
            sizes |= dict.fromkeys(given_up, 1)
    model_ranks = sizes["tensor"] * sizes["pipeline"] * sizes["context"]
    has_room_for_data = recipe.data_parallel > 1 and 2 * model_ranks <= most_ranks
    ranks = max(needed(), 2 * model_ranks if has_room_for_data else model_ranks)
    return recipe.parallel.replace(**sizes, layers_per_stage=None), ranks


def _small_generation(recipe: Recipe, ranks: int, machine: Machine) -> tuple[Any, list[str]]:
    """Without a real GPU, vLLM runs where a CPU can have it ready in a minute."""
    generation, shape = recipe.generation, shape_of(recipe)
    if not recipe.generates:
        return generation, []
    spare = machine.devices() - ranks
    is_dedicated = generation.dedicated_devices > 0 and spare > 0
    unchecked = ["dedicated devices, since none is spare"] if generation.dedicated_devices and not spare else []
    sizes = {size: min(getattr(generation, size), 2) for size in ("tensor_parallel", "data_parallel")}
    for size in reversed(sizes):
        if machine.has_real_gpus and sizes[size] > 1 and math.prod(sizes.values()) > (spare if is_dedicated else ranks):
            sizes[size] = 1
            unchecked.append(f"generation.{size}, for which there are too few devices")
    replica = math.prod(sizes.values())
    engines = replica if is_dedicated else ranks

    is_for_gpus = machine.has_gpus or recipe.cluster.device == "cuda"
    wants_vllm = generation.backend == "vllm" or (generation.backend == "auto" and is_for_gpus)
    obstacles = {
        "a CPU build can't run this architecture": not shape.runs_on_cpu_vllm,
        f"it would need {max(engines, replica)} processes": engines > MOST_VLLM_RANKS or engines % replica,
        "`nemo-rl-mg setup` has not built its CPU kernels": not vllm_kernels.library_path().exists(),
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds and not machine.has_real_gpus), None)
    small = generation.replace(
        samples_per_prompt=min(generation.samples_per_prompt, 4),
        max_new_tokens=min(generation.max_new_tokens, NEW_TOKENS),
        offload=generation.offload is not False,
        vllm=_without_sizes(generation.vllm) if machine.has_real_gpus else {},
    )
    if wants_vllm and not obstacle:
        return small.replace(backend="vllm", dedicated_devices=replica if is_dedicated else 0, **sizes), unchecked
    alone = {"tensor_parallel": 1, "data_parallel": 1, "expert_parallel": False, "replay_routes": "auto"}
    small = small.replace(backend="transformers", dedicated_devices=int(is_dedicated), **alone)
    return small, unchecked + ([f"vLLM, since {obstacle}: transformers generated"] if wants_vllm else [])
