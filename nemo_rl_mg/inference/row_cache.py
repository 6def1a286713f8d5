"""Keys and values for each row, where attention has a window, sinks or an indexer, which `PromptCache` lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedConfig


class RowCache:
    """Takes one prefill of the prompts, then `keep_rows`, and then one token a row at a time."""

    def __init__(self, config: PreTrainedConfig, is_real: Tensor) -> None:
        """`is_real` [prompts, tokens] is false on padding."""
        self._cache = DynamicCache(config=config)
        self._is_real = is_real

    def model_inputs(self, is_prefill: bool) -> dict[str, Any]:
        """For the next forward pass."""
        if not is_prefill:
            self._is_real = F.pad(self._is_real, (0, 1), value=True)
        return {"attention_mask": self._is_real.to(torch.long), "past_key_values": self._cache}

    def keep_rows(self, rows: Tensor) -> None:
        """A row that is named twice is copied."""
        self._cache.reorder_cache(rows)
        self._is_real = self._is_real[rows]
