"""A whole recipe, made small."""

from pathlib import Path

from nemo_rl_mg.commands.rehearse.machine import CPU, MOST_RANKS, Machine
from nemo_rl_mg.commands.rehearse.shrinking.generation import small_generation
from nemo_rl_mg.commands.rehearse.shrinking.layout import lost_parallelism, small_layout
from nemo_rl_mg.commands.rehearse.shrinking.model import small_model
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.config.schema import Cluster, Data, Endpoint, Output, Tracking, Train
from nemo_rl_mg.resolve.recipe import longest_prompt

MOST_PROMPT_TOKENS = 8192
HEARTBEAT_SECONDS = 900.0  # on a busy laptop, the last of 16 processes takes minutes to start


def small_recipe(recipe: Recipe, folder: Path, machine: Machine = CPU) -> tuple[Recipe, list[str]]:
    """And what it leaves unchecked, of the recipe's own choices. `folder` has each role's small model."""
    most_ranks = _most_trainer_ranks(recipe, machine)
    small, trainer_ranks = _with_small_models(recipe, folder, machine, most_ranks)
    generation, unchecked = small_generation(recipe, trainer_ranks, machine)
    validation_samples = min(recipe.validation.samples_per_prompt, 2)
    small = small.replace(
        cluster=_small_cluster(recipe.cluster, trainer_ranks + generation.dedicated_devices, machine),
        generation=generation,
        data=_small_data(recipe),
        endpoint=Endpoint(max_request_mib=recipe.endpoint.max_request_mib),
        scoring=recipe.scoring.replace(workers=1, max_failure_share=0.0),
        validation=recipe.validation.replace(max_prompts=2, samples_per_prompt=validation_samples),
        algorithm=_small_algorithm(recipe),
        # A rate so high that the first step visibly moves the log-probs.
        optimizer=recipe.optimizer.replace(
            lr=3e-3, schedule="constant", min_lr=0.0, warmup_steps=0, warmup_start_lr=0.0
        ),
        train=_small_train(recipe),
        output=Output(dir=str(folder / "run"), rollouts="all", save_every=1, best_metric="validation/samples"),
        tracking=Tracking(),
    )

    for kind in lost_parallelism(recipe, small.parallel, trainer_ranks):
        unchecked.append(f"{kind}, which would take more than {most_ranks} ranks")
    unchecked += _unchecked_settings(recipe, small)
    return small, unchecked


def _most_trainer_ranks(recipe: Recipe, machine: Machine) -> int:
    devices = machine.devices()
    if recipe.generation.dedicated_devices > 0 and devices > 1:
        devices -= 1  # at least one for a generator
    return min(devices, MOST_RANKS)


def _with_small_models(recipe: Recipe, folder: Path, machine: Machine, most_ranks: int) -> tuple[Recipe, int]:
    """And the trainer's ranks. The roles share those, so it has the most that any of them needs."""
    small = recipe
    trainer_ranks = 1
    for role in recipe.roles:
        own = recipe_of(role, recipe)
        model = small_model(own.model, folder / role, machine)
        layout = small_layout(own, most_ranks)
        trainer_ranks = max(trainer_ranks, layout.ranks)
        if role == "policy":
            small = small.replace(model=model, parallel=layout.parallel)
        else:
            section = getattr(recipe, role).replace(model=model.model_dump(), parallel=layout.parallel.model_dump())
            small = small.replace(**{role: section})
    return small, trainer_ranks


def _small_data(recipe: Recipe) -> Data:
    sources = {name: source.replace(max_new_tokens=None) for name, source in recipe.data.sources.items()}
    return recipe.data.replace(max_prompt_tokens=min(longest_prompt(recipe), MOST_PROMPT_TOKENS), sources=sources)


def _small_cluster(cluster: Cluster, devices: int, machine: Machine) -> Cluster:
    return cluster.replace(
        device="cuda" if machine.has_gpus else "cpu",
        nodes=1,
        devices_per_node=devices,
        address=None,
        max_restarts=0,
        heartbeat_seconds=max(cluster.heartbeat_seconds, HEARTBEAT_SECONDS),
    )


def _small_algorithm(recipe: Recipe) -> Algorithm:
    if not recipe.generates:  # the loss must be the plain mean, to be checked
        return Algorithm(name="sft")
    return recipe.algorithm.replace(
        max_sampling_rounds=2,
        critic_warmup_steps=0,
        # The rehearsal goes on, to find where a disagreement starts.
        max_outlier_share=1.0,
        # A random model earns no reward, so the entropy moves its weights, and a lost sync would show.
        entropy_coef=recipe.algorithm.entropy_coef or 0.01,
    )


def _small_train(recipe: Recipe) -> Train:
    # SFT's loss is checked against the weights from before the step, which only its first update sees.
    updates = min(recipe.train.updates_per_step, 2) if recipe.generates else 1
    return recipe.train.replace(
        prompts_per_step=2 * updates,
        updates_per_step=updates,
        tokens_per_microbatch="auto",
        time_limit_minutes=None,
        # Both hold what the real model made, which the small one can't take.
        start_from=None,
        from_rollouts=None,
    )


def _unchecked_settings(recipe: Recipe, small: Recipe) -> list[str]:
    unchecked = []
    for name in recipe.model.megatron:
        if name not in small.model.megatron:
            unchecked.append(f"the value of model.megatron.{name}")
    for name in recipe.generation.vllm:
        if name not in small.generation.vllm:
            unchecked.append(f"the value of generation.vllm.{name}")
    for name in ("start_from", "from_rollouts"):
        if getattr(recipe.train, name):
            unchecked.append(f"train.{name}, which is for the real model")
    if any(task.agent for task in recipe.tasks):
        unchecked.append("the agent's tools, since a random model calls none")
    if any(task.environment for task in recipe.tasks):
        unchecked.append("the environment's steps, since a random model ends no turn")
    if not recipe.generates and recipe.algorithm != small.algorithm:
        unchecked.append("the keys of algorithm: plain SFT ran")
    return unchecked
