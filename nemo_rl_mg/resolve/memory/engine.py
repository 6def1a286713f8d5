"""What the ranks of an engine hold. Those of one pipeline stage all hold as much."""

import itertools
from collections import Counter

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.resolve.memory.blocks import Keys, Weight
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.state import FLOAT32_BYTES, GIB, Parts, context_bytes, dtype_bytes
from nemo_rl_mg.resolve.memory.step import Step

WORKSPACE_BYTES = 4 * GIB  # vLLM's activations and graphs
FP8_BYTES = 1
NEVER_QUANTISED = ("embedding", "router", "convolution")


class EngineMemory:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self._generation = recipe.generation
        self._model = architecture_of(recipe)
        self._step = Step(recipe)
        self._is_vllm_on_gpu = recipe.cluster.device == "cuda" and recipe.generation.backend == "vllm"
        self._has_embeddings_everywhere = config_of(recipe.model).family.has_embeddings_on_every_engine_stage
        self._is_quantised = bool(recipe.generation.vllm.get("quantization"))

        self.stages = range(recipe.generation.pipeline_parallel)
        layer_counts = vllm_layers_per_stage(len(self._model.layers), len(self.stages))
        bounds = [0, *itertools.accumulate(layer_counts)]
        self.layer_numbers = [range(start, end) for start, end in itertools.pairwise(bounds)]  # by stage
        self._layers = [self._model.layers[start:end] for start, end in itertools.pairwise(bounds)]
        if recipe.drafts_by_mtp:
            self._layers[-1] += (self._model.draft,)
        self._weights = [self._stage_weights(stage) for stage in self.stages]
        # Of the greatest length, that the cache of one data-parallel rank has room for.
        self.sequences = self._count_sequences()

    def stage_of(self, generator_rank: int) -> int:
        return generator_rank // self._generation.tensor_parallel % len(self.stages)

    def phases(self, stage: int) -> dict[str, Parts]:
        """On one device of the stage. A colocated engine is "asleep" while the trainer works."""
        context = Parts(overhead=context_bytes(self._recipe))
        weights = Parts(engine_weights=self.held_bytes(stage))
        cache = Parts({name: size * self.sequences for name, size in self._sequence_cache(stage).items()})
        workspace = Parts(workspace=WORKSPACE_BYTES if self._is_vllm_on_gpu else 0)
        generating = weights + cache + workspace + context

        receiving = Parts(buckets=2 * self.bucket_bytes(stage))
        if self._is_quantised:  # a layer is quantised once all of it has arrived
            receiving["workspace"] = max(self._sent_bytes(layer.weight_counts) for layer in self._layers[stage])
        if not self._generation.is_colocated:
            return {"generate": generating, "sync": generating + receiving, "train": generating}
        asleep = context if self._is_vllm_on_gpu else weights + context  # the others keep their weights
        return {"generate": generating, "sync": weights + context + receiving, "asleep": asleep}

    def held_bytes(self, stage: int) -> int:
        """Of one rank's weights."""
        total = 0
        for weight, count in self._weights[stage].items():
            is_matrix = weight.columns > 1 and weight.kind not in NEVER_QUANTISED
            value_bytes = FP8_BYTES if self._is_quantised and is_matrix else dtype_bytes(self._recipe)
            total += count * self._slice_size(weight) * value_bytes
        return total

    def bucket_bytes(self, stage: int) -> int:
        """A bucket has room for the rank's largest slice of one tensor."""
        largest = 0
        for weight in self._weights[stage]:
            is_whole_expert = weight.kind == "expert" and self._generation.expert_parallel
            largest = max(largest, weight.size if is_whole_expert else self._slice_size(weight))
        return max(self._generation.bucket_bytes, largest * dtype_bytes(self._recipe))

    def has_embedding(self, stage: int) -> bool:
        return self._has_embeddings_everywhere or stage == 0 or (self._model.is_tied and stage == self.stages[-1])

    def has_output_layer(self, stage: int) -> bool:
        """Apart from the embedding."""
        return not self._model.is_tied and (self._has_embeddings_everywhere or stage == self.stages[-1])

    def cuts(self, weight: Weight) -> list[tuple[int, int]]:
        """The values of each part of it, and into how many slices the ranks cut that part."""
        generation = self._generation
        tensor = generation.tensor_parallel
        if weight.kind == "expert":  # all the ranks of a stage share them: whole, or else in slices
            is_sliced = weight.split and not generation.expert_parallel
            return [(weight.size, tensor * generation.data_parallel if is_sliced else 1)]
        # vLLM then splits an MoE layer's tokens between the tensor-parallel ranks, in the place of its shared experts.
        splits_tokens = generation.expert_parallel and generation.data_parallel > 1
        if not weight.split or weight.is_duplicated or (weight.kind == "shared_expert" and splits_tokens):
            return [(weight.size, 1)]
        grouped = weight.grouped_rows * weight.columns
        if not grouped:
            return [(weight.size, tensor)]
        return [(weight.size - grouped, tensor), (grouped, min(tensor, weight.groups))]

    def _stage_weights(self, stage: int) -> Counter[Weight]:
        """The whole tensors of which a rank of this stage has a slice."""
        model = self._model
        weights: Counter[Weight] = Counter()
        for layer in self._layers[stage]:
            weights.update(layer.weight_counts)
        if self.has_embedding(stage):
            weights[model.embedding] += 1
        if self.has_output_layer(stage):
            weights[model.embedding] += 1
        if stage == self.stages[0]:
            weights.update(model.first.weight_counts)
        if stage == self.stages[-1]:
            weights.update(model.last.weight_counts)
        return weights

    def _slice_size(self, weight: Weight) -> int:
        """The values that one rank has of it. With expert parallelism, an expert's is the mean over the ranks."""
        generation = self._generation
        values = sum(values // slices for values, slices in self.cuts(weight))
        if weight.kind == "expert" and generation.expert_parallel:
            return values // (generation.tensor_parallel * generation.data_parallel)
        return values

    def _sent_bytes(self, weights: Counter[Weight]) -> int:
        """To one rank of a stage that has these weights. They travel in `model.dtype`, to an FP8 engine too."""
        values = sum(count * self._slice_size(weight) for weight, count in weights.items())
        return values * dtype_bytes(self._recipe)

    def _sequence_cache(self, stage: int) -> Parts:
        """Of one sequence of the greatest length, on one rank."""
        tensor = self._generation.tensor_parallel
        layers = self._layers[stage]
        cached_values = sum(self._cached_values(keys) for layer in layers for keys in layer.keys)
        is_fp8 = str(self._generation.vllm.get("kv_cache_dtype")).startswith("fp8")
        value_bytes = FP8_BYTES if is_fp8 else dtype_bytes(self._recipe)
        state_values = sum(layer.recurrent_state for layer in layers) // tensor
        return Parts(kv_cache=cached_values * value_bytes, mamba_cache=FLOAT32_BYTES * state_values)

    def _cached_values(self, keys: Keys) -> int:
        """Of one sequence in one layer. An engine frees the keys that have left a window."""
        longest = self._step.longest_sequence
        tokens = min(longest, keys.window or longest)
        return tokens * (keys.values // min(self._generation.tensor_parallel, keys.heads))

    def _count_sequences(self) -> int:
        """vLLM fills its share of a GPU with cache, as far as its fullest stage can. Others hold what they decode."""
        if not (self._recipe.generates and self._is_vllm_on_gpu):
            return self._step.samples_per_engine()
        share = self._generation.memory_share * self._recipe.cluster.device_memory_gib * GIB
        counts = []
        for stage in self.stages:
            room = share - self.held_bytes(stage) - WORKSPACE_BYTES
            sequence_bytes = max(1, self._sequence_cache(stage).total())  # a hybrid's stage may have only MLPs
            counts.append(max(0, int(room // sequence_bytes)))
        return min(counts)


def vllm_layers_per_stage(layers: int, stages: int) -> list[int]:
    """Spare layers go to the stages just before the last: 10 layers in 4 stages are [2, 3, 3, 2]."""
    each, spare = divmod(layers, stages)
    return [each] * (stages - 1 - spare) + [each + 1] * spare + [each]
