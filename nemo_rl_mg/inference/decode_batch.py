"""Requests that started together, and go through a `transformers` model as one batch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl_mg.inference.linear import linear
from nemo_rl_mg.inference.prompt_cache import PromptCache
from nemo_rl_mg.inference.protocol import Completion, Request
from nemo_rl_mg.inference.sampling import sample


@dataclass
class Row:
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
        kept = np.stack(self.kept_ids) if self.kept_ids else None
        return Completion(
            self.request.id, np.array(self.ids, np.int32), np.array(self.logprobs, np.float32), finished, kept
        )


class DecodeBatch:
    """Its rows have the same sampling settings."""

    def __init__(self, model: Any, rows: list[Row], stop_ids: set[int], records: bool, float32_head: bool) -> None:
        self._model, self._stop_ids, self._float32_head = model, stop_ids, float32_head
        self._records = records and rows[0].request.is_trained
        sharing: dict[bytes, list[Row]] = {}
        for row in rows:
            sharing.setdefault(row.context.tobytes(), []).append(row)
        self.rows = [row for rows in sharing.values() for row in rows]

        prompts = [torch.from_numpy(rows[0].context) for rows in sharing.values()]
        tokens = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
        self._cache, self._positions = (
            PromptCache(model.config, tokens >= 0),
            ((tokens >= 0).cumsum(1) - 1).clamp(min=0),
        )
        self._hidden = self._forward(tokens.clamp(min=0), tokens >= 0)
        self._keep([index for index, rows in enumerate(sharing.values()) for _ in rows])

    def step(self) -> list[Completion]:
        head, device = self._model.get_output_embeddings().weight, self._model.device
        dtype = torch.float32 if self._float32_head else head.dtype
        logits = linear(self._hidden.to(dtype), head.to(dtype)).float()
        uniforms = torch.tensor([row.random.random() for row in self.rows], dtype=torch.float64, device=device)
        ids, logprobs, kept = sample(logits, self.rows[0].request.sampling, uniforms, self._records)
        ended, going = [], []
        for index, (row, id_, logprob) in enumerate(zip(self.rows, ids.tolist(), logprobs.tolist(), strict=True)):
            row.ids.append(id_)
            row.logprobs.append(logprob)
            row.kept_ids += [] if kept is None else [kept[index].cpu().numpy()]
            if id_ in self._stop_ids or len(row.ids) == row.request.max_new_tokens:
                ended.append(row.completion(finished=id_ in self._stop_ids))
            else:
                going.append(index)
        self.rows = [self.rows[index] for index in going]
        if going:
            if ended:
                self._keep(going)
            self._positions = self._positions[:, -1:] + 1
            self._hidden = self._forward(ids[going, None], None)
        return ended

    def _forward(self, tokens: Tensor, is_real: Tensor | None) -> Tensor:
        caches = {"past_key_values": self._cache, "prompt_cache": self._cache, "use_cache": True}
        output = self._model.base_model(
            input_ids=tokens, attention_mask=is_real, position_ids=self._positions, **caches
        )
        return output.last_hidden_state[:, -1]

    def _keep(self, rows: list[int]) -> None:
        self._cache.keep_rows(torch.tensor(rows, device=self._model.device))
        self._hidden, self._positions = self._hidden[rows], self._positions[rows]
