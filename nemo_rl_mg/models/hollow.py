"""Builds a model whose matrices have no memory of their own, for FSDP to shard before any weight is read.

The meta device would not do: Megatron's own layers name their device, and FSDP wants each module to initialise itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def hollow_parameters() -> Iterator[None]:
    """The matrices that modules make meanwhile all lie in the same memory, as large as the largest of them.

    Their values mean nothing. FSDP gives each a place of its own, and that memory is then free.
    """
    scratch: dict[torch.device, torch.Tensor] = {}

    def move_to_scratch(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.ndim < 2:  # norms and biases are small
            return
        if parameter.device not in scratch:
            scratch[parameter.device] = torch.empty(0, dtype=torch.uint8, device=parameter.device)
        memory = scratch[parameter.device]
        if len(memory) < parameter.nbytes:
            memory.resize_(parameter.nbytes)  # the earlier matrices move with it
        parameter.data = memory[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)

    with register_module_parameter_registration_hook(move_to_scratch):
        yield
