"""Requests that started together, and go through a `transformers` model as one batch."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.inference.linear import linear
from nemo_rl_mg.inference.lookup import Lookup
from nemo_rl_mg.inference.prompt_cache import ATTENTION, PromptCache
from nemo_rl_mg.inference.requests import Completion, Request
from nemo_rl_mg.inference.row_cache import RowCache
from nemo_rl_mg.inference.sampling import sample
from nemo_rl_mg.inference.stops import Stops


@dataclass
class Row:
    """A request, and what has been sampled for it so far."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept_ids: list[np.ndarray] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # that the last forward pass was given, after the newest token
    steps: int = 0

    def __post_init__(self) -> None:
        # One for each token, from its own seed. So neither another request nor a draft changes its sample.
        self.uniforms = np.random.default_rng(self.request.seed).random(self.request.max_new_tokens)

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.request.prompt, self.ids]).astype(np.int64)

    def completion(self, finished: bool) -> Completion:
        ids = np.array(self.ids, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        kept_ids = np.stack(self.kept_ids) if self.kept_ids else None
        return Completion(self.request.id, ids, logprobs, finished, kept_ids, decode_steps=self.steps)


class DecodeBatch:
    """Its rows have the same sampling settings. Making one runs the prefill, once for each distinct prompt."""

    _hidden: Tensor  # [each row's newest token and its draft, H], from which the next tokens are sampled

    def __init__(self, model: PreTrainedModel, rows: list[Row], stops: Stops, recipe: ResolvedRecipe) -> None:
        self._model = model
        self._stops = stops
        self._float32_head = recipe.model.float32_head
        self._records_kept_sets = recipe.generation.replay_kept_set and rows[0].request.is_trained

        rows_by_prompt: dict[bytes, list[Row]] = {}
        for row in rows:
            row.draft = []
            rows_by_prompt.setdefault(row.context.tobytes(), []).append(row)
        self._prefill([torch.from_numpy(same[0].context) for same in rows_by_prompt.values()])

        self.rows: list[Row] = []
        prompt_of_row = []
        for prompt, same in enumerate(rows_by_prompt.values()):
            self.rows += same
            prompt_of_row += [prompt] * len(same)
        self._cache.keep_rows(self._tensor(prompt_of_row))
        self._hidden = self._hidden[prompt_of_row]

    def step(self, lookup: Lookup | None) -> list[Completion]:
        """Sample a token for each row, and one more for each right token of its draft. Returns those that it ends."""
        draws = [row.uniforms[len(row.ids) : len(row.ids) + 1 + len(row.draft)] for row in self.rows]
        uniforms = torch.from_numpy(np.concatenate(draws)).to(self._model.device)
        ids, logprobs, kept_ids = sample(
            self._logits(), self.rows[0].request.sampling, uniforms, self._records_kept_sets
        )
        kept_sets = [None] * len(ids) if kept_ids is None else list(kept_ids.cpu().numpy())
        sampled = zip(ids.tolist(), logprobs.tolist(), kept_sets, strict=True)

        ended = []
        going_on = []
        for index, row in enumerate(self.rows):
            completion = self._extend(row, list(itertools.islice(sampled, 1 + len(row.draft))))
            if completion:
                ended.append(completion)
            else:
                going_on.append(index)

        self._keep_rows(going_on)
        if going_on:
            self._decode(lookup)
        return ended

    def drop(self, request_ids: set[int]) -> None:
        is_kept = [row.request.id not in request_ids for row in self.rows]
        is_kept_state = np.repeat(is_kept, [1 + len(row.draft) for row in self.rows])
        self._hidden = self._hidden[self._tensor(np.flatnonzero(is_kept_state).tolist())]
        self._keep_rows(np.flatnonzero(is_kept).tolist())

    def _extend(self, row: Row, sampled: list[tuple[int, float, np.ndarray | None]]) -> Completion | None:
        """A token that was sampled after a drafted one counts only if that one had been sampled in its place too."""
        row.steps += 1
        for (token, logprob, kept_set), drafted in itertools.zip_longest(sampled, row.draft):
            row.ids.append(token)
            row.logprobs.append(logprob)
            if kept_set is not None:
                row.kept_ids.append(kept_set)
            finished = self._stops.ends(row.ids, row.request.stop)
            if finished or len(row.ids) == row.request.max_new_tokens:
                return row.completion(finished)
            if token != drafted:
                break
        return None

    def _prefill(self, prompts: list[Tensor]) -> None:
        """Padding is on the left, so that every prompt ends in the last column."""
        tokens = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(self._model.device)
        is_real = tokens >= 0
        config = self._model.config
        shares_prompts = config._attn_implementation == ATTENTION
        self._cache = PromptCache(config, is_real) if shares_prompts else RowCache(config, is_real)
        positions = (is_real.cumsum(1) - 1).clamp(min=0)
        self._hidden = self._forward(tokens.clamp(min=0), positions, is_prefill=True)[:, -1]

    def _decode(self, lookup: Lookup | None) -> None:
        """Without drafts the model gets a row for each request. With them, it gets all their tokens as one row."""
        if lookup:
            drafts = lookup.draft({row.request.id: row.ids for row in self.rows})
            for row in self.rows:
                row.draft = drafts[row.request.id]
        tokens = []
        positions: list[int] = []
        for row in self.rows:
            newest = len(row.request.prompt) + len(row.ids) - 1
            tokens += [row.ids[-1], *row.draft]
            positions += range(newest, newest + 1 + len(row.draft))
        shape = (1, -1) if lookup else (-1, 1)
        if lookup:
            assert isinstance(self._cache, PromptCache)
            self._cache.expect(positions, counts=[1 + len(row.draft) for row in self.rows])
        hidden = self._forward(self._tensor(tokens).view(shape), self._tensor(positions).view(shape), is_prefill=False)
        self._hidden = hidden.flatten(0, 1)

    def _forward(self, tokens: Tensor, positions: Tensor, is_prefill: bool) -> Tensor:
        """[rows, tokens] -> [rows, tokens, H]"""
        inputs = self._cache.model_inputs(is_prefill)
        output = self._model.base_model(input_ids=tokens, position_ids=positions, use_cache=True, **inputs)
        hidden: Tensor = output.last_hidden_state
        return hidden

    def _logits(self) -> Tensor:
        head = self._model.get_output_embeddings().weight
        dtype = torch.float32 if self._float32_head else head.dtype
        return linear(self._hidden.to(dtype), head.to(dtype)).float()

    def _keep_rows(self, indices: list[int]) -> None:
        if 0 < len(indices) < len(self.rows):
            self._cache.keep_rows(self._tensor(indices))
        self.rows = [self.rows[index] for index in indices]

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)
