"""The memory of one model, on each rank that trains it and on a device that generates with it."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.layout import layers_per_stage
from nemo_rl_mg.planning import buffers
from nemo_rl_mg.planning.blocks import Block, Weight, layers_of

ASSUMED_PROMPT_TOKENS = 2048
LOGITS_BYTES = 160 << 20  # the kernel's chunk

Parts = Counter[str]  # bytes


class ModelMemory:
    """The recipe must be resolved."""

    def __init__(self, recipe: Recipe, is_trained: bool = True) -> None:
        config = hub.read_config(recipe.model.name)
        config = config.get("text_config", config)
        try:
            self._layers = layers_of(config)
        except KeyError as error:
            raise InputError(f"model.name: a plan needs {error.args[0]} in its config.json.") from error
        self._recipe, self._is_tied = recipe, config.get("tie_word_embeddings", False)
        self._is_trained = is_trained
        self._hidden, self._bytes = config["hidden_size"], 2 if recipe.model.dtype == "bfloat16" else 4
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
            parts = [Parts() for _ in range(self._recipe.trainer_ranks // parallel.pipeline)]
            for stage in range(place, len(stages), parallel.pipeline):
                held = list(self._held(stages[stage], stage, len(stages)))
                if parallel.fully_sharded:
                    self._add_sharded_state(parts, held)
                else:
                    self._add_state(parts, held, is_first=stage == 0)
            activations = self._activations(stages[place :: parallel.pipeline], place)
            ranks += [part + activations for part in parts]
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
            others = sum(weight.kind == "experts" for weight in layer.weights) * (1 - 1 / parallel.expert)
            elsewhere = iter(range(round(others)))
            yield from (one for one in layer.weights if one.kind != "experts" or next(elsewhere, None) is None)
        if stage == stages - 1:
            yield Weight(self._hidden)
            if stages > 1 or not self._is_tied:
                yield replace(self._embedding, rows=padded)

    def _add_state(self, ranks: list[Parts], weights: list[Weight], is_first: bool) -> None:
        """Weights, gradients and the optimizer's state, of one stage."""
        recipe, parallel = self._recipe, self._recipe.parallel
        experts_are_apart = parallel.expert > 1 or parallel.expert_tensor != parallel.tensor
        shares_embedding = self._is_tied and parallel.pipeline > 1
        frozen, by_buffer = 0, defaultdict(list)
        for weight in reversed(weights):
            is_expert, width = weight.kind == "experts", self._width(weight)
            ways = parallel.expert_tensor if is_expert else parallel.tensor if weight.split else 1
            trained = self._trained_sizes(weight)
            frozen += 0 if trained and not recipe.model.lora else weight.size // ways * width
            is_alone = shares_embedding and weight.kind == "embedding"
            for size in trained:
                by_buffer[is_expert and experts_are_apart, width].append((size // ways, is_alone))

        replicas = len(ranks) // parallel.tensor
        has_buckets = is_first and parallel.overlap_communication and replicas > 1
        for (is_expert, width), parameters in by_buffer.items():
            stride = parallel.expert * parallel.expert_tensor if is_expert else parallel.tensor
            bucket = buffers.bucket_size(replicas) if has_buckets else math.inf
            total, held = buffers.lay_out(parameters, len(ranks) // stride, bucket)
            for rank, parts in enumerate(ranks):
                masters = 0 if width == 4 else 4  # a float32 weight is its own
                own = held[rank // stride]
                parts.update(self._state(total * width, total, own, masters, masters_move=True), gathered=12 * total)
        for parts in ranks:
            parts["weights"] += frozen

    def _add_sharded_state(self, ranks: list[Parts], weights: list[Weight]) -> None:
        """Without FSDP's padding. It gathers the embeddings, the layer at work and the next, with their gradients."""
        expert, parts = self._recipe.parallel.expert, Parts()
        for weight, count in Counter(weights).items():
            share = count * weight.size * (expert if weight.kind == "experts" else 1) // len(ranks)
            trained = share * len(self._trained_sizes(weight))
            parts.update(self._state(share * self._width(weight), trained, trained, 4, masters_move=False))
            parts.update(whole_weights=count * weight.size * self._width(weight), gathered=12 * trained)
        layers = (
            sum(one.size // (expert if one.kind == "experts" else 1) for one in layer.weights) for layer in self._layers
        )
        parts["workspace"] = (self._bytes + 4) * (2 * max(layers) + (2 - self._is_tied) * self._embedding.size)
        for rank in ranks:
            rank.update(parts)

    def _state(self, weight_bytes: int, gradients: int, stepped: int, master_bytes: int, masters_move: bool) -> Parts:
        recipe = self._recipe
        away = (8 + master_bytes * masters_move) * recipe.optimizer.on_host
        return Parts(
            weights=weight_bytes,
            gradients=4 * gradients,
            optimizer=stepped * (8 + master_bytes - away),
            optimizer_on_host=stepped * away,
            reference=weight_bytes if recipe.algorithm.kl_coef and not recipe.model.lora else 0,
        )

    def _trained_sizes(self, weight: Weight) -> list[int]:
        """Its own, or those of its adapter's factors, in the order of the backward pass."""
        model = self._recipe.model
        if not self._is_trained or (weight.kind == "router" and model.freeze_router):
            return []
        if model.lora:
            return [model.lora.rank * weight.rows, model.lora.rank * weight.columns] * (
                weight.kind in model.lora.targets
            )
        return [weight.size]

    def _width(self, weight: Weight) -> int:
        return 4 if weight.is_float32 else self._bytes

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
        return Parts(activations=round(saved) * self._is_trained, workspace=round(working))
