"""A model and a recipe, made small. Each keeps every kind of layer, and every kind of parallelism."""

from nemo_rl_mg.commands.rehearse.shrinking.model import small_config
from nemo_rl_mg.commands.rehearse.shrinking.recipe import small_recipe

__all__ = ["small_config", "small_recipe"]
