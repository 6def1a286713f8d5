"""Puts portable code where Megatron's layers call a missing package and offer no slot in their spec."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters

DELTA_CHUNK = 64  # tokens

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)  # keeps what a fused kernel would


def supply_mamba(scan: type, gated_norm: type, context_indices: Callable[[list[int], int, int], Tensor]) -> None:
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer

    if not mamba_mixer.HAVE_MAMBA_SSM:
        mamba_mixer.HAVE_MAMBA_SSM = True
        mamba_mixer.TritonMambaSplitConv1dScan = scan  # for the specs that name none
        mamba_mixer.ExtendedRMSNorm = gated_norm
        mamba_mixer._check_mamba_sequence_packing_support = lambda **_: (True, None)

    def partitioned_indices(cu_seqlens: Tensor, total_tokens: int, cp_size: int, cp_rank: int) -> Tensor:
        return context_indices(cu_seqlens.tolist(), cp_size, cp_rank).to(cu_seqlens.device)

    if mamba_context_parallel.tex is None:  # Transformer Engine's extension
        mamba_context_parallel.tex = SimpleNamespace(thd_get_partitioned_indices=partitioned_indices)
        mamba_context_parallel.is_te_min_version = lambda _: True


def supply_gated_delta_net(convolution: Callable[..., Tensor]) -> None:
    """Megatron has the delta rule in PyTorch, but only for one sequence a row, and still asks for `fla`."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    def causal_conv1d(
        x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, **_: object
    ) -> tuple[Tensor, None]:
        sequences = None
        if cu_seqlens is not None:
            sequences = torch.repeat_interleave(cu_seqlens.diff())[None]  # [0, 2, 5] -> [[0, 0, 1, 1, 1]]
        return _recomputed(convolution, x, weight, bias, sequences), None

    def delta_rule(cu_seqlens: Tensor | None, **arguments: Any) -> tuple[Tensor, Tensor | None]:
        if cu_seqlens is None:
            return _recomputed(gdn.torch_chunk_gated_delta_rule, **arguments)
        lengths = cu_seqlens.diff().tolist()
        by_sequence = [arguments.pop(name).split(lengths, 1) for name in ("q", "k", "v", "g", "beta")]
        first_states = arguments.pop("initial_state", None)
        # A call is mostly a loop over a chunk's tokens. So sequences of as many chunks share one, padded on the right
        # with zeros, which leave a state as it is.
        by_chunks: dict[int, list[int]] = defaultdict(list)
        for index, length in enumerate(lengths):
            by_chunks[math.ceil(length / DELTA_CHUNK)].append(index)
        outputs: dict[int, Tensor] = {}
        last_states: dict[int, Tensor] = {}
        for indices in by_chunks.values():
            rows = [pad_sequence([tensors[index][0] for index in indices], batch_first=True) for tensors in by_sequence]
            arguments["chunk_size"] = min(DELTA_CHUNK, rows[0].shape[1])
            arguments["initial_state"] = None if first_states is None else first_states[indices]
            output, states = _recomputed(gdn.torch_chunk_gated_delta_rule, *rows, **arguments)
            outputs |= {index: row[: lengths[index]] for index, row in zip(indices, output, strict=True)}
            if states is not None:
                last_states |= zip(indices, states, strict=True)
        output = torch.cat([outputs[index] for index in range(len(lengths))])[None]
        return output, torch.stack([last_states[index] for index in range(len(lengths))]) if last_states else None

    if not common.HAVE_FLA:
        common.HAVE_FLA = True
        common.l2norm = common.torch_l2norm
        gdn.causal_conv1d = causal_conv1d
        gdn.chunk_gated_delta_rule = delta_rule


def wrap_delta_net_convolution(wrapper: Callable[..., Any]) -> None:
    """It is a function of their module, with no slot. `wrapper` gets it, and then its arguments."""
    from megatron.core.ssm.gated_delta_net import gdn

    if getattr(gdn.causal_conv1d, "func", None) is not wrapper:
        gdn.causal_conv1d = partial(wrapper, gdn.causal_conv1d)


def supply_latent_projections(linear: type) -> None:
    """Those into and out of the narrower space in which latent experts work."""
    from megatron.bridge.models.conversion.param_mapping import AutoMapping
    from megatron.core.transformer.moe import moe_layer

    if not moe_layer.HAVE_TE:
        moe_layer.HAVE_TE = True
        moe_layer.TELinear = linear
        AutoMapping.register_module_type(linear.__name__, "replicated")


def mend_latent_attention() -> None:
    """Without Transformer Engine, it asks whether a tensor is an instance of None."""
    from megatron.core.transformer import multi_latent_attention

    if multi_latent_attention.QuantizedTensor is None:
        multi_latent_attention.QuantizedTensor = ()  # nothing is an instance of that


def allow_fused_accumulation() -> None:
    """Transformer Engine's layers add their gradients straight into DDP's float32 buffer, if the config says so.

    Megatron's output layer then asks for Apex, though we never call that layer: the log-prob kernel takes its place.
    """
    from megatron.core.tensor_parallel import layers

    layers._grad_accum_fusion_available = True


def mend_layers(chunk: nn.Module) -> None:
    _mend_gated_delta_nets(chunk)
    _mend_kv_down_projections(chunk)
    _mend_experts_with_biases(chunk)


def _mend_gated_delta_nets(chunk: nn.Module) -> None:
    from megatron.bridge.models.qwen import qwen3_next_bridge
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet

    # The bridge would hold the output norm's weight less 1, which does not come back bit for bit.
    qwen3_next_bridge.RMSNorm2ZeroCenteredRMSNormMapping = qwen3_next_bridge.AutoMapping
    for module in chunk.modules():
        if isinstance(module, GatedDeltaNet):
            module.out_norm.zero_centered_gamma = False
            # It reads its convolution's weight without calling that module.
            module.register_forward_pre_hook(lambda net, _: wait_for_parameters(net.conv1d))


def _mend_kv_down_projections(chunk: nn.Module) -> None:
    """If latent attention gathers this output itself, it fails to sum the shared key's gradient over the ranks."""
    from megatron.core import tensor_parallel

    def gather_features(module: nn.Module, inputs: object, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
        """[T, B, features / TP] -> [T / TP, B, features]"""
        all_features = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
        return tensor_parallel.scatter_to_sequence_parallel_region(all_features), None

    for module in chunk.modules():
        projection = getattr(module, "linear_kv_down_proj", None)
        if isinstance(projection, tensor_parallel.ColumnParallelLinear) and projection.sequence_parallel:
            projection.register_forward_hook(gather_features)


def _mend_experts_with_biases(chunk: nn.Module) -> None:
    from megatron.core.tensor_parallel import RowParallelLinear

    for module in chunk.modules():
        if isinstance(module, RowParallelLinear) and module.is_expert and module.bias is not None:
            # Or its gradient would be summed over the tensor-parallel ranks, which may have other experts.
            module.bias.sequence_parallel = False
            # An expert adds its bias in place, which autograd refuses on this layer's own output.
            module.register_forward_hook(lambda _, __, output: (output[0].clone(), output[1]))
