"""The hooks that let a model compute a prefix tree, which it takes for one sequence.

That suits all that works token by token, and context parallelism, which cuts the line like any other. The rest:

    RoPE                     gets each token's true position
    attention                is the portable one, which knows trees, even among Transformer Engine's layers
    Mamba and delta nets     convolve and scan by the tree, with the portable kernels

The tree travels on `packed_seq_params`, since a recomputed layer is given that again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from nemo_rl_mg.compat import megatron_layers
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.prefix_tree import PrefixTree, tree_in

# Of a hooked module's forward.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def install_prefix_sharing(chunks: list[nn.Module]) -> None:
    """The hooks do nothing in a micro-batch without a tree."""
    from megatron.core.models.common.embeddings import RotaryEmbedding

    rope = _RopeHooks()
    for chunk in chunks:
        chunk.register_forward_pre_hook(rope.remember_tree, with_kwargs=True)
        for module in chunk.modules():
            if isinstance(module, RotaryEmbedding):
                module.register_forward_hook(rope.use_true_positions)
            elif hasattr(module, "split_conv1d_scan"):
                _hook_mamba(module)
            elif hasattr(module, "gated_delta_rule"):
                _hook_delta_net(module)
            elif isinstance(getattr(module, "core_attention", None), nn.Module):
                # Latent attention calls a RoPE of its own, and is recomputed without its chunk's forward.
                module.register_forward_pre_hook(rope.remember_tree, with_kwargs=True)
                _hook_attention(module)


def _tree_among(kwargs: Kwargs) -> PrefixTree | None:
    return tree_in(kwargs.get("packed_seq_params"))


class _RopeHooks:
    """A rotary embedding is not given the pack, so the modules that call it note the tree first."""

    def __init__(self) -> None:
        self._tree: PrefixTree | None = None

    def remember_tree(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._tree = _tree_among(kwargs)

    def use_true_positions(self, module: nn.Module, args: Args, output: Tensor | Args) -> Tensor | Args | None:
        """The output is a table with a row for each position. YaRN's comes in a tuple, with a scale."""
        if self._tree is None:
            return None
        if isinstance(output, Tensor):
            return output[self._tree.positions]
        table, *rest = output
        return (table[self._tree.positions], *rest)


def _hook_attention(attention: Any) -> None:
    from nemo_rl_mg.models.portable.attention import Attention

    if not isinstance(attention.core_attention, Attention):
        scale = getattr(attention, "softmax_scale", attention.config.softmax_scale)  # latent attention has its own
        portable = Attention(attention.config, attention.pg_collection, scale, attention.layer_number)
        _use_for_trees(portable, instead_of=attention.core_attention)


def _hook_mamba(mixer: Any) -> None:
    from nemo_rl_mg.models.portable.mamba import ConvolutionAndScan

    if not isinstance(mixer.split_conv1d_scan, ConvolutionAndScan):
        _use_for_trees(ConvolutionAndScan(mixer.headdim, mixer.d_state), instead_of=mixer.split_conv1d_scan)
    _require_use_of_tree(mixer)


def _use_for_trees(portable: nn.Module, instead_of: nn.Module) -> None:
    """Neither has any weight."""
    usual_forward = instead_of.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return usual_forward(*args, **kwargs) if _tree_among(kwargs) is None else portable(*args, **kwargs)

    instead_of.forward = forward


def _hook_delta_net(net: Any) -> None:
    megatron_layers.wrap_delta_net_convolution(_convolve)
    vars(net)["gated_delta_rule"] = partial(_delta_rule, net.gated_delta_rule)
    _require_use_of_tree(net)


def _convolve(
    convolution: Callable[..., Any], x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, **rest: Any
) -> Any:
    tree = tree_in(cu_seqlens)
    if tree is None:
        return convolution(x=x, weight=weight, cu_seqlens=cu_seqlens, **rest)

    def of_packed(packed: Tensor, bounds: Tensor) -> Tensor:
        output: Tensor = convolution(x=packed, weight=weight, cu_seqlens=bounds, **rest)[0]
        return output

    return tree.convolve(x, weight.shape[1], of_packed), None


def _delta_rule(rule: Callable[..., Any], **arguments: Any) -> Any:
    tree = tree_in(arguments["cu_seqlens"])
    if tree is None:
        return rule(**arguments)
    names = ("q", "k", "v", "g", "beta")

    def of_level(inputs: Sequence[Tensor], states: Tensor | None, bounds: Tensor) -> tuple[Tensor, Tensor]:
        own = dict(zip(names, inputs, strict=True))
        output, last_states = rule(
            **arguments | own | {"initial_state": states, "output_final_state": True, "cu_seqlens": bounds}
        )
        return output, last_states

    return tree.scan([arguments[name] for name in names], of_level), None


def _require_use_of_tree(mixer: nn.Module) -> None:
    """Some of Megatron's options take a mixer down another path, where each branch would run on into the next."""

    def before(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        tree = _tree_among(kwargs)
        if tree is not None:
            tree.convolutions = 0

    def after(module: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        tree = _tree_among(kwargs)
        if tree is not None and tree.convolutions == 0:
            raise InputError("model.megatron gives the recurrent layers kernels that need train.share_prompts=false.")

    mixer.register_forward_pre_hook(before, with_kwargs=True)
    mixer.register_forward_hook(after, with_kwargs=True)
