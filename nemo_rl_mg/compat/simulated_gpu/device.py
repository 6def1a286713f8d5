"""Turns the simulated GPUs on in this thread, and off for code that must see a plain CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from nemo_rl_mg.compat.simulated_gpu import cuda_api, handles, nccl
from nemo_rl_mg.compat.simulated_gpu.calls import DeviceCalls
from nemo_rl_mg.compat.simulated_gpu.operators import DeviceOperators

Patches = dict[Any, dict[str, Any]]  # for each module or class, some of its attributes

_simulated: Patches = {}
_real: Patches = {}


@contextmanager
def present(gpus: int) -> Iterator[None]:
    backward = {torch.autograd: {"_engine_run_backward": _with_device_calls(torch.autograd._engine_run_backward)}}
    for patches in (cuda_api.patches(gpus), nccl.patches(), handles.patches(), backward):
        for owner, attributes in patches.items():
            _simulated.setdefault(owner, {}).update(attributes)
    _real.update(_present_values(_simulated))
    with present_again():
        yield


@contextmanager
def absent() -> Iterator[None]:
    """A context, or a decorator."""
    with ExitStack() as exits:
        exits.enter_context(_patched(_real))
        exits.enter_context(_disable_current_modes())
        while isinstance(_get_current_function_mode(), DeviceCalls):
            exits.enter_context(_pop_mode_temporarily())
        yield


@contextmanager
def present_again() -> Iterator[None]:
    """Within `absent`."""
    with _patched(_simulated), DeviceCalls(), DeviceOperators():
        yield


@contextmanager
def _patched(patches: Patches) -> Iterator[None]:
    before = _present_values(patches)
    _apply(patches)
    try:
        yield
    finally:
        _apply(before)


def _present_values(patches: Patches) -> Patches:
    return {owner: {name: getattr(owner, name) for name in names} for owner, names in patches.items()}


def _apply(patches: Patches) -> None:
    for owner, attributes in patches.items():
        for name, value in attributes.items():
            setattr(owner, name, value)


def _with_device_calls(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch takes a function mode off while a call is inside it, and a whole backward pass is inside one call."""

    def run(*arguments: Any, **options: Any) -> Any:
        with DeviceCalls():
            return run_backward(*arguments, **options)

    return run
