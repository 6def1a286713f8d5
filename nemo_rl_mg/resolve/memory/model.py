"""The memory of one model, on each rank that trains it and on a device that generates with it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.layout import layers_per_stage
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.blocks import Block, Weight, layers_of
from nemo_rl_mg.resolve.memory.state import FLOAT32_BYTES, Parts, State

ASSUMED_PROMPT_TOKENS = 2048
LOGITS_BYTES = 160 << 20  # the kernel's chunk
FLOAT32_HEAD_BYTES = 10  # of workspace for each value of the output layer, with model.float32_head
VOCABULARY_MULTIPLE = 8  # of the embedding's rows on each tensor-parallel rank


class ModelMemory:
    def __init__(self, recipe: ResolvedRecipe, is_trained: bool = True) -> None:
        config = hub.read_config(recipe.model.name)
        config = config.get("text_config", config)
        try:
            self._layers = layers_of(config)
        except KeyError as error:
            raise InputError(f"model.name: a plan needs {error.args[0]} in its config.json.") from error
        self._recipe = recipe
        self._is_trained = is_trained
        self._state = State(recipe, is_trained)
        self._value_bytes = self._state.value_bytes
        self._hidden_size = config["hidden_size"]
        self._is_tied = config.get("tie_word_embeddings", False)
        self._embedding = Weight(config["vocab_size"], self._hidden_size, "rows", "embedding")
        self._embeddings = 1 if self._is_tied else 2  # the output layer has the same shape
        self._final_norm = Weight(self._hidden_size)

        self._weight_counts = Counter({self._embedding: self._embeddings, self._final_norm: 1})
        for layer in self._layers:
            self._weight_counts.update(layer.weights)
        self.parameters = sum(weight.size * count for weight, count in self._weight_counts.items())
        self.largest_tensor = self._value_bytes * max(weight.size for weight in self._weight_counts)

        prompt_tokens = recipe.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS
        self.longest_sequence = min(prompt_tokens + recipe.generation.max_new_tokens, config["max_position_embeddings"])

    def ranks(self) -> list[Parts]:
        """What each trainer rank holds."""
        parallel = self._recipe.parallel
        bounds = [0, *itertools.accumulate(layers_per_stage(parallel, len(self._layers)))]
        stages = [self._layers[start:end] for start, end in itertools.pairwise(bounds)]
        ranks: list[Parts] = []
        for pipeline_rank in range(parallel.pipeline):
            # Virtual stages are dealt out in turn: of 4 on 2 pipeline ranks, rank 0 has stages 0 and 2.
            own_stages = range(pipeline_rank, len(stages), parallel.pipeline)
            activations = self._activations([stages[stage] for stage in own_stages], pipeline_rank)
            totals = [activations] * self._state.ranks
            for stage in own_stages:
                states = self._stage_state(stages[stage], stage, len(stages))
                totals = [total + state for total, state in zip(totals, states, strict=True)]
            ranks += totals
        return ranks

    def engine_weights(self) -> int:
        generation = self._recipe.generation
        values = 0
        for weight, count in self._weight_counts.items():
            if not weight.split:
                slices = 1
            elif weight.kind == "experts":
                slices = generation.replica_devices
            else:
                slices = generation.tensor_parallel
            values += count * weight.size // slices
        return self._value_bytes * values

    def engine_cache(self) -> Parts:
        """Of one sequence of the greatest length."""
        tensor_parallel = self._recipe.generation.tensor_parallel
        values_per_token = sum(layer.kv_cache // min(tensor_parallel, layer.kv_heads) for layer in self._layers)
        state_values = sum(layer.recurrent_state for layer in self._layers) // tensor_parallel
        return Parts(
            kv_cache=values_per_token * self.longest_sequence * self._value_bytes,
            mamba_cache=FLOAT32_BYTES * state_values,
        )

    def _stage_state(self, layers: list[Block], stage: int, stages: int) -> list[Parts]:
        weights = list(self._stage_weights(layers, stage, stages))
        if self._recipe.parallel.fully_sharded:
            return self._state.sharded(weights)
        return self._state.replicated(weights, is_first_stage=stage == 0, is_tied=self._is_tied)

    def _stage_weights(self, layers: list[Block], stage: int, stages: int) -> Iterator[Weight]:
        """The whole tensors of which a rank of this stage has a slice."""
        parallel = self._recipe.parallel
        embedding = self._embedding
        if parallel.tensor > 1:
            padded_rows = buffers.round_up(embedding.rows, VOCABULARY_MULTIPLE * parallel.tensor)
            embedding = replace(embedding, rows=padded_rows)
        if stage == 0:
            yield embedding
        for layer in layers:
            yield from layer.weights_on_a_rank(parallel.expert)
        if stage == stages - 1:
            yield self._final_norm
            if stages > 1 or not self._is_tied:  # in a pipeline, the last stage has its own copy of a tied embedding
                yield embedding

    def _activations(self, stages: list[list[Block]], pipeline_rank: int) -> Parts:
        """Of the micro-batches that one pipeline rank has under way at once, in its virtual stages."""
        recipe = self._recipe
        parallel = recipe.parallel
        tokens, microbatches = self._microbatches()
        in_flight = self._forward_passes_in_flight(pipeline_rank, len(stages), microbatches)
        # What a micro-batch takes on one rank, for each value that a token keeps.
        bytes_per_value = tokens * self._value_bytes / (parallel.tensor * parallel.context)

        layer_values = []
        for layer in itertools.chain.from_iterable(stages):
            gathered_keys = (parallel.context - 1) * layer.kv_cache  # from the other context-parallel ranks
            layer_values.append(layer.activations + gathered_keys)
        if recipe.model.recompute_activations:
            saved_values = self._hidden_size * len(layer_values)  # only each layer's input
        else:
            saved_values = sum(layer_values)
        saved_bytes = saved_values * in_flight / len(stages) * bytes_per_value
        workspace_bytes = 2 * max(layer_values) * bytes_per_value

        if pipeline_rank == parallel.pipeline - 1:
            # The final norm's input, and its output gathered from the tensor-parallel ranks.
            saved_bytes += (1 + parallel.tensor) * self._hidden_size * bytes_per_value
            head_value_bytes = FLOAT32_HEAD_BYTES if recipe.model.float32_head else self._value_bytes
            workspace_bytes += self._embedding.size // parallel.tensor * head_value_bytes
            workspace_bytes += LOGITS_BYTES
        if parallel.fully_sharded:
            workspace_bytes += self._unsharded_bytes()
        return Parts(activations=round(saved_bytes) if self._is_trained else 0, workspace=round(workspace_bytes))

    def _microbatches(self) -> tuple[int, int]:
        """The tokens of a full one, and how many of those a data-parallel rank has in an update."""
        recipe = self._recipe
        samples = recipe.train.prompts_per_step
        if recipe.generates:
            samples *= recipe.generation.samples_per_prompt
        samples_per_rank = math.ceil(samples / recipe.train.updates_per_step / recipe.data_parallel)
        tokens_per_rank = self.longest_sequence * samples_per_rank
        capacity = max(recipe.train.tokens_per_microbatch, self.longest_sequence)  # no sequence is cut
        tokens = min(capacity, tokens_per_rank)
        return tokens, math.ceil(tokens_per_rank / tokens)

    def _forward_passes_in_flight(self, pipeline_rank: int, virtual_stages: int, microbatches: int) -> int:
        """Each is of one micro-batch through one virtual stage, and waits for its backward pass.

        In Megatron's 1F1B schedule, they are the passes of the warm-up and one more. So the ranks of a pipeline of 4
        have 4, 3, 2 and 1, and with 2 virtual stages 11, 9, 7 and 5.
        """
        pipeline = self._recipe.parallel.pipeline
        later_ranks = pipeline - 1 - pipeline_rank
        warmup = later_ranks if virtual_stages == 1 else 2 * later_ranks + (virtual_stages - 1) * pipeline
        return min(warmup + 1, microbatches * virtual_stages)

    def _unsharded_bytes(self) -> int:
        """FSDP gathers the embeddings, the layer at work and the next, with their gradients."""
        largest_layer = 0
        for layer in self._layers:
            weights = layer.weights_on_a_rank(self._recipe.parallel.expert)
            largest_layer = max(largest_layer, sum(weight.size for weight in weights))
        values = 2 * largest_layer + self._embeddings * self._embedding.size
        return (self._value_bytes + FLOAT32_BYTES) * values
