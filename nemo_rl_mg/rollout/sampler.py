"""Makes the engines' requests, each with an id and a seed."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.inference.requests import Completion, Request
from nemo_rl_mg.rollout.protocol import Complete, Engines


def request_seed(run_seed: int, validation_step: int | None, position: int, sample: int, turn: int) -> int:
    """It depends on no replica and no timing, so a resumed run samples the same."""
    stream = 0 if validation_step is None else validation_step + 1
    (state,) = np.random.SeedSequence([stream, position, sample, turn, run_seed]).generate_state(1, np.uint64)
    return int(state) >> 2  # so that it fits in a signed 64-bit integer


@dataclass(frozen=True)
class GroupSampler:
    """The requests of one group, which all go to one engine."""

    complete: Complete
    request_ids: Iterator[int]
    sampling: Sampling
    run_seed: int
    validation_step: int | None
    position: int

    async def sample(
        self, context: np.ndarray, max_new_tokens: int, index: int, turn: int = 0, stop: tuple[str, ...] = ()
    ) -> Completion:
        """For the group's sample of this index."""
        seed = request_seed(self.run_seed, self.validation_step, self.position, index, turn)
        is_trained = self.validation_step is None
        request = Request(next(self.request_ids), context, max_new_tokens, self.sampling, seed, is_trained, stop)
        return await self.complete(request)


class Sampler:
    """Engines take requests from one sampler only, since it numbers them."""

    def __init__(self, engines: Engines, run_seed: int) -> None:
        self.engines = engines
        self._run_seed = run_seed
        self._request_ids = itertools.count()

    @contextmanager
    def group(
        self, settings: Sampling, position: int, tokens: int, validation_step: int | None = None
    ) -> Iterator[GroupSampler]:
        """`position` is the prompt's in its stream, and `tokens` the most that the group may come to."""
        # `settings` is a whole section of the recipe, of which a request need carry only these keys.
        sampling = Sampling.model_construct(**settings.model_dump(include=set(Sampling.model_fields)))
        with self.engines.reserve(tokens) as complete:
            yield GroupSampler(complete, self._request_ids, sampling, self._run_seed, validation_step, position)
