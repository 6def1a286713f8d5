"""A recipe, checked against its model and the machine, with a value in place of each `auto`."""

from nemo_rl_mg.config import Recipe, ResolvedRecipe, Role
from nemo_rl_mg.config.roles import error_context, recipe_of
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import config_of, shape_of
from nemo_rl_mg.models.features import check_features
from nemo_rl_mg.models.generator_layout import check_generator_layout, check_generator_stages
from nemo_rl_mg.models.layout import check_layout
from nemo_rl_mg.resolve.checks import check_settings
from nemo_rl_mg.resolve.defaults import fill_in


def resolve(recipe: Recipe, here: bool = True) -> ResolvedRecipe:
    """Unless it is to run `here`, a recipe's device is taken on trust, and `auto` means GPUs."""
    check_features(config_of(recipe.model))
    shape = shape_of(recipe)
    check_layout(recipe, shape)
    check_generator_layout(recipe, shape)
    resolved = fill_in(recipe, here)
    check_generator_stages(resolved)
    check_settings(resolved)
    return resolved


def resolve_roles(recipe: ResolvedRecipe, here: bool = True) -> dict[Role, ResolvedRecipe]:
    """The recipe of each model in the run, given the policy's."""
    recipes: dict[Role, ResolvedRecipe] = {"policy": recipe}
    for role in recipe.roles[1:]:
        own = recipe_of(role, recipe)
        with error_context(role):
            recipes[role] = resolve(own, here)
            length = shape_of(own).max_tokens
            if length < longest_prompt(recipe) + recipe.generation.max_new_tokens:
                raise InputError(f"its model takes only {length} tokens. Lower data.max_prompt_tokens.")
    return recipes


def longest_prompt(recipe: Recipe) -> int:
    length = shape_of(recipe).max_tokens
    room = length - recipe.generation.max_new_tokens
    if (recipe.data.max_prompt_tokens or 1) > room:
        raise InputError(
            f"generation.max_new_tokens and data.max_prompt_tokens together must fit in the model's {length} tokens."
        )
    return recipe.data.max_prompt_tokens or room
