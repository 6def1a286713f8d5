"""What Python sees of devices: `.device`, `.to`, `.cuda` and `device=`. torch itself is only ever told of the CPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from nemo_rl_mg.compat.simulated_gpu.memory import (
    HOST,
    Mark,
    WrongDevice,
    calling_line,
    gpu_named,
    is_faking,
    mark_of,
    set_mark,
    state,
    tensors_in,
)

FACTORIES = _device_constructors()
ONLY_PARSE = {torch.device, torch._C._nn._parse_to}


class DeviceCalls(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in ONLY_PARSE or is_faking():
            return func(*args, **kwargs)
        if answer := ANSWERS.get(func):
            return answer(*args, **kwargs)
        if func in FACTORIES or kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return _make(func, args, dict(kwargs))
        marks = (mark_of(tensor) for tensor in tensors_in(args))
        return _call_on(next((mark for mark in marks if mark.gpu is not None), HOST), func, args, kwargs)


def _call_on(mark: Mark, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer, state.call = state.call, mark
    try:
        return func(*args, **kwargs)
    finally:
        state.call = outer


def _make(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A new tensor: on the device that is named, or else on that of the tensor which it is made like."""
    device, is_pinned = kwargs.get("device"), bool(kwargs.pop("pin_memory", False))
    like = args[0] if args and isinstance(args[0], Tensor) else None
    gpu = gpu_named(device) if device is not None else None if like is None else mark_of(like).gpu
    if gpu is not None and device is not None:
        kwargs["device"] = "cpu"
    if gpu is not None and kwargs.get("generator") not in (None, *torch.cuda.default_generators):
        raise WrongDevice(f"At {calling_line()}, random numbers on cuda:{gpu} were asked of a generator on the cpu.")
    mark = Mark(gpu, calling_line(), is_pinned)
    made = _call_on(mark, func, args, kwargs)
    if func in (torch.as_tensor, torch.asarray) and (like is not None or gpu is not None):
        return _move(made, gpu)  # it may be the very tensor or array that was given
    return set_mark(made, mark) if isinstance(made, Tensor) and "out" not in kwargs else made


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gpu: int | None) -> Tensor:
        ctx.source = mark_of(tensor).gpu
        return set_mark(tensor.clone(), Mark(gpu, calling_line()))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with torch._C.DisableTorchFunction():
            return _move(gradient, ctx.source), None


def _move(tensor: Tensor, gpu: int | None) -> Tensor:
    return tensor if mark_of(tensor).gpu == gpu else _Transfer.apply(tensor, gpu)


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (_device(args[0]), args[0].dtype, *args[1:])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    moved = tensor if device is None else _move(tensor, gpu_named(device))
    return moved.to(dtype=dtype, copy=copy and moved is tensor, memory_format=memory_format or torch.preserve_format)


def _device(tensor: Tensor) -> torch.device:
    return tensor.device if tensor.is_meta else mark_of(tensor).device


def _is_cuda(tensor: Tensor) -> bool:
    return mark_of(tensor).gpu is not None


def _type(tensor: Tensor, dtype: Any = None, *more: Any, **options: Any) -> Any:
    if dtype is not None:
        return tensor.type(dtype, *more, **options)
    return tensor.type().replace("torch.", "torch.cuda.") if _is_cuda(tensor) else tensor.type()


def _on_the_host(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any, force: bool = False, **kwargs: Any) -> Any:
        if force:
            tensor = _move(tensor.detach(), None)
        if _is_cuda(tensor):
            raise WrongDevice.among("NumPy, which needs a tensor on the cpu,", [mark_of(tensor)])
        return method(tensor, *args, **kwargs)

    return call


def _set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and mark_of(gradient).gpu != mark_of(tensor).gpu:
        raise WrongDevice.among("setting a gradient", [mark_of(tensor), mark_of(gradient)])
    tensor.grad = gradient


def _deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    with _disable_current_modes():
        return set_mark(tensor.__deepcopy__(memo), replace(mark_of(tensor), is_pinned=False))


_Properties: Any = Tensor
ANSWERS: dict[Any, Callable[..., Any]] = {
    _Properties.device.__get__: _device,
    _Properties.is_cuda.__get__: _is_cuda,
    _Properties.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",
    _Properties.grad.__set__: _set_gradient,
    Tensor.get_device: lambda tensor: mark_of(tensor).gpu if _is_cuda(tensor) else -1,
    Tensor.type: _type,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: lambda tensor, device=None, *_, **__: _move(tensor, gpu_named("cuda" if device is None else device)),
    Tensor.cpu: lambda tensor, **_: _move(tensor, None),
    Tensor.new_tensor: lambda *args, **kwargs: _make(Tensor.new_tensor, args, kwargs),
    Tensor.numpy: _on_the_host(Tensor.numpy),
    Tensor.__array__: _on_the_host(Tensor.__array__),
    Tensor.__deepcopy__: _deepcopy,
    Tensor.pin_memory: lambda tensor: set_mark(tensor.clone(), replace(mark_of(tensor), is_pinned=True)),
    Tensor.is_pinned: lambda tensor: mark_of(tensor).is_pinned,
}
