"""A model and a recipe, made small. Each keeps every kind of layer, and every kind of parallelism."""

import itertools
import math
from pathlib import Path
from typing import Any

from nemo_rl_mg.compat import vllm_kernels
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.config.schema import Model, Parallel
from nemo_rl_mg.models.layout import SIZES
from nemo_rl_mg.models.resolve import longest_prompt, shape_of

MOST_RANKS, MOST_VLLM_RANKS, LAYERS, LORA_RANK = 8, 2, 4, 4
NEW_TOKENS, PROMPT_TOKENS = 8, 8192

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


def small_config(config: dict[str, Any]) -> dict[str, Any]:
    """The vocabulary stays, for the real tokenizer."""
    small = config | {key: min(config[key], size) for key, size in SMALL.items() if config.get(key)}
    small |= {"num_hidden_layers": LAYERS, "hidden_size": 64 if config.get("head_dim") else 128}
    if config.get("num_key_value_heads") == config["num_attention_heads"]:
        small["num_key_value_heads"] = small["num_attention_heads"]
    for key in ("hybrid_override_pattern", "layers_block_type", "layer_types"):
        if kinds := config.get(key):
            chosen = list(itertools.islice(itertools.cycle(dict.fromkeys(kinds)), LAYERS))
            small[key] = "".join(chosen) if isinstance(kinds, str) else chosen
    return {key: value for key, value in small.items() if key not in ("auto_map", "random_weights")}


def small_recipe(recipe: Recipe, folder: Path) -> tuple[Recipe, list[str]]:
    """And what it leaves unchecked, of the recipe's own choices. `folder` has each role's small model."""
    recipes = {role: recipe_of(role, recipe) for role in recipe.roles}
    layouts = {role: _small_layout(own) for role, own in recipes.items()}
    parallel, ranks = layouts["policy"][0], max(ranks for _, ranks in layouts.values())
    models = {role: _small_model(own.model, folder / role) for role, own in recipes.items()}
    others = {
        role: getattr(recipe, role).but(model=models[role].model_dump(), parallel=layouts[role][0].model_dump())
        for role in recipe.roles[1:]
    }
    generation, unchecked = _small_generation(recipe, ranks)
    devices = ranks + generation.dedicated_devices
    if recipe.data_parallel > 1 and ranks == parallel.tensor * parallel.pipeline * parallel.context:
        unchecked.append(f"data parallelism, which would take more than {MOST_RANKS} ranks")
    unchecked += [f"the value of model.megatron.{name}" for name in recipe.model.megatron]
    unchecked += [f"the value of generation.vllm.{name}" for name in recipe.generation.vllm]
    unchecked += ["the environment's steps, since a random model ends no turn"] * bool(recipe.environment.name)
    updates = min(recipe.train.updates_per_step, 2)
    algorithm = recipe.algorithm.but(max_sampling_rounds=2, critic_warmup_steps=0)
    if recipe.generates:  # a random model earns no reward, so the entropy moves its weights, and a lost sync would show
        algorithm = algorithm.but(entropy_coef=algorithm.entropy_coef or 0.01)
    else:  # the loss must be the plain mean, to be checked
        unchecked += ["the keys of algorithm: plain SFT ran"] * (recipe.algorithm != Algorithm(name="sft"))
        updates, algorithm = 1, Algorithm(name="sft")
    small = recipe.but(
        model=models["policy"],
        **others,
        cluster=recipe.cluster.but(device="cpu", nodes=1, devices_per_node=devices, address=None, max_restarts=0),
        parallel=parallel,
        generation=generation,
        data=recipe.data.but(max_prompt_tokens=min(longest_prompt(recipe), PROMPT_TOKENS)),
        scoring=recipe.scoring.but(workers=1, max_failure_share=0.0),
        validation=recipe.validation.but(
            max_prompts=2, samples_per_prompt=min(recipe.validation.samples_per_prompt, 2)
        ),
        algorithm=algorithm,
        optimizer=recipe.optimizer.but(lr=3e-3, schedule="constant", min_lr=0.0, warmup_steps=0, warmup_start_lr=0.0),
        train=recipe.train.but(
            prompts_per_step=2 * updates,
            updates_per_step=updates,
            tokens_per_microbatch="auto",
            time_limit_minutes=None,
        ),
        output=type(recipe.output)(
            dir=str(folder / "run"), rollouts="all", save_every=1, best_metric="validation/samples"
        ),
        tracking=type(recipe.tracking)(),
    )
    return small, unchecked


def _small_model(model: Model, folder: Path) -> Model:
    lora = model.lora and model.lora.but(rank=LORA_RANK, alpha=LORA_RANK * model.lora.scale)
    return model.but(name=str(folder), dtype="float32", megatron={}, lora=lora)


def _small_layout(recipe: Recipe) -> tuple[Parallel, int]:
    sizes = {size: min(getattr(recipe.parallel, size), 2) for size in SIZES}
    parallel = recipe.parallel.but(**sizes, layers_per_stage=None)
    ranks = parallel.tensor * parallel.pipeline * parallel.context
    ranks *= 2 if recipe.data_parallel > 1 and ranks < MOST_RANKS else 1
    return parallel, math.lcm(ranks, parallel.expert * parallel.expert_tensor * parallel.pipeline)


def _small_generation(recipe: Recipe, ranks: int) -> tuple[Any, list[str]]:
    """vLLM runs where a CPU can have it ready in a minute."""
    generation, shape = recipe.generation, shape_of(recipe)
    if not recipe.generates:
        return generation, []
    sizes = {size: min(getattr(generation, size), 2) for size in ("tensor_parallel", "data_parallel")}
    replica = math.prod(sizes.values())
    engines = replica if generation.dedicated_devices else ranks
    wants_vllm = generation.backend == "vllm" or (generation.backend == "auto" and recipe.cluster.device == "cuda")
    obstacles = {
        "a CPU build can't run this architecture": not shape.runs_on_cpu_vllm,
        f"it would need {max(engines, replica)} processes": engines > MOST_VLLM_RANKS or engines % replica,
        "`nemo-rl-mg setup` has not built its CPU kernels": not vllm_kernels.library_path().exists(),
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    small = generation.but(
        samples_per_prompt=min(generation.samples_per_prompt, 4),
        max_new_tokens=min(generation.max_new_tokens, NEW_TOKENS),
        offload=generation.offload is not False,
        vllm={},
    )
    if wants_vllm and not obstacle:
        return small.but(backend="vllm", dedicated_devices=replica * bool(generation.dedicated_devices), **sizes), []
    alone = {"tensor_parallel": 1, "data_parallel": 1, "expert_parallel": False, "replay_routes": "auto"}
    small = small.but(backend="transformers", dedicated_devices=min(generation.dedicated_devices, 1), **alone)
    return small, [f"vLLM, since {obstacle}: transformers generated"] * wants_vllm
