"""Requests that started together, and go through a `transformers` model as one batch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.inference.linear import linear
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

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)  # its own, so that no other request changes its sample

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.request.prompt, self.ids]).astype(np.int64)

    def completion(self, finished: bool) -> Completion:
        ids = np.array(self.ids, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        kept_ids = np.stack(self.kept_ids) if self.kept_ids else None
        return Completion(self.request.id, ids, logprobs, finished, kept_ids)


class DecodeBatch:
    """Its rows have the same sampling settings. Making one runs the prefill, once for each distinct prompt."""

    _positions: Tensor  # [rows, tokens], of the last forward pass
    _hidden: Tensor  # [rows, H], from which the next tokens are sampled

    def __init__(self, model: PreTrainedModel, rows: list[Row], stops: Stops, recipe: ResolvedRecipe) -> None:
        self._model = model
        self._stops = stops
        self._float32_head = recipe.model.float32_head
        self._records_kept_sets = recipe.generation.replay_kept_set and rows[0].request.is_trained

        rows_by_prompt: dict[bytes, list[Row]] = {}
        for row in rows:
            rows_by_prompt.setdefault(row.context.tobytes(), []).append(row)
        self._prefill([torch.from_numpy(same[0].context) for same in rows_by_prompt.values()])

        self.rows: list[Row] = []
        prompt_of_row = []
        for prompt, same in enumerate(rows_by_prompt.values()):
            self.rows += same
            prompt_of_row += [prompt] * len(same)
        self._select_states(prompt_of_row)

    def step(self) -> list[Completion]:
        """Sample a token for each row. Returns those that it ends."""
        draws = [row.random.random() for row in self.rows]
        uniforms = torch.tensor(draws, dtype=torch.float64, device=self._model.device)
        ids, logprobs, kept_ids = sample(
            self._logits(), self.rows[0].request.sampling, uniforms, self._records_kept_sets
        )

        ended = []
        going_on = []
        for index, (row, token, logprob) in enumerate(zip(self.rows, ids.tolist(), logprobs.tolist(), strict=True)):
            row.ids.append(token)
            row.logprobs.append(logprob)
            if kept_ids is not None:
                row.kept_ids.append(kept_ids[index].cpu().numpy())
            finished = self._stops.ends(row.ids, row.request.stop)
            if finished or len(row.ids) == row.request.max_new_tokens:
                ended.append(row.completion(finished))
            else:
                going_on.append(index)

        self._keep_rows(going_on)
        if going_on:
            self._positions = self._positions[:, -1:] + 1
            self._hidden = self._forward(ids[going_on, None], is_prefill=False)
        return ended

    def drop(self, request_ids: set[int]) -> None:
        self._keep_rows([index for index, row in enumerate(self.rows) if row.request.id not in request_ids])

    def _prefill(self, prompts: list[Tensor]) -> None:
        """Padding is on the left, so that every prompt ends in the last column."""
        tokens = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(self._model.device)
        is_real = tokens >= 0
        config = self._model.config
        shares_prompts = config._attn_implementation == ATTENTION
        self._cache = PromptCache(config, is_real) if shares_prompts else RowCache(config, is_real)
        self._positions = (is_real.cumsum(1) - 1).clamp(min=0)
        self._hidden = self._forward(tokens.clamp(min=0), is_prefill=True)

    def _forward(self, tokens: Tensor, is_prefill: bool) -> Tensor:
        """[rows, tokens] -> [rows, H], at the last token."""
        inputs = self._cache.model_inputs(is_prefill)
        output = self._model.base_model(input_ids=tokens, position_ids=self._positions, use_cache=True, **inputs)
        return output.last_hidden_state[:, -1]

    def _logits(self) -> Tensor:
        head = self._model.get_output_embeddings().weight
        dtype = torch.float32 if self._float32_head else head.dtype
        return linear(self._hidden.to(dtype), head.to(dtype)).float()

    def _keep_rows(self, indices: list[int]) -> None:
        if 0 < len(indices) < len(self.rows):
            self._select_states(indices)
        self.rows = [self.rows[index] for index in indices]

    def _select_states(self, indices: list[int]) -> None:
        self._cache.keep_rows(torch.tensor(indices, device=self._model.device))
        self._hidden = self._hidden[indices]
        self._positions = self._positions[indices]
