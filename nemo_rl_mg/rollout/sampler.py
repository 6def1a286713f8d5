"""Makes the engines' requests, each with an id and a seed."""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import xxhash

from nemo_rl_mg.config import ResolvedRecipe, Sampling
from nemo_rl_mg.inference.requests import Completion, Request
from nemo_rl_mg.rollout.protocol import Complete, Engines

REMEMBERED_PROMPTS = 200_000
REMEMBERED_RESPONSES = 4  # to each
REMEMBERED_TOKENS = 1 << 26  # of those in all: 256 MiB


def request_seed(run_seed: int, validation_step: int | None, position: int, sample: int, turn: int) -> int:
    """It depends on no replica and no timing, so a resumed run samples the same."""
    stream = 0 if validation_step is None else validation_step + 1
    (state,) = np.random.SeedSequence([stream, position, sample, turn, run_seed]).generate_state(1, np.uint64)
    return int(state) >> 2  # so that it fits in a signed 64-bit integer


@dataclass
class _Earlier:
    """The last responses to one prompt."""

    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=REMEMBERED_RESPONSES))
    responses: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=REMEMBERED_RESPONSES))

    @property
    def tokens(self) -> int:
        return sum(len(response) for response in self.responses)


class _History:
    """It tells how long a prompt's responses will be, and what to draft. It changes no sample, and is not saved."""

    def __init__(self, keeps_responses: bool) -> None:
        self._keeps_responses = keeps_responses
        self._by_prompt: OrderedDict[int, _Earlier] = OrderedDict()  # the least recent first
        self._tokens = 0

    def of(self, prompt: int) -> _Earlier:
        return self._by_prompt.get(prompt) or _Earlier()

    def add(self, prompt: int, response: np.ndarray) -> None:
        earlier = self._by_prompt.setdefault(prompt, _Earlier())
        self._by_prompt.move_to_end(prompt)
        earlier.lengths.append(len(response))
        if self._keeps_responses:
            self._tokens -= earlier.tokens
            earlier.responses.append(response)
            self._tokens += earlier.tokens
        while len(self._by_prompt) > REMEMBERED_PROMPTS or self._tokens > REMEMBERED_TOKENS:
            _, forgotten = self._by_prompt.popitem(last=False)
            self._tokens -= forgotten.tokens


@dataclass
class Progress:
    """What the scheduler and a group's sampler know of each other."""

    due: int = 0  # the groups of one step have the same, and those of later steps a higher one
    requests: int = 0  # that the engines have
    active_at: float = field(default_factory=time.monotonic)  # when the last began or ended


@dataclass(frozen=True)
class GroupSampler:
    """The requests of one group, which go to one engine unless another has less to do."""

    complete: Complete
    request_ids: Iterator[int]
    history: _History
    sampling: Sampling
    run_seed: int
    validation_step: int | None
    position: int
    progress: Progress
    stop_strings: tuple[str, ...]  # the recipe's

    async def sample(
        self, context: np.ndarray, max_new_tokens: int, index: int, turn: int = 0, stop: tuple[str, ...] = ()
    ) -> Completion:
        """For the group's sample of this index."""
        prompt = xxhash.xxh3_64_intdigest(context.tobytes())
        earlier = self.history.of(prompt)
        request = Request(
            id=next(self.request_ids),
            prompt=context,
            max_new_tokens=max_new_tokens,
            sampling=self.sampling,
            seed=request_seed(self.run_seed, self.validation_step, self.position, index, turn),
            is_trained=self.validation_step is None,
            stop=(*stop, *self.stop_strings),
            earlier_responses=tuple(earlier.responses),
            longest_earlier=max(earlier.lengths, default=None),
            due=self.progress.due,
        )
        self.progress.requests += 1
        self.progress.active_at = time.monotonic()
        try:
            completion = await self.complete(request)
        finally:
            self.progress.requests -= 1
            self.progress.active_at = time.monotonic()
        self.history.add(prompt, completion.ids)
        return completion


class Sampler:
    """Engines take requests from one sampler only, since it numbers them."""

    def __init__(
        self, engines: Engines, run_seed: int, keeps_responses: bool = False, stop_strings: tuple[str, ...] = ()
    ) -> None:
        """Responses are kept to draft from."""
        self.engines = engines
        self._run_seed = run_seed
        self._stop_strings = stop_strings
        self._request_ids = itertools.count()
        self._history = _History(keeps_responses)

    @classmethod
    def for_recipe(cls, engines: Engines, recipe: ResolvedRecipe, stop_strings: tuple[str, ...]) -> Self:
        drafts_by_lookup = recipe.generation.speculation == "lookup"
        return cls(engines, recipe.train.seed, drafts_by_lookup, stop_strings)

    @contextmanager
    def group(
        self,
        settings: Sampling,
        position: int,
        tokens: int,
        validation_step: int | None = None,
        progress: Progress | None = None,
    ) -> Iterator[GroupSampler]:
        """`position` is the prompt's in its stream, and `tokens` the most that the group may come to."""
        # `settings` is a whole section of the recipe, of which a request need carry only these keys.
        sampling = Sampling.model_construct(**settings.model_dump(include=set(Sampling.model_fields)))
        with self.engines.reserve(tokens) as complete:
            yield GroupSampler(
                complete,
                self._request_ids,
                self._history,
                sampling,
                self._run_seed,
                validation_step,
                position,
                progress or Progress(),
                self._stop_strings,
            )
