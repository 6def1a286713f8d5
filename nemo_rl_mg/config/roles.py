"""The recipes of the critic and the teacher, which run in the policy's kind of worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from nemo_rl_mg.config.keys import explain
from nemo_rl_mg.config.recipe import Recipe, Role
from nemo_rl_mg.config.section import merged
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.errors import InputError

# Nothing is sampled from them, and they replay nothing.
KEPT_OF_GENERATION = ("samples_per_prompt", "max_new_tokens", "temperature", "dedicated_devices", "offload")
SAMPLING = {"temperature", "top_p", "top_k", "dedicated_devices", "tensor_parallel", "data_parallel", "vllm"}


def recipe_of(role: Role, recipe: Recipe) -> Recipe:
    """With the role's own sections in the place of the policy's. A critic's or a teacher's is not resolved."""
    if role == "policy":
        return recipe
    values = _values_of(role, recipe)
    try:
        own = Recipe.model_validate(values)
        problems = check_passed_through(own)
    except ValidationError as error:
        problems = explain(error, values)
    if problems:
        raise InputError("\n  ".join(f"{role}.{problem}" for problem in problems))

    tokens = own.train.tokens_per_microbatch
    if isinstance(tokens, int):  # as many for each rank as the policy's have
        tokens = max(1, tokens * own.parallel.context // recipe.parallel.context)
    return own.replace(train=own.train.replace(tokens_per_microbatch=tokens))


def _values_of(role: Role, recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump(exclude={"critic", "teacher"})
    if role == "teacher":  # another model, so little of the policy's would suit it
        values["model"] = recipe.model.model_dump(include={"dtype", "layer_spec"})
        values["parallel"] = {}
        values["optimizer"] = {}
    if recipe.model.layer_spec == "transformer_engine":  # which the role's own dtype and layout may rule out
        values["model"]["layer_spec"] = "auto"
    values["model"]["train_mtp"] = False  # only the policy drafts
    values = merged(values, getattr(recipe, role).model_dump())

    values["generation"] = {key: values["generation"][key] for key in KEPT_OF_GENERATION}
    values["generation"]["replay_routes"] = False
    values["algorithm"]["kl_coef"] = 0.0
    values["algorithm"]["critic_warmup_steps"] = 0
    for key in ("packing", "share_prompts"):
        if values["train"][key] is not False:  # its own family and layout decide whether it can
            values["train"][key] = "auto"
    return values


def check_roles(recipe: Recipe) -> None:
    """No key may be set for something that the algorithm lacks."""
    for role, algorithm in (("critic", "ppo"), ("teacher", "distill")):
        sections = getattr(recipe, role).model_dump()
        if role not in recipe.roles and any(sections.values()):
            raise InputError(f"{role} is set, but only algorithm.name={algorithm} has one.")
    for role in recipe.roles:
        recipe_of(role, recipe)  # which refuses a wrong key
    for role in ("critic", "teacher"):
        if getattr(recipe, role).model.get("train_mtp"):
            raise InputError(f"{role}.model.train_mtp would do nothing: only the policy drafts.")
    if recipe.teacher.model.get("lora"):
        raise InputError("teacher.model.lora would load no adapter. Name a merged model.")
    if recipe.generates and recipe.data.completion_column:
        raise InputError("data.completion_column is set, but only algorithm.name=sft reads it.")
    if not recipe.generates:
        unused = _keys_that_need_samples(recipe)
        if unused:
            raise InputError(f"{unused[0]} is set, but algorithm.name=sft samples nothing.")


def _keys_that_need_samples(recipe: Recipe) -> list[str]:
    changed = recipe.generation.model_dump(exclude_defaults=True)
    keys = [f"generation.{key}" for key in sorted(changed) if key in SAMPLING]
    if recipe.rewards:
        keys.append("reward")
    if recipe.environment.name:
        keys.append("environment.name")
    keys.extend(role for role in recipe.roles if role != "policy")
    if recipe.algorithm.advantage != "none":
        keys.append("algorithm.advantage")
    return keys


@contextmanager
def error_context(role: Role) -> Iterator[None]:
    """Its errors name the policy's keys, so they need its name."""
    try:
        yield
    except InputError as error:
        if role == "policy":
            raise error from None
        raise type(error)(f"For the {role}: {error}") from None
