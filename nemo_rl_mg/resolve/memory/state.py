"""The weights, gradients and optimizer state of one pipeline stage, on each of its ranks."""

import math
from collections import Counter, defaultdict

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.blocks import Weight

Parts = Counter[str]  # bytes. "gathered" is what a save brings together on the host.


class State:
    """Each method takes the whole tensors of which a rank has a slice."""

    def __init__(self, recipe: ResolvedRecipe, is_trained: bool) -> None:
        self._recipe, self._is_trained = recipe, is_trained
        self.ranks = recipe.trainer_ranks // recipe.parallel.pipeline
        self.value_bytes = 2 if recipe.model.dtype == "bfloat16" else 4

    def replicated(self, weights: list[Weight], is_first: bool, is_tied: bool) -> list[Parts]:
        recipe, parallel = self._recipe, self._recipe.parallel
        experts_are_apart = parallel.expert > 1 or parallel.expert_tensor != parallel.tensor
        frozen, by_buffer = 0, defaultdict(list)
        for weight in reversed(weights):
            is_expert, width = weight.kind == "experts", self._width(weight)
            ways = parallel.expert_tensor if is_expert else parallel.tensor if weight.split else 1
            trained = self._trained_sizes(weight)
            frozen += 0 if trained and not recipe.model.lora else weight.size // ways * width
            is_alone = is_tied and parallel.pipeline > 1 and weight.kind == "embedding"
            for size in trained:
                by_buffer[is_expert and experts_are_apart, width].append((size // ways, is_alone))

        ranks, replicas = [Parts(weights=frozen) for _ in range(self.ranks)], self.ranks // parallel.tensor
        has_buckets = is_first and parallel.overlap_communication and replicas > 1
        bucket = buffers.bucket_size(replicas) if has_buckets else math.inf
        for (is_expert, width), parameters in by_buffer.items():
            stride = parallel.expert * parallel.expert_tensor if is_expert else parallel.tensor
            total, held = buffers.lay_out(parameters, self.ranks // stride, bucket)
            for rank, parts in enumerate(ranks):
                own = held[rank // stride]
                masters = 0 if width == 4 else 4 * own  # a float32 weight is its own master
                parts.update(self._parts(total * width, total, movable=8 * own + masters), gathered=12 * total)
        return ranks

    def sharded(self, weights: list[Weight]) -> list[Parts]:
        """Without FSDP's padding."""
        parts = Parts()
        for weight, count in Counter(weights).items():
            width, held = self._width(weight), count * weight.size
            share = held * (self._recipe.parallel.expert if weight.kind == "experts" else 1) // self.ranks
            trained = share * len(self._trained_sizes(weight))
            parts.update(self._parts(share * width, trained, movable=8 * trained), optimizer=4 * trained)
            parts.update(whole_weights=held * width, gathered=12 * trained)
        return [parts] * self.ranks

    def _parts(self, weight_bytes: int, gradients: int, movable: int) -> Parts:
        """`movable` bytes of the optimizer's can be on the host."""
        recipe = self._recipe
        reference = weight_bytes if recipe.algorithm.kl_coef and not recipe.model.lora else 0
        place = "optimizer_on_host" if recipe.optimizer.on_host else "optimizer"
        return Parts({"weights": weight_bytes, "gradients": 4 * gradients, "reference": reference, place: movable})

    def _trained_sizes(self, weight: Weight) -> list[int]:
        """Its own, or those of its adapter's factors, in the order of the backward pass."""
        lora, is_frozen = self._recipe.model.lora, weight.kind == "router" and self._recipe.model.freeze_router
        if not self._is_trained or is_frozen or (lora and weight.kind not in lora.targets):
            return []
        return [lora.rank * weight.rows, lora.rank * weight.columns] if lora else [weight.size]

    def _width(self, weight: Weight) -> int:
        return 4 if weight.is_float32 else self.value_bytes
