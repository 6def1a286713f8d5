"""Puts portable code where Megatron's recurrent layers call a missing package and offer no slot in their spec."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)  # keeps what a fused kernel would


def supply_mamba(scan: type, gated_norm: type, context_indices: Callable[[list[int], int, int], torch.Tensor]) -> None:
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer

    if not mamba_mixer.HAVE_MAMBA_SSM:
        vars(mamba_mixer).update(
            HAVE_MAMBA_SSM=True,
            TritonMambaSplitConv1dScan=scan,  # for the specs that name none
            ExtendedRMSNorm=gated_norm,
            _check_mamba_sequence_packing_support=lambda **_: (True, None),
        )
    if mamba_context_parallel.tex is None:

        def indices(bounds: torch.Tensor, total: int, size: int, rank: int) -> torch.Tensor:
            return context_indices(bounds.tolist(), size, rank).to(bounds.device)

        vars(mamba_context_parallel).update(
            tex=SimpleNamespace(thd_get_partitioned_indices=indices), is_te_min_version=lambda _: True
        )


def supply_gated_delta_net(convolution: Callable[..., torch.Tensor]) -> None:
    """Megatron has the delta rule in PyTorch, but only for one sequence a row, and still asks for `fla`."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    def causal_conv1d(x: torch.Tensor, weight: Any, bias: Any, cu_seqlens: Any, **_: object) -> tuple[Any, None]:
        sequences = None if cu_seqlens is None else torch.repeat_interleave(cu_seqlens.diff())[None]
        return _recomputed(convolution, x, weight, bias, sequences), None

    def delta_rule(cu_seqlens: Any, **arguments: Any) -> tuple[torch.Tensor, None]:
        if cu_seqlens is None:
            return _recomputed(gdn.torch_chunk_gated_delta_rule, **arguments)
        pieces = [arguments.pop(name).split(cu_seqlens.diff().tolist(), 1) for name in ("q", "k", "v", "g", "beta")]
        outputs = [
            _recomputed(gdn.torch_chunk_gated_delta_rule, *one, **arguments)[0] for one in zip(*pieces, strict=True)
        ]
        return torch.cat(outputs, 1), None

    if not common.HAVE_FLA:
        vars(common).update(HAVE_FLA=True, l2norm=common.torch_l2norm)
        vars(gdn).update(causal_conv1d=causal_conv1d, chunk_gated_delta_rule=delta_rule)


def mend_latent_attention() -> None:
    """Without Transformer Engine, it asks whether a tensor is an instance of None."""
    from megatron.core.transformer import multi_latent_attention

    if multi_latent_attention.QuantizedTensor is None:
        multi_latent_attention.QuantizedTensor = ()


def allow_fused_accumulation() -> None:
    """Transformer Engine's layers add their gradients straight into DDP's float32 buffer, if the config says so.

    Megatron's output layer then asks for Apex, though we never call that layer: the log-prob kernel takes its place.
    """
    from megatron.core.tensor_parallel import layers

    layers._grad_accum_fusion_available = True


def mend_layers(chunk: torch.nn.Module) -> None:
    """Faults that raise no error. The tests of layouts fail without each of these."""
    from megatron.bridge.models.qwen import qwen3_next_bridge
    from megatron.core import tensor_parallel as parallel
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet

    def whole_features(module: Any, inputs: Any, output: Any) -> Any:
        return parallel.scatter_to_sequence_parallel_region(
            parallel.gather_from_tensor_model_parallel_region(output[0])
        ), None

    # The bridge would hold this norm's weight less 1, which does not come back bit for bit.
    qwen3_next_bridge.RMSNorm2ZeroCenteredRMSNormMapping = qwen3_next_bridge.AutoMapping
    for module in chunk.modules():
        if isinstance(module, GatedDeltaNet):
            module.out_norm.zero_centered_gamma = False
            module.register_forward_pre_hook(lambda net, _: wait_for_parameters(net.conv1d))
        # If latent attention gathers this output itself, it fails to sum the shared key's gradient over the ranks.
        projection = getattr(module, "linear_kv_down_proj", None)
        if isinstance(projection, parallel.ColumnParallelLinear) and projection.sequence_parallel:
            projection.register_forward_hook(whole_features)
