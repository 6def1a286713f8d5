"""Keys and values for the `transformers` engine. A prompt's are held once, however many samples go on from it.

There are P prompts, padded on the left to L tokens. After the prefill there are B rows, each a sample of one prompt.
Keys and values have H heads of size D, and each of those serves G query heads.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, DynamicCache, PreTrainedConfig

ATTENTION = "shared_prompts"
GROWTH_TOKENS = 32  # the rows' keys and values get this much room at a time, so that few steps copy them


class PromptGrid:
    """Multiplies each row by its prompt's matrix, with no copy of that matrix for each row.

    The rows are laid in a grid with a line for each prompt, so that one batched product serves them all. The grid is
    as wide as the prompt with the most rows, and its other cells are zeros. Here prompt 1 has no row left:

        prompt_of_row   0  0  0  2  2        prompt 0:  row 0   row 1   row 2
        first_row       0  0  0  3  3        prompt 1:    -       -       -
        column          0  1  2  0  1        prompt 2:  row 3   row 4     -
        cell            0  1  2  6  7
    """

    def __init__(self, prompt_of_row: Tensor) -> None:
        """[B], in rising order."""
        row = torch.arange(len(prompt_of_row), device=prompt_of_row.device)
        first_row = torch.searchsorted(prompt_of_row, prompt_of_row)
        column = row - first_row
        self._width = int(column.max()) + 1
        self._cell_of_row = prompt_of_row * self._width + column

    def matmul(self, by_row: Tensor, by_prompt: Tensor, bias: Tensor | None = None) -> Tensor:
        """[B, H, G, X] @ its prompt's [P, H, X, Y], plus its prompt's `bias` [P, 1, 1, Y] -> [B, H, G, Y]"""
        product = self._to_grid(by_row, len(by_prompt)) @ by_prompt
        if bias is not None:
            product.add_(bias)
        return self._to_rows(product)

    def _to_grid(self, by_row: Tensor, prompts: int) -> Tensor:
        """[B, H, G, X] -> [P, H, width × G, X]"""
        cells = by_row.new_zeros(prompts * self._width, *by_row.shape[1:])
        cells.index_copy_(0, self._cell_of_row, by_row)
        lines = cells.unflatten(0, (prompts, self._width))
        return lines.transpose(1, 2).flatten(2, 3)

    def _to_rows(self, grid: Tensor) -> Tensor:
        """[P, H, width × G, Y] -> [B, H, G, Y]"""
        lines = grid.unflatten(2, (self._width, -1)).transpose(1, 2)
        cells = lines.flatten(0, 1)
        return cells.index_select(0, self._cell_of_row)


class Drafted(NamedTuple):
    """Where the T tokens of a step with drafts belong. A row has up to K of them, and rows differ in length."""

    rows: Tensor  # [T]
    columns: Tensor  # [T], among the K
    slots: Tensor  # [T], in the row's cache. A wrong draft's is written over by a later step.
    width: int  # K
    length: int  # of the longest row's cache
    bias: Tensor  # [B, 1, 1, K, length]: −inf where a token must not look


class ResponseCache:
    """One layer's keys and values of the tokens that each row has sampled: [B, H, capacity, D] each."""

    def __init__(self, rows: int, key: Tensor, value: Tensor) -> None:
        """Empty, for tensors with the heads of these."""
        self._keys = key.new_zeros(rows, key.shape[1], 0, key.shape[3])
        self._values = value.new_zeros(rows, value.shape[1], 0, value.shape[3])
        self._length = 0

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """[B, H, 1, D] each -> all so far, [B, H, length, D] each."""
        capacity = self._keys.shape[2]
        if self._length == capacity:
            self._keys = F.pad(self._keys, (0, 0, 0, GROWTH_TOKENS))
            self._values = F.pad(self._values, (0, 0, 0, GROWTH_TOKENS))
        self._keys[:, :, self._length] = key[:, :, 0]
        self._values[:, :, self._length] = value[:, :, 0]
        self._length += 1
        return self._keys[:, :, : self._length], self._values[:, :, : self._length]

    def write(self, key: Tensor, value: Tensor, drafted: Drafted) -> tuple[Tensor, Tensor]:
        """[T, H, D] each -> [B, H, length, D] each."""
        missing = drafted.length - self._keys.shape[2]
        if missing > 0:
            self._keys = F.pad(self._keys, (0, 0, 0, missing + GROWTH_TOKENS))
            self._values = F.pad(self._values, (0, 0, 0, missing + GROWTH_TOKENS))
        self._keys[drafted.rows, :, drafted.slots] = key
        self._values[drafted.rows, :, drafted.slots] = value
        return self._keys[:, :, : drafted.length], self._values[:, :, : drafted.length]

    def keep_rows(self, rows: Tensor) -> None:
        self._keys = self._keys[rows]
        self._values = self._values[rows]


class PromptCache(DynamicCache):
    """Takes one prefill of the prompts, then `keep_rows`, and then one token a row, or what it is to `expect`.

    Recurrent layers keep their state as usual.
    """

    def __init__(self, config: PreTrainedConfig, is_real: Tensor) -> None:
        """`is_real` [P, L] is false on padding."""
        super().__init__(config=config)
        self._is_real = is_real
        self._padding_bias = torch.where(is_real, 0.0, -torch.inf)[:, None, None]
        self._prompts: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: keys and values, [P, H, L, D] each
        self._responses: dict[int, ResponseCache] = {}  # by layer
        self._prompt_of_row = torch.arange(len(is_real), device=is_real.device)
        self._drafted: Drafted | None = None

    def expect(self, positions: list[int], counts: list[int]) -> None:
        """Before each step with drafts: the position of each token in its own sequence, and how many each row has."""
        device = self._is_real.device
        row_counts = torch.tensor(counts, device=device)
        rows = torch.repeat_interleave(row_counts)
        row_starts = row_counts.cumsum(0) - row_counts
        slots = torch.tensor(positions, device=device) - self._is_real.sum(1)[self._prompt_of_row][rows]
        columns = torch.arange(len(rows), device=device) - row_starts[rows]
        width, length = max(counts), int(slots.max()) + 1
        own_slots = slots[row_starts, None] + torch.arange(width, device=device)  # [B, K]
        bias = torch.where(torch.arange(length, device=device) <= own_slots[..., None], 0.0, -torch.inf)
        self._drafted = Drafted(rows, columns, slots, width, length, bias[:, None, None])

    def model_inputs(self, is_prefill: bool) -> dict[str, Any]:
        """For the next forward pass. Only recurrent layers read the mask."""
        return {"attention_mask": self._is_real if is_prefill else None, "past_key_values": self, "prompt_cache": self}

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values  # `attend` keeps them

    def keep_rows(self, rows: Tensor) -> None:
        """In rising order. A row that is named twice is copied."""
        self.reorder_cache(rows)  # the recurrent layers' states
        for responses in self._responses.values():
            responses.keep_rows(rows)
        self._prompt_of_row = self._prompt_of_row[rows]
        self._grid = PromptGrid(self._prompt_of_row)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if layer in self._prompts:
            return self._decode(layer, query, key, value, scale)
        return self._prefill(layer, query, key, value, scale)

    def _prefill(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query [P, H × G, L, D], key and value [P, H, L, D] -> [P, L, H × G, D]"""
        self._prompts[layer] = (key.contiguous(), value.contiguous())
        output = value.new_zeros(*query.shape[:3], value.shape[3])
        # One prompt at a time and without its padding, so that a causal mask is the only one needed.
        prompt_lengths = self._is_real.sum(1).tolist()
        for prompt, length in enumerate(prompt_lengths):
            attended = F.scaled_dot_product_attention(
                query[prompt : prompt + 1, :, -length:],
                key[prompt : prompt + 1, :, -length:],
                value[prompt : prompt + 1, :, -length:],
                is_causal=True,
                scale=scale,
                enable_gqa=True,
            )
            output[prompt, :, -length:] = attended[0]
        return output.transpose(1, 2)

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query [B, H × G, 1, D], key and value [B, H, 1, D] -> [B, 1, H × G, D]. With drafts, [1, ..., T, ...]."""
        rows = len(self._prompt_of_row)
        key_heads, head_size = key.shape[1], key.shape[3]
        if layer not in self._responses:
            self._responses[layer] = ResponseCache(rows, key, value)
        responses = self._responses[layer]
        drafted = self._drafted
        if drafted is None:
            by_key_head = query.reshape(rows, key_heads, -1, head_size) * scale
            return self._attend(layer, by_key_head, *responses.append(key, value)).flatten(1, 2)[:, None]

        keys, values = responses.write(key[0].transpose(0, 1), value[0].transpose(0, 1), drafted)
        if drafted.width == 1:  # nothing was drafted, so the tokens are the rows
            by_key_head = (query[0].transpose(0, 1) * scale).reshape(rows, key_heads, -1, head_size)
            return self._attend(layer, by_key_head, keys, values).flatten(1, 2)[None]
        padded = query.new_zeros(rows, query.shape[1], drafted.width, head_size)
        padded[drafted.rows, :, drafted.columns] = query[0].transpose(0, 1) * scale
        output = self._attend(layer, padded.view(rows, key_heads, -1, head_size), keys, values)
        return output.view(*padded.shape[:3], -1)[drafted.rows, :, drafted.columns][None]

    def _attend(self, layer: int, query: Tensor, response_keys: Tensor, response_values: Tensor) -> Tensor:
        """query [B, H, G × K, D], scaled -> the same shape"""
        prompt_keys, prompt_values = self._prompts[layer]
        # One softmax goes over both the prompt's tokens and the row's own.
        prompt_scores = self._grid.matmul(query, prompt_keys.mT, self._padding_bias)
        response_scores = query @ response_keys.mT
        if self._drafted:
            response_scores.unflatten(2, (-1, self._drafted.width)).add_(self._drafted.bias)
        scores = torch.cat([prompt_scores, response_scores], 3)
        del prompt_scores, response_scores  # as large as `scores`
        weights = scores.float().softmax(3).to(query.dtype)
        prompt_weights, response_weights = weights.tensor_split([prompt_keys.shape[2]], 3)

        return self._grid.matmul(prompt_weights, prompt_values) + response_weights @ response_values


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    prompt_cache: PromptCache,
    scaling: float,
    **_: object,
) -> tuple[Tensor, None]:
    """As `transformers` calls it. It passes on the keywords of the model's call, and `prompt_cache` is one of those."""
    layer = module.layer_idx
    assert isinstance(layer, int)
    return prompt_cache.attend(layer, query, key, value, scaling), None


AttentionInterface.register(ATTENTION, _attention)
