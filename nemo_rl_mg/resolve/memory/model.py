"""The memory of one model, on each rank that trains it and on a device that generates with it."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.layout import layers_per_stage
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.blocks import Block, Weight, layers_of
from nemo_rl_mg.resolve.memory.state import Parts, State

ASSUMED_PROMPT_TOKENS = 2048
LOGITS_BYTES = 160 << 20  # the kernel's chunk


class ModelMemory:
    """The recipe must be resolved."""

    def __init__(self, recipe: ResolvedRecipe, is_trained: bool = True) -> None:
        config = hub.read_config(recipe.model.name)
        config = config.get("text_config", config)
        try:
            self._layers = layers_of(config)
        except KeyError as error:
            raise InputError(f"model.name: a plan needs {error.args[0]} in its config.json.") from error
        self._recipe, self._is_tied = recipe, config.get("tie_word_embeddings", False)
        self._is_trained, self._state = is_trained, State(recipe, is_trained)
        self._hidden, self._bytes = config["hidden_size"], self._state.value_bytes
        self._embedding = Weight(config["vocab_size"], self._hidden, "rows", "embedding")
        ends = [self._embedding] * (2 - self._is_tied) + [Weight(self._hidden)]
        self._weights = Counter([*ends, *(weight for layer in self._layers for weight in layer.weights)])
        self.parameters = sum(weight.size * count for weight, count in self._weights.items())
        self.largest_tensor = self._bytes * max(weight.size for weight in self._weights)
        longest = (recipe.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS) + recipe.generation.max_new_tokens
        self.longest_sequence = min(longest, config["max_position_embeddings"])

    def ranks(self) -> list[Parts]:
        parallel, layers = self._recipe.parallel, self._layers
        bounds = [0, *itertools.accumulate(layers_per_stage(parallel, len(layers)))]
        stages = [layers[start:end] for start, end in itertools.pairwise(bounds)]
        ranks: list[Parts] = []
        for place in range(parallel.pipeline):
            parts = [self._activations(stages[place :: parallel.pipeline], place)] * self._state.ranks
            for stage in range(place, len(stages), parallel.pipeline):
                held = list(self._held(stages[stage], stage, len(stages)))
                states = (
                    self._state.sharded(held)
                    if parallel.fully_sharded
                    else self._state.replicated(held, stage == 0, self._is_tied)
                )
                parts = [part + state for part, state in zip(parts, states, strict=True)]
            ranks += parts
        return ranks

    def engine_weights(self) -> int:
        generation = self._recipe.generation
        ways = defaultdict(lambda: generation.tensor_parallel, experts=generation.replica_devices)
        sizes = (count * one.size // (ways[one.kind] if one.split else 1) for one, count in self._weights.items())
        return self._bytes * sum(sizes)

    def engine_cache(self) -> Parts:
        """Of one sequence of the greatest length."""
        ranks = self._recipe.generation.tensor_parallel
        keys = sum(layer.keys // min(ranks, layer.key_heads) for layer in self._layers)
        states = sum(layer.state for layer in self._layers) // ranks
        return Parts(kv_cache=keys * self.longest_sequence * self._bytes, mamba_cache=4 * states)

    def _held(self, layers: list[Block], stage: int, stages: int) -> Iterator[Weight]:
        """The whole tensors of which a rank of this stage has a slice."""
        parallel = self._recipe.parallel
        padded = buffers.round_up(self._embedding.rows, 8 * parallel.tensor if parallel.tensor > 1 else 1)
        if stage == 0:
            yield replace(self._embedding, rows=padded)
        for layer in layers:
            yield from layer.on_one_of(parallel.expert)
        if stage == stages - 1:
            yield Weight(self._hidden)
            if stages > 1 or not self._is_tied:
                yield replace(self._embedding, rows=padded)

    def _activations(self, stages: list[list[Block]], place: int) -> Parts:
        """Of the micro-batches that one pipeline rank has under way at once."""
        recipe, parallel, longest = self._recipe, self._recipe.parallel, self.longest_sequence
        samples = recipe.train.prompts_per_step * (recipe.generation.samples_per_prompt if recipe.generates else 1)
        work = longest * math.ceil(samples / recipe.train.updates_per_step / recipe.data_parallel)
        tokens = min(max(int(recipe.train.tokens_per_microbatch), longest), work)
        ahead = parallel.pipeline - 1 - place
        under_way = ahead + 1 if len(stages) == 1 else 2 * ahead + (len(stages) - 1) * parallel.pipeline + 1
        under_way = min(under_way, math.ceil(work / tokens) * len(stages))

        layers = [layer.saved + (parallel.context - 1) * layer.keys for stage in stages for layer in stage]
        kept = self._hidden * len(layers) if recipe.model.recompute_activations else sum(layers)
        per_value = tokens * self._bytes / (parallel.tensor * parallel.context)
        saved, working = kept * under_way / len(stages) * per_value, 2 * max(layers) * per_value
        if ahead == 0:
            head = self._embedding.size // parallel.tensor * (10 if recipe.model.float32_head else self._bytes)
            saved, working = saved + (1 + parallel.tensor) * self._hidden * per_value, working + head + LOGITS_BYTES
        if parallel.fully_sharded:  # it gathers the embeddings, the layer at work and the next, with their gradients
            layer = max(sum(one.size for one in layer.on_one_of(parallel.expert)) for layer in self._layers)
            working += (self._bytes + 4) * (2 * layer + (2 - self._is_tied) * self._embedding.size)
        return Parts(activations=round(saved) * self._is_trained, workspace=round(working))
