"""Megatron's DDP waits for a module's gathered parameters when the module is called, and only then."""

import torch


def wait_for_parameters(module: torch.nn.Module) -> None:
    """Run DDP's hook, for a module whose weights are read without calling it."""
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
