"""The weights, gradients and optimizer state of one pipeline stage, on each of its ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.blocks import Weight

# Bytes, by what they hold. "checkpoint" is the rank's share of one, which a save copies to the host.
# Being counters, `a + b` leaves out the parts that are 0, and `a.update(b)` adds and keeps them.
Parts = Counter[str]

GIB = 2**30
CONTEXT_BYTES = 2 * GIB  # CUDA's and NCCL's own, in each process on a GPU

# Bytes for each trained value.
FLOAT32_BYTES = 4  # a gradient, or a master weight
MOMENTS_BYTES = 8  # Adam's two
OPTIMIZER_BYTES = FLOAT32_BYTES + MOMENTS_BYTES


def dtype_bytes(recipe: ResolvedRecipe) -> int:
    return 2 if recipe.model.dtype == "bfloat16" else 4


def context_bytes(recipe: ResolvedRecipe) -> int:
    return CONTEXT_BYTES if recipe.cluster.device == "cuda" else 0


def is_split_by_trainer(weight: Weight, recipe: ResolvedRecipe) -> bool:
    is_whole = weight.is_duplicated and recipe.model.uses_transformer_engine
    return weight.split is not None and not is_whole


class _BufferKey(NamedTuple):
    """Megatron's DDP has one buffer for each."""

    is_expert_parallel: bool
    value_bytes: int


class State:
    """`weights` are the whole tensors of which a rank has a slice. `counts` are of tensors with all their experts."""

    def __init__(self, recipe: ResolvedRecipe, is_trained: bool) -> None:
        self._recipe = recipe
        self._is_trained = is_trained
        self.ranks = recipe.trainer_ranks // recipe.parallel.pipeline
        self.value_bytes = dtype_bytes(recipe)

    def replicated(self, weights: list[Weight], is_first_stage: bool, is_tied: bool) -> list[Parts]:
        """With DDP and the distributed optimizer: replicas hold the same weights, and share the optimizer's state."""
        parallel = self._recipe.parallel
        frozen_bytes = self._frozen_bytes(weights)
        replicas = self.ranks // parallel.tensor
        saved_bytes = self._frozen_bytes(list(filter(self._is_saved_if_frozen, weights))) // replicas
        ranks = [Parts(weights=frozen_bytes, checkpoint=saved_bytes) for _ in range(self.ranks)]

        has_buckets = is_first_stage and parallel.overlap_communication and replicas > 1
        bucket_size = buffers.bucket_size(replicas) if has_buckets else math.inf
        for key, parameters in self._buffers(weights, is_tied).items():
            # The ranks of one replica are neighbours. With 2 in each, ranks 0 to 3 have the shards 0, 0, 1 and 1.
            ranks_per_replica = parallel.expert * parallel.expert_tensor if key.is_expert_parallel else parallel.tensor
            buffer_size, shard_sizes = buffers.lay_out(parameters, self.ranks // ranks_per_replica, bucket_size)
            is_own_master = key.value_bytes == FLOAT32_BYTES
            optimizer_bytes = MOMENTS_BYTES if is_own_master else OPTIMIZER_BYTES
            for rank, parts in enumerate(ranks):
                shard_size = shard_sizes[rank // ranks_per_replica]
                parts.update(self._parts(buffer_size * key.value_bytes, buffer_size, optimizer_bytes * shard_size))
                parts["checkpoint"] += (key.value_bytes + OPTIMIZER_BYTES) * shard_size
        return ranks

    def mean(self, counts: Mapping[Weight, int]) -> Parts:
        """Over the ranks, and without padding. Under FSDP, it is what each of them has."""
        is_sharded = self._recipe.parallel.fully_sharded
        parts = Parts()
        for weight, count in counts.items():
            value_bytes = self._value_bytes(weight)
            holders = self._slices(weight) * self._expert_ranks(weight)  # of one whole copy
            optimizer_shards = holders * self._copies(weight)
            weight_shards = optimizer_shards if is_sharded else holders

            trained = count * sum(self._trained_sizes(weight))
            frozen = count * weight.size if self._is_frozen(weight) else 0
            weight_bytes = (trained + frozen) * value_bytes // weight_shards
            # FSDP's master weights never move to the host. Under DDP, a float32 weight is its own master.
            has_movable_master = not is_sharded and value_bytes != FLOAT32_BYTES
            movable_bytes = (OPTIMIZER_BYTES if has_movable_master else MOMENTS_BYTES) * trained // optimizer_shards
            parts.update(self._parts(weight_bytes, trained // weight_shards, movable_bytes))
            if is_sharded:
                parts["optimizer"] += FLOAT32_BYTES * trained // optimizer_shards
            parts["checkpoint"] += self.checkpoint_bytes({weight: count}) // optimizer_shards
        return parts

    def gathered_bytes(self, counts: Mapping[Weight, int]) -> int:
        """Of a rank's slices and their gradients, while FSDP has them gathered."""
        total = 0
        for weight, count in counts.items():
            whole_bytes = weight.size * self._value_bytes(weight) + FLOAT32_BYTES * sum(self._trained_sizes(weight))
            total += count * whole_bytes // (self._slices(weight) * self._expert_ranks(weight))
        return total

    def checkpoint_bytes(self, counts: Mapping[Weight, int]) -> int:
        """Of these tensors, on all ranks together."""
        total = 0
        for weight, count in counts.items():
            value_bytes = self._value_bytes(weight)
            total += count * sum(self._trained_sizes(weight)) * (value_bytes + OPTIMIZER_BYTES)
            if self._is_frozen(weight) and self._is_saved_if_frozen(weight):
                total += count * weight.size * value_bytes
        return total

    def _is_saved_if_frozen(self, weight: Weight) -> bool:
        """A teacher is not saved, nor a draft layer that only the engines use. LoRA saves only the adapters."""
        return self._is_trained and not self._recipe.model.lora and not self._is_frozen_draft(weight)

    def _is_frozen_draft(self, weight: Weight) -> bool:
        return weight.is_of_draft and not self._recipe.model.train_mtp

    def _is_frozen(self, weight: Weight) -> bool:
        return bool(self._recipe.model.lora) or not self._trained_sizes(weight)

    def _frozen_bytes(self, weights: list[Weight]) -> int:
        """Of a rank's weights that are in no buffer."""
        total = 0
        for weight in weights:
            if self._is_frozen(weight):
                total += weight.size // self._slices(weight) * self._value_bytes(weight)
        return total

    def _buffers(self, weights: list[Weight], is_tied: bool) -> dict[_BufferKey, list[tuple[int, bool]]]:
        """The trained parameters of each of a rank's buffers, as `buffers.lay_out` takes them."""
        parallel = self._recipe.parallel
        experts_have_own_buffer = parallel.expert > 1 or parallel.expert_tensor != parallel.tensor
        parameters = defaultdict(list)
        for weight in reversed(weights):
            key = _BufferKey(weight.kind == "expert" and experts_have_own_buffer, self._value_bytes(weight))
            # The first and the last stage each hold a tied embedding, and must shard it alike.
            needs_own_bucket = is_tied and parallel.pipeline > 1 and weight.kind == "embedding"
            for size in self._trained_sizes(weight):
                parameters[key].append((size // self._slices(weight), needs_own_bucket))
        return parameters

    def _parts(self, weight_bytes: int, gradient_values: int, movable_bytes: int) -> Parts:
        """`movable_bytes` of the optimizer's can be on the host."""
        recipe = self._recipe
        has_reference = recipe.algorithm.kl_coef and not recipe.model.lora
        parts = Parts(
            weights=weight_bytes,
            gradients=FLOAT32_BYTES * gradient_values,
            reference=weight_bytes if has_reference else 0,
        )
        parts["optimizer_on_host" if recipe.optimizer.on_host else "optimizer"] = movable_bytes
        return parts

    def _trained_sizes(self, weight: Weight) -> list[int]:
        """Its own, or those of its adapter's factors, in the order of the backward pass."""
        model = self._recipe.model
        is_frozen_router = weight.kind == "router" and model.freeze_router
        if not self._is_trained or is_frozen_router or self._is_frozen_draft(weight) or weight.kind == "indexer":
            return []
        if not model.lora:
            return [weight.size]
        if weight.lora_target not in model.lora.targets:
            return []
        return [model.lora.rank * weight.rows, model.lora.rank * weight.columns]

    def _slices(self, weight: Weight) -> int:
        """How many tensor-parallel ranks split it."""
        parallel = self._recipe.parallel
        if not is_split_by_trainer(weight, self._recipe):
            return 1
        return parallel.expert_tensor if weight.kind == "expert" else parallel.tensor

    def _expert_ranks(self, weight: Weight) -> int:
        return self._recipe.parallel.expert if weight.kind == "expert" else 1

    def _copies(self, weight: Weight) -> int:
        """How many data-parallel and context-parallel ranks have the same slice of it."""
        parallel = self._recipe.parallel
        return self.ranks // (parallel.expert * parallel.expert_tensor if weight.kind == "expert" else parallel.tensor)

    def _value_bytes(self, weight: Weight) -> int:
        return FLOAT32_BYTES if weight.is_float32 else self.value_bytes
