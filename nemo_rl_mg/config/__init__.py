"""The typed recipe. Nothing here imports torch, so a wrong recipe is answered at once."""

from nemo_rl_mg.config.files import RecipeSource, bundled_recipes, dump_recipe, load_recipe
from nemo_rl_mg.config.recipe import Recipe, Role
from nemo_rl_mg.config.resolved import ResolvedRecipe
from nemo_rl_mg.config.schema import Sampling

__all__ = [
    "Recipe",
    "RecipeSource",
    "ResolvedRecipe",
    "Role",
    "Sampling",
    "bundled_recipes",
    "dump_recipe",
    "load_recipe",
]
