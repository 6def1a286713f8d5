"""An engine on `transformers`, which needs no compiler."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.inference import linear
from nemo_rl_mg.inference.decode_batch import DecodeBatch, Row
from nemo_rl_mg.inference.lookup import Lookup
from nemo_rl_mg.inference.prompt_cache import ATTENTION
from nemo_rl_mg.inference.requests import Capacity, Completion, Request
from nemo_rl_mg.inference.stops import Stops
from nemo_rl_mg.inference.transformers_weights import TransformersWeights
from nemo_rl_mg.models.features import windows_of
from nemo_rl_mg.models.source import Source

MOST_ROWS = 256
MOST_PROMPT_TOKENS = 16384  # in one prefill


class TransformersEngine:
    """It has no way to build a model without reading its weights, so it always does."""

    def __init__(self, recipe: ResolvedRecipe, stop_ids: set[int], reads_weights: bool = False) -> None:
        source = Source(recipe.model)
        model = _load(source, getattr(torch, recipe.model.dtype))
        self.model = model.to(recipe.cluster.device).requires_grad_(False)
        lift_time_step_clamp(self.model)
        linear.use_for_decoding(self.model)
        self.weights = TransformersWeights(self.model, source.family)
        self.config = self.model.config
        self._recipe = recipe
        self._stops = Stops(recipe, stop_ids)
        self.capacity: Capacity | None = None  # so that its batches, and their rounding, depend on no timing
        self._lookup = None
        if recipe.generation.speculation:
            self._lookup = Lookup(recipe.generation.draft_tokens, recipe.cluster.device)
        self._waiting: list[Row] = []
        self._batches: list[DecodeBatch] = []

    def add(self, requests: list[Request]) -> None:
        self._waiting += [Row(request) for request in requests]
        if self._lookup:
            for request in requests:
                self._lookup.add(request)

    @torch.inference_mode()
    def cancel(self, ids: list[int]) -> None:
        cancelled = set(ids)
        self._waiting = [row for row in self._waiting if row.request.id not in cancelled]
        for batch in self._batches:
            batch.drop(cancelled)
        self._forget(ids)

    def has_work(self) -> bool:
        return bool(self._waiting or self._batches)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        # A row can't join a batch that has begun, and a small batch costs nearly as much as a large one. So new rows
        # wait until there is room for many, and they are as many as those that run: agents' calls come one by one.
        if self._waiting and len(self._running()) <= min(len(self._waiting), MOST_ROWS // 2):
            self._batches.append(DecodeBatch(self.model, self._admit(), self._stops, self._recipe))
        ended = []
        for batch in self._batches:
            ended += batch.step(self._lookup)
        self._forget([completion.id for completion in ended])
        return ended

    def begin_load(self) -> dict[int, int]:
        self._waiting = self._running() + self._waiting  # they will be prefilled again, with the new weights
        self._batches = []
        return {row.request.id: len(row.ids) for row in self._waiting}

    def sleep(self) -> None:
        """It holds no cache between requests, and its weights stay."""

    def wake_weights(self) -> None:
        """It never slept."""

    def wake_kv_cache(self) -> None:
        """It never slept."""

    def _running(self) -> list[Row]:
        return [row for batch in self._batches for row in batch.rows]

    def _forget(self, ids: list[int]) -> None:
        """Those requests have left their batches."""
        self._batches = [batch for batch in self._batches if batch.rows]
        if self._lookup:
            for request_id in ids:
                self._lookup.remove(request_id)

    def _admit(self) -> list[Row]:
        """The first rows that wait, for as long as they have the same settings and their prompts fit in a prefill."""
        first = self._waiting[0].request
        admitted: list[Row] = []
        prompts: set[bytes] = set()
        longest = 0
        for row in self._waiting[:MOST_ROWS]:
            prompts.add(row.context.tobytes())
            longest = max(longest, len(row.context))
            fits = len(prompts) * longest <= MOST_PROMPT_TOKENS
            is_alike = row.request.sampling == first.sampling and row.request.is_trained == first.is_trained
            if admitted and not (fits and is_alike):
                break
            admitted.append(row)
        self._waiting = self._waiting[len(admitted) :]
        return admitted


def _load(source: Source, dtype: torch.dtype) -> PreTrainedModel:
    """The text model alone."""
    config = source.config.for_transformers()
    shares_prompts = source.family.has_plain_attention and not any(windows_of(source.config))
    attention = ATTENTION if shares_prompts else None  # the family's default
    with without_gpu_kernels():
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return model_class.from_pretrained(
            None, config=config, state_dict=source.text_state(), dtype=dtype, attn_implementation=attention
        )
