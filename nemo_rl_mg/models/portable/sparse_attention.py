"""DeepSeek's sparse attention, in plain PyTorch: each query sees only the keys that an indexer ranks highest.

The other keys are masked, so it saves no work. It takes a block of queries at a time, which bounds its memory.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nemo_rl_mg.models.portable.attention import Attention, end_to_end, in_rows
from nemo_rl_mg.models.rope import rope_frequencies

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

QUERIES_IN_A_BLOCK = 128
KEY_NORM_EPSILON = 1e-6

# Its check compares the devices of the tensors that it saves, which the simulated GPU can't show from within a kernel.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, determinism_check="none")


class Indexer(nn.Module):
    """Every tensor-parallel rank has all of it. It has h heads of size d, which share one key."""

    def __init__(self, config: "PreTrainedConfig", dtype: torch.dtype, is_interleaved: bool) -> None:
        super().__init__()
        self.top_k: int = config.index_topk
        self._heads = config.index_n_heads
        self._is_interleaved = is_interleaved
        self._frequencies, self._rope_factor = rope_frequencies(config)
        size = config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank, self._heads * size, bias=False, dtype=dtype)
        self.wk = nn.Linear(config.hidden_size, size, bias=False, dtype=dtype)
        self.k_norm = nn.LayerNorm(size, eps=KEY_NORM_EPSILON, dtype=dtype)
        self.weights_proj = nn.Linear(config.hidden_size, self._heads, bias=False, dtype=dtype)

    def forward(self, hidden: Tensor, latent_query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[..., H] and [..., rank] -> queries [..., h, d], their heads' weights [..., h], and keys [..., d]"""
        queries = self.wq_b(latent_query).unflatten(-1, (self._heads, -1))
        return queries, self.weights_proj(hidden), self.k_norm(self.wk(hidden))

    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor) -> list[Tensor]:
        """For each block of a span's queries, which are its last tokens: the places of their keys, [block, top_k].

        An early query has fewer keys than that. The rest of its choices are of later tokens, which it must not see.
        """
        positions = torch.arange(len(keys), device=keys.device)
        keys = self._rotated(keys[:, None], positions)[:, 0].float()
        query_positions = positions[len(keys) - len(queries) :]
        queries = self._rotated(queries, query_positions)
        choices = []
        for block in torch.arange(len(queries), device=keys.device).split(QUERIES_IN_A_BLOCK):
            by_head = (queries[block].float() @ keys.T).relu_()  # [block, h, keys]. No scale would change the order.
            scores = (weights[block, None].float() @ by_head)[:, 0]
            scores.masked_fill_(positions > query_positions[block, None], -torch.inf)
            choices.append(scores.topk(min(self.top_k, len(keys))).indices.int())
        return choices

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """[T, heads, d], of which RoPE turns the first few values. Queries and keys get the same new order."""
        angles = torch.outer(positions.float(), self._frequencies.to(x.device))[:, None]
        cos = (angles.cos() * self._rope_factor).to(x.dtype)
        sin = (angles.sin() * self._rope_factor).to(x.dtype)
        turned, rest = x.tensor_split([2 * angles.shape[2]], 2)
        first, second = (turned[..., 0::2], turned[..., 1::2]) if self._is_interleaved else turned.chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)


class SparseAttention(Attention):
    requires_dsa_inputs = True  # so Megatron's latent attention passes `x` and `qr`

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        hf_config: "PreTrainedConfig",
        is_interleaved: bool,
        **options: Any,
    ) -> None:
        super().__init__(config, pg_collection, **options)
        self._is_sequence_parallel = config.sequence_parallel
        self.indexer = Indexer(hf_config, config.params_dtype, is_interleaved)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any = None, **inputs: Any
    ) -> Tensor:
        """`x` is the layer's input and `qr` its latent query."""
        spans = self._spans_of(query, packed_seq_params)
        is_packed = packed_seq_params is not None
        with torch.no_grad():
            hidden = inputs["x"]  # [T / TP, B, H]
            of_tokens = self.indexer(hidden, inputs["qr"].view(*hidden.shape[:2], -1))
            index_queries, index_weights, index_keys = (end_to_end(self._of_all_tokens(x)) for x in of_tokens)
            index_keys = self._keys_of_spans(index_keys, spans)

        rows = query.shape[1]
        if not is_packed:
            query, key, value = map(end_to_end, (query, key, value))
        key = self._keys_of_spans(key, spans)
        value = self._keys_of_spans(value, spans)
        if max(spans.key_lengths) <= self.indexer.top_k:  # every key is chosen
            output = self._attend(query, key, value, spans)
            return output if is_packed else in_rows(output, rows)

        of_queries = (x.split(spans.query_lengths) for x in (query, index_queries, index_weights))
        of_keys = (x.split(spans.key_lengths) for x in (key, value, index_keys))
        outputs = []
        for q, index_q, weights, k, v, index_k in zip(*of_queries, *of_keys, strict=True):
            outputs += self._attend_span(q, k, v, self.indexer.choose(index_q, weights, index_k))
        output = torch.cat(outputs)
        return output if is_packed else in_rows(output, rows)

    def _of_all_tokens(self, x: Tensor) -> Tensor:
        if not self._is_sequence_parallel:
            return x
        return gather_from_sequence_parallel_region(x.contiguous(), group=self.tp_group)

    def _attend_span(self, query: Tensor, key: Tensor, value: Tensor, choices: list[Tensor]) -> list[Tensor]:
        scale = self._scale(query)
        outputs = []
        position = len(key) - len(query)
        for block, chosen in zip(query.split(QUERIES_IN_A_BLOCK), choices, strict=True):
            # Recomputed, or each block would keep its mask, which is as long as the span.
            outputs.append(_recomputed(_attend_chosen, block, key, value, chosen, position, scale))
            position += len(block)
        return outputs


def _attend_chosen(query: Tensor, key: Tensor, value: Tensor, chosen: Tensor, position: int, scale: float) -> Tensor:
    """query [block, heads, D], of which the first is at `position`; chosen [block, top_k]"""
    is_chosen = torch.zeros(len(query), len(key), dtype=torch.bool, device=key.device)
    is_chosen.scatter_(1, chosen.long(), True)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_chosen.tril(position), scale=scale)
    return output[0].transpose(0, 1)
