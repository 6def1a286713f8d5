"""Keys and values for the `transformers` engine. A prompt's are held once, however many samples go on from it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, DynamicCache

ATTENTION = "shared_prompts"
GROWTH = 32  # tokens


class PromptCache(DynamicCache):
    """P prompts, padded on the left to L tokens, and then B rows. Recurrent layers keep their state as usual."""

    def __init__(self, config: Any, is_real: Tensor) -> None:
        super().__init__(config=config)
        self._is_real = is_real  # [P, L]
        self._padding = torch.where(is_real, 0.0, -torch.inf)[:, None, None]
        self._prompts: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: [P, heads, L, D]
        self._own: dict[int, list[Tensor]] = {}  # by layer: [B, heads, room, D]
        self._lengths: dict[int, int] = {}
        self._prompt_of_row = torch.arange(len(is_real), device=is_real.device)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values  # `attend` keeps them

    def keep_rows(self, rows: Tensor) -> None:
        """In rising order. A row that is named twice is copied."""
        self.reorder_cache(rows)
        self._own = {layer: [part[rows] for part in parts] for layer, parts in self._own.items()}
        owners = self._prompt_of_row = self._prompt_of_row[rows]
        # Queries meet their prompt in a grid, with a line for each prompt.
        places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        self._width = int(places.max()) + 1
        self._cells = owners * self._width + places

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[rows, heads, T, D] -> [rows, T, heads, D]"""
        if layer not in self._prompts:
            self._prompts[layer], self._lengths[layer] = (key.contiguous(), value.contiguous()), 0
            output = value.new_zeros(*query.shape[:3], value.shape[3])
            for row, length in enumerate(self._is_real.sum(1).tolist()):
                q, k, v = (part[row : row + 1, :, -length:] for part in (query, key, value))
                output[row, :, -length:] = F.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=True
                )[0]
            return output.transpose(1, 2)
        (prompt_keys, prompt_values), (keys, values) = self._prompts[layer], self._append(layer, key, value)
        query = query.reshape(len(query), key.shape[1], -1, query.shape[3]) * scale  # by the key head that they share
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT, self._padding), query @ keys.mT], 3)
        on_prompt, on_own = scores.float().softmax(3).to(query.dtype).tensor_split([prompt_keys.shape[2]], 3)
        return (self._by_prompt(on_prompt, prompt_values) + on_own @ values).flatten(1, 2)[:, None]

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        length, parts = self._lengths[layer], self._own.get(layer) or [key[:, :, :0], value[:, :, :0]]
        if length == parts[0].shape[2]:
            parts = self._own[layer] = [F.pad(part, (0, 0, 0, GROWTH)) for part in parts]
        parts[0][:, :, length], parts[1][:, :, length] = key[:, :, 0], value[:, :, 0]
        self._lengths[layer] += 1
        return [part[:, :, : length + 1] for part in parts]

    def _by_prompt(self, left: Tensor, right: Tensor, shift: Tensor | None = None) -> Tensor:
        """[B, heads, n, X] @ its prompt's [P, heads, X, Y] -> [B, heads, n, Y]"""
        grid = left.new_zeros(len(right) * self._width, *left.shape[1:]).index_copy_(0, self._cells, left)
        product = grid.unflatten(0, (len(right), -1)).transpose(1, 2).flatten(2, 3) @ right
        product = product if shift is None else product.add_(shift)
        return product.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._cells)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    return options["prompt_cache"].attend(module.layer_idx, query, key, value, options["scaling"]), None


AttentionInterface.register(ATTENTION, _attention)
