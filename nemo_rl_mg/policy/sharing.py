"""Computes a group's prompt once.

The model sees each distinct token once, as if they were one sequence. That suits all that works token by token. Hooks
give RoPE the true positions, and put the copies back for what mixes tokens: attention's keys and values, and the
recurrent scans. A copy's gradient adds to its original's, so the result is the same.
"""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_mg.batch import Batch, ragged_offsets

# Transformer Engine reads the name. A sequence's queries are its last tokens.
_Mask = enum.Enum("_Mask", "padding_causal_bottom_right")


@dataclass(frozen=True)
class Copies:
    """D distinct tokens, of N in the sequences end to end."""

    originals: Tensor  # [N] -> D
    firsts: Tensor  # [D] -> N
    positions: Tensor  # [D]
    whole: Any  # the pack of all N
    queries: Any  # the pack with D queries and N keys


def shared_lengths(batch: Batch) -> tuple[Tensor, Tensor]:
    """[S] each: the first sequence of its group, and the length of its prompt if that has the same one, or else 0."""
    _, group = batch.groups.unique(return_inverse=True)
    leaders = torch.full_like(group, len(batch)).scatter_reduce_(0, group, torch.arange(len(batch)), "amin")[group]
    responses = torch.cat([batch.is_response.nonzero()[:, 0], batch.starts.new_zeros(1)])
    prompts = responses[batch.response_starts] - batch.starts
    prompts = prompts * (batch.response_lengths > 0)
    prompts = prompts * (prompts == prompts[leaders])
    owners, offsets = torch.repeat_interleave(prompts), ragged_offsets(prompts)
    differs = batch.tokens[batch.starts[owners] + offsets] != batch.tokens[batch.starts[leaders][owners] + offsets]
    return leaders, prompts.index_fill(0, owners[differs], 0)


class Sharing:
    """The hooks. They learn of the copies from the pack, which a recomputed layer is given again."""

    def __init__(self, chunks: list[nn.Module]) -> None:
        from megatron.core.models.common.embeddings import RotaryEmbedding

        self._copies: Copies | None = None
        for chunk in chunks:
            chunk.register_forward_pre_hook(self._note, with_kwargs=True)
            for module in chunk.modules():
                if isinstance(module, RotaryEmbedding):
                    module.register_forward_hook(self._true_positions)
                elif isinstance(core := getattr(module, "core_attention", None), nn.Module):
                    module.register_forward_pre_hook(self._note, with_kwargs=True)
                    core.register_forward_pre_hook(self._copy_keys, with_kwargs=True)
                    if unfused := getattr(core, "unfused_attention", None):
                        # Transformer Engine's fallback takes keys to be as many as queries, unless it is told this.
                        unfused.attention_type = "cross"
                elif hasattr(module, "in_proj"):
                    self._hook_recurrent(module)

    def _note(self, module: nn.Module, inputs: Any, options: dict[str, Any]) -> None:
        self._copies = getattr(options.get("packed_seq_params"), "copies", None)

    def _true_positions(self, module: nn.Module, inputs: Any, table: Any) -> Any:
        if self._copies is None:
            return None
        return (
            table[self._copies.positions] if torch.is_tensor(table) else (table[0][self._copies.positions], *table[1:])
        )

    def _copy_keys(self, module: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
        if (copies := getattr(options.get("packed_seq_params"), "copies", None)) is None:
            return None
        query, key, value, *rest = inputs
        changes = {"packed_seq_params": copies.queries, "attn_mask_type": _Mask.padding_causal_bottom_right}
        return (
            query,
            key.index_select(0, copies.originals),
            value.index_select(0, copies.originals),
            *rest,
        ), options | changes

    def _hook_recurrent(self, mixer: Any) -> None:
        """Mamba and the gated delta net: the copies exist between the input and output projections."""
        held: list[Tensor] = []

        def enter(module: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
            self._note(module, inputs, options)
            if self._copies is None:
                return None
            held[:] = inputs[:1]
            # The mixer reads the length off its input, so it gets a stand-in of the full length.
            length = len(inputs[0]) * len(self._copies.originals) // len(self._copies.firsts)
            return (inputs[0].new_empty(1, 1, 1).expand(length, 1, 1), *inputs[1:]), options | {
                "packed_seq_params": self._copies.whole
            }

        def real_input(module: nn.Module, inputs: Any) -> Any:
            return self._copies and (held[0].transpose(0, 1) if len(inputs[0]) == 1 else held[0],)

        def copy(module: nn.Module, inputs: Any, output: Any) -> Any:
            held.clear()
            return self._copies and (_along_tokens(output[0], self._copies.originals), output[1])

        def pick(module: nn.Module, inputs: Any) -> Any:
            return self._copies and (_along_tokens(inputs[0], self._copies.firsts),)

        mixer.register_forward_pre_hook(enter, with_kwargs=True)
        mixer.in_proj.register_forward_pre_hook(real_input)
        mixer.in_proj.register_forward_hook(copy)
        mixer.out_proj.register_forward_pre_hook(pick)


def _along_tokens(values: Tensor, index: Tensor) -> Tensor:
    """[T, 1, C], or [1, T, C] where Mamba prefers it."""
    return values.index_select(int(len(values) == 1), index)
