"""The arguments and results of `PolicyWorker`'s methods. The driver imports this, so it needs no Megatron."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.scores import CriticValues, Scores

# A value for each response token, alone or with metrics of the same shape.
LossResult = Tensor | tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[Scores, Batch], LossResult]
CriticLoss = Callable[[CriticValues, Batch], LossResult]

# What can be offloaded. Gradients go with the optimizer.
Part = Literal["weights", "optimizer"]


class ScoringOptions(TypedDict, total=False):
    """Options of `token_logprobs`. Those that are left out come from the recipe, or from the batch's fields."""

    temperature: float
    top_k: int | None
    top_p: float
    vocab_size: int | None
    unfiltered: bool
    entropy: bool
    top_logprobs: int
    top_ids: Tensor | None  # None sets aside the batch's field of that name
    kept_ids: Tensor | None  # likewise
    float32: bool


# The temperature alone, under which a KL term compares the policy with the reference.
NO_FILTER = ScoringOptions(top_k=None, top_p=1.0, kept_ids=None)


@dataclass(frozen=True)
class Shard:
    """A rank's data-parallel shard. All ranks of a shard get the same micro-batches, and one returns the results."""

    dp_rank: int
    returns_results: bool


@dataclass(frozen=True)
class UpdateResult:
    metrics: dict[str, float]  # of the whole update, and the same on every rank: grad_norm, lr, the experts' load...
    # Over this shard's tokens: loss, computed_tokens, flops and the loss's metrics. Empty unless `returns_results`.
    sums: dict[str, float]


class LayerOutput(NamedTuple):
    """The t tokens of a sequence that one rank has, which may include padding."""

    positions: Tensor  # [t]
    hidden_states: Tensor  # [t, H]: the residual stream
