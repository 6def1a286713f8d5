"""What a layer holds: its weights in Megatron's order, and what it keeps for each token.

The order counts, because it decides which data-parallel rank has a weight's optimizer state.
"""

import itertools
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["", "embedding", "router", "expert", "shared_expert", "convolution", "indexer"]


@dataclass(frozen=True)
class Weight:
    rows: int
    columns: int = 1
    split: Literal["rows", "columns"] | None = None  # between the tensor-parallel ranks
    kind: Kind = ""
    lora_target: str | None = None  # the value of model.lora.targets that gives it an adapter
    is_float32: bool = False
    is_of_draft: bool = False  # the multi-token prediction layer
    # The rest is where an engine splits it less than the trainer does.
    grouped_rows: int = 0  # those of key-value heads, or of Mamba's groups...
    groups: int = 1  # ...which are copied once there are more ranks than this
    is_duplicated: bool = False  # its ranks all have it whole, as those of Transformer Engine's layers do

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Keys:
    """What one attention layer has of each token in the generator's cache."""

    values: int
    heads: int = 1  # it can be split this many ways
    window: int | None = None  # of how many tokens, if not of all


@dataclass(frozen=True)
class Block:
    weights: tuple[Weight, ...] = ()  # with the experts of one rank, of as many as can share them
    expert_ranks: int = 1  # how many ranks that is
    experts_per_token: int = 0
    activations: int = 0  # values that a token keeps for the backward pass, on all tensor-parallel ranks together
    keys: tuple[Keys, ...] = ()
    recurrent_state: int = 0  # float32 values that a sequence has in the generator's cache
    estimated: tuple[str, ...] = ()  # the classes of its modules that are of no known kind

    @cached_property
    def weight_counts(self) -> Counter[Weight]:
        """With all the experts."""
        counts: Counter[Weight] = Counter()
        for weight in self.weights:
            counts[weight] += self.expert_ranks if weight.kind == "expert" else 1
        return counts

    def weights_on_a_rank(self, expert_parallel: int) -> tuple[Weight, ...]:
        """With one expert-parallel rank's experts."""
        weights: tuple[Weight, ...] = ()
        for is_expert, neighbours in itertools.groupby(self.weights, lambda weight: weight.kind == "expert"):
            weights += tuple(neighbours) * (self.expert_ranks // expert_parallel if is_expert else 1)
        return weights

    def __add__(self, other: "Block") -> "Block":
        return Block(
            weights=self.weights + other.weights,
            expert_ranks=max(self.expert_ranks, other.expert_ranks),
            experts_per_token=max(self.experts_per_token, other.experts_per_token),
            activations=self.activations + other.activations,
            keys=self.keys + other.keys,
            recurrent_state=self.recurrent_state + other.recurrent_state,
            estimated=self.estimated + other.estimated,
        )
