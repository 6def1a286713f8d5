"""Puts portable code where Megatron's recurrent layers call a missing package and offer no slot in their spec."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def supply_mamba(gated_norm: type, context_indices: Callable[[list[int], int, int], torch.Tensor], always: bool) -> None:
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer

    if always or not mamba_mixer.HAVE_MAMBA_SSM or mamba_mixer.causal_conv1d_fn is None:
        vars(mamba_mixer).update(
            HAVE_MAMBA_SSM=True,
            ExtendedRMSNorm=gated_norm,
            _check_mamba_sequence_packing_support=lambda **_: (True, None),
        )
    if always or mamba_context_parallel.tex is None:

        def indices(bounds: torch.Tensor, total: int, size: int, rank: int) -> torch.Tensor:
            return context_indices(bounds.tolist(), size, rank).to(bounds.device)

        vars(mamba_context_parallel).update(
            tex=SimpleNamespace(thd_get_partitioned_indices=indices), is_te_min_version=lambda _: True
        )


def supply_gated_delta_net(convolution: Callable[..., torch.Tensor], always: bool) -> None:
    """Megatron has the delta rule in PyTorch, but only for one sequence a row, and still asks for `fla`."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    def causal_conv1d(x: torch.Tensor, weight: Any, bias: Any, cu_seqlens: Any, **_: object) -> tuple[Any, None]:
        sequences = None if cu_seqlens is None else torch.repeat_interleave(cu_seqlens.diff())[None]
        return convolution(x, weight, bias, sequences), None

    def delta_rule(cu_seqlens: Any, **arguments: Any) -> tuple[torch.Tensor, None]:
        if cu_seqlens is None:
            return gdn.torch_chunk_gated_delta_rule(**arguments)
        pieces = [arguments.pop(name).split(cu_seqlens.diff().tolist(), 1) for name in ("q", "k", "v", "g", "beta")]
        outputs = [gdn.torch_chunk_gated_delta_rule(*one, **arguments)[0] for one in zip(*pieces, strict=True)]
        return torch.cat(outputs, 1), None

    if always or not common.HAVE_FLA:
        vars(common).update(HAVE_FLA=True, l2norm=common.torch_l2norm)
        vars(gdn).update(causal_conv1d=causal_conv1d, chunk_gated_delta_rule=delta_rule)
