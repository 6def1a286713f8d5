"""What a model gives for each token: a policy's scores, from `token_logprobs`, or a critic's values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    """Values for T tokens. Those that were not asked for are None."""

    logprobs: Tensor  # [T], under the distribution that sampling draws from
    outside: Tensor  # [T], true where the filter would have dropped the token, which then joins the kept set
    unfiltered: Tensor | None = None  # [T], with temperature alone
    entropy: Tensor | None = None  # [T], of the distribution that sampling draws from
    top_logprobs: Tensor | None = None  # [T, k], of the likeliest or the given tokens, with temperature alone
    top_ids: Tensor | None = None  # [T, k]

    @property
    def values(self) -> Tensor:
        """A released name for `logprobs`, kept for users' code. A critic gives `CriticValues`."""
        return self.logprobs

    def map(self, function: Callable[..., Tensor], *others: "Scores") -> "Scores":
        """Apply `function` to each field, with the same field of the others."""
        fields: list[Any] = []
        for own, *of_others in zip(self, *others, strict=True):
            fields.append(None if own is None else function(own, *of_others))
        return Scores(*fields)


class CriticValues(NamedTuple):
    """A critic has no vocabulary, and gives one number for each of T tokens."""

    values: Tensor  # [T], of the state from which the token was sampled

    def map(self, function: Callable[..., Tensor], *others: "CriticValues") -> "CriticValues":
        """Apply `function` to the values, with those of the others."""
        of_others = [other.values for other in others]
        return CriticValues(function(self.values, *of_others))
