"""The size of a step, if each of its sequences has the greatest length."""

import math
from typing import NamedTuple

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.configs import shape_of

ASSUMED_PROMPT_TOKENS = 2048


class Microbatches(NamedTuple):
    tokens: int  # of a full one
    per_update: int  # on one data-parallel rank


class Step:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        prompt_tokens = recipe.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS
        model_tokens = shape_of(recipe).max_tokens
        self.longest_sequence = min(prompt_tokens + recipe.generation.max_new_tokens, model_tokens)
        samples_per_prompt = recipe.generation.samples_per_prompt if recipe.generates else 1
        self.samples = recipe.train.prompts_per_step * samples_per_prompt
        self.samples_per_update = math.ceil(self.samples / recipe.train.updates_per_step)

    def microbatches(self) -> Microbatches:
        samples_per_rank = math.ceil(self.samples_per_update / self._recipe.data_parallel)
        tokens_per_rank = self.longest_sequence * samples_per_rank
        capacity = max(self._recipe.train.tokens_per_microbatch, self.longest_sequence)  # no sequence is cut
        tokens = min(capacity, tokens_per_rank)
        return Microbatches(tokens, math.ceil(tokens_per_rank / tokens))

    def samples_per_engine(self) -> int:
        """Those that one data-parallel rank of a replica decodes. It takes whole groups."""
        generation = self._recipe.generation
        engines = self._recipe.generator_devices // generation.devices_per_dp_rank
        return math.ceil(self._recipe.train.prompts_per_step / engines) * generation.samples_per_prompt
