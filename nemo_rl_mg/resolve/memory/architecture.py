"""A model's layers and embeddings, before any layout splits them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nemo_rl_mg.resolve.memory.blocks import Block, Kind, Weight


@dataclass(frozen=True)
class Architecture:
    embedding: Weight  # the output layer has the same shape
    is_tied: bool
    first: Block  # all else that comes before the layers, such as learned positions
    layers: tuple[Block, ...]
    last: Block  # all that comes between the layers and the output layer, such as the final norm
    draft: Block  # the multi-token prediction layer, which is empty unless the recipe uses it

    @property
    def hidden_size(self) -> int:
        return self.embedding.columns

    @property
    def embeddings(self) -> int:
        return 1 if self.is_tied else 2

    @property
    def experts_per_token(self) -> int:
        return max(layer.experts_per_token for layer in self.layers)

    @property
    def estimated_modules(self) -> list[str]:
        """The classes of those whose activations and caches are not known."""
        return sorted({name for block in self._blocks for name in block.estimated})

    @cached_property
    def weight_counts(self) -> Counter[Weight]:
        counts = Counter({self.embedding: self.embeddings})
        for block in self._blocks:
            counts.update(block.weight_counts)
        return counts

    def parameters(self, kind: Kind | None = None) -> int:
        """All of them, or those of one kind."""
        counts = self.weight_counts.items()
        return sum(weight.size * count for weight, count in counts if kind is None or weight.kind == kind)

    @property
    def _blocks(self) -> tuple[Block, ...]:
        return self.first, *self.layers, self.last, self.draft
