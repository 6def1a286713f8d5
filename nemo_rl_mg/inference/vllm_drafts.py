"""`generation.speculation` on vLLM, whose rejection sampler keeps the samples' distribution."""

from typing import Any

import numpy as np

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.inference.lookup import TOKENS_PER_READ, Lookup
from nemo_rl_mg.inference.requests import Request

MTP_CHANCE = 0.8  # of a draft layer's first token, which DeepSeek-V3's report puts at 0.85 to 0.9
MOST_REQUESTS = 1 << 20


def speculative_config(recipe: ResolvedRecipe) -> dict[str, Any]:
    generation = recipe.generation
    config: dict[str, Any] = {"num_speculative_tokens": generation.draft_tokens}
    if generation.speculation == "lookup":
        return config | {"method": "custom_class", "model": f"{__name__}.{LookupProposer.__name__}"}

    # As in `Lookup.draft`, a token pays while its chance is above R / (R + T). The k-th has the chance MTP_CHANCE ** k.
    schedule = []
    fewest_rows = 1
    for tokens in range(generation.draft_tokens, 0, -1):
        chance = MTP_CHANCE**tokens
        most_rows = int(TOKENS_PER_READ[recipe.cluster.device] * chance / (1 - chance))
        if most_rows >= fewest_rows:
            schedule.append((fewest_rows, most_rows, tokens))
            fewest_rows = most_rows + 1
    schedule.append((fewest_rows, MOST_REQUESTS, 0))
    return config | {"method": "mtp", "num_speculative_tokens_per_batch_size": schedule}


class LookupProposer:
    """vLLM makes it. `VllmEngine` then tells it of the runner and of each request, which vLLM does not."""

    def __init__(self, config: Any) -> None:
        self._lookup = Lookup(config.speculative_config.num_speculative_tokens, config.device_config.device_type)
        self._requests: dict[str, Request] = {}  # by vLLM's own id
        self._internal_ids: dict[int, str] = {}
        self.runner: Any = None

    def add(self, request: Request, internal_id: str) -> None:
        self._requests[internal_id] = request
        self._internal_ids[request.id] = internal_id
        self._lookup.add(request)

    def remove(self, request_id: int) -> None:
        del self._requests[self._internal_ids.pop(request_id)]
        self._lookup.remove(request_id)

    def load_model(self, *_: object, **__: object) -> None:
        """It has none."""

    def propose(
        self, sampled: list[list[int]], lengths: np.ndarray, tokens: np.ndarray, **_: object
    ) -> list[list[int]]:
        """A row of the runner's batch samples nothing during its prefill. `tokens` has each one's so far."""
        rows = {}
        for row, internal_id in enumerate(self.runner.input_batch.req_ids[: len(sampled)]):
            if sampled[row] and internal_id in self._requests:
                rows[row] = self._requests[internal_id]
        responses = {request.id: tokens[row, len(request.prompt) : lengths[row]] for row, request in rows.items()}
        drafts = self._lookup.draft(responses)
        return [drafts[rows[row].id] if row in rows else [] for row in range(len(sampled))]
