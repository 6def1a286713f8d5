"""Prompt sharing: the hooks that let a model compute a group's prompt once.

The model sees each distinct token once, as if they were one sequence. That suits all that works token by token. Hooks
give RoPE the true positions, and put the copies back for what mixes tokens: attention's keys and values, and the
recurrent scans. A copy's gradient adds to its original's, so the result is the same.

For the sequences a b c x and a b c z:

    embedding, norms, MLPs, projections   a b c x z
    RoPE's positions                      0 1 2 3 3
    attention's queries                   a b c x | z
    attention's keys and values           a b c x | a b c z
    a recurrent scan                      a b c x | a b c z

The hooks read the `SharedPrefixIndex` off `packed_seq_params`, since a recomputed layer is given that again.
"""

import enum
from typing import Any

from torch import Tensor, nn

from nemo_rl_mg.policy.prefixes import SharedPrefixIndex

# Of a hooked module's forward. A pre-hook returns new ones, or None to leave them alone.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _MaskType(enum.Enum):
    """Transformer Engine reads the name."""

    padding_causal_bottom_right = enum.auto()  # a sequence's queries are its last tokens


def install_prompt_sharing(chunks: list[nn.Module]) -> None:
    """The hooks do nothing in a micro-batch that shares no prompt."""
    from megatron.core.models.common.embeddings import RotaryEmbedding

    rope = _RopeHooks()
    for chunk in chunks:
        chunk.register_forward_pre_hook(rope.remember_index, with_kwargs=True)
        for module in chunk.modules():
            core_attention = getattr(module, "core_attention", None)
            if isinstance(module, RotaryEmbedding):
                module.register_forward_hook(rope.use_true_positions)
            elif isinstance(core_attention, nn.Module):
                # Latent attention calls a RoPE of its own, and is recomputed without its chunk's forward.
                module.register_forward_pre_hook(rope.remember_index, with_kwargs=True)
                _hook_attention(core_attention)
            elif hasattr(module, "in_proj"):
                _hook_recurrent_mixer(module)


def _index_in(kwargs: Kwargs) -> SharedPrefixIndex | None:
    return getattr(kwargs.get("packed_seq_params"), "shared_prefix_index", None)


class _RopeHooks:
    """A rotary embedding is not given the pack, so the modules that call it note the index first."""

    def __init__(self) -> None:
        self._index: SharedPrefixIndex | None = None

    def remember_index(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._index = _index_in(kwargs)

    def use_true_positions(self, module: nn.Module, args: Args, output: Tensor | Args) -> Tensor | Args | None:
        """The output is a table with a row for each position. YaRN's comes in a tuple, with a scale."""
        if self._index is None:
            return None
        if isinstance(output, Tensor):
            return output[self._index.positions]
        table, *rest = output
        return (table[self._index.positions], *rest)


def _hook_attention(core_attention: nn.Module) -> None:
    core_attention.register_forward_pre_hook(_expand_keys_and_values, with_kwargs=True)
    unfused = getattr(core_attention, "unfused_attention", None)
    if unfused is not None:
        # Transformer Engine's fallback takes keys to be as many as queries, unless it is told this.
        unfused.attention_type = "cross"


def _expand_keys_and_values(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    index = _index_in(kwargs)
    if index is None:
        return None
    query, key, value, *rest = args
    key = key.index_select(0, index.expand)
    value = value.index_select(0, index.expand)
    changes = {"packed_seq_params": index.attention_pack, "attn_mask_type": _MaskType.padding_causal_bottom_right}
    if getattr(module, "requires_dsa_inputs", False):  # sparse attention, whose indexer has keys of its own
        changes["key_tokens"] = index.expand
    return (query, key, value, *rest), kwargs | changes


def _hook_recurrent_mixer(mixer: Any) -> None:
    hooks = _RecurrentHooks()
    mixer.register_forward_pre_hook(hooks.before_mixer, with_kwargs=True)
    mixer.in_proj.register_forward_pre_hook(hooks.before_input_projection)
    mixer.in_proj.register_forward_hook(hooks.after_input_projection)
    mixer.out_proj.register_forward_pre_hook(hooks.before_output_projection)


class _RecurrentHooks:
    """Of one Mamba or gated delta net mixer, in the order in which they run.

    Its two projections work on the D distinct tokens, and the scan between them on all N.
    """

    def __init__(self) -> None:
        self._index: SharedPrefixIndex | None = None
        self._hidden_states: Tensor | None = None  # the mixer's real input, until the input projection has had it

    def before_mixer(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The mixer reads the length off its input, so it gets a stand-in of the full length."""
        self._index = _index_in(kwargs)
        if self._index is None:
            return None
        hidden_states, *rest = args
        self._hidden_states = hidden_states
        # Under sequence parallelism the input has D / TP tokens, and the stand-in N / TP.
        full_length = len(hidden_states) * len(self._index.expand) // len(self._index.deduplicate)
        stand_in = hidden_states.new_empty(1, 1, 1).expand(full_length, 1, 1)
        return (stand_in, *rest), kwargs | {"packed_seq_params": self._index.full_pack}

    def before_input_projection(self, module: nn.Module, args: Args) -> Args | None:
        """Put the real input in the stand-in's place."""
        if self._index is None:
            return None
        assert self._hidden_states is not None
        stand_in = args[0]
        if _is_batch_first(stand_in):
            return (self._hidden_states.transpose(0, 1),)
        return (self._hidden_states,)

    def after_input_projection(self, module: nn.Module, args: Args, output: Args) -> Args | None:
        self._hidden_states = None
        if self._index is None:
            return None
        projected, bias = output
        return _select_tokens(projected, self._index.expand), bias

    def before_output_projection(self, module: nn.Module, args: Args) -> Args | None:
        if self._index is None:
            return None
        return (_select_tokens(args[0], self._index.deduplicate),)


def _is_batch_first(values: Tensor) -> bool:
    """A mixer's tensors are [T, 1, C], or [1, T, C] where Mamba prefers it."""
    return len(values) == 1


def _select_tokens(values: Tensor, index: Tensor) -> Tensor:
    token_dim = 1 if _is_batch_first(values) else 0
    return values.index_select(token_dim, index)
