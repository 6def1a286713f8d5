"""What `token_logprobs` returns."""

from collections.abc import Callable
from typing import NamedTuple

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
        """A critic has no vocabulary, and gives these in the place of log-probs."""
        return self.logprobs

    def map(self, function: Callable[..., Tensor], *others: "Scores") -> "Scores":
        """Apply `function` to each field, with the same field of the others."""
        fields = zip(self, *others, strict=True)
        return Scores(*(None if parts[0] is None else function(*parts) for parts in fields))  # type: ignore[arg-type]
