"""Every operator, the backward pass's too: its results get its inputs' device, and it fails where CUDA's would."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_mg.compat.simulated_gpu import nccl
from nemo_rl_mg.compat.simulated_gpu.calls import DeviceCalls
from nemo_rl_mg.compat.simulated_gpu.memory import (
    HOST,
    Mark,
    WrongDevice,
    calling_line,
    is_faking,
    mark_of,
    state,
    storage_of,
    tensors_in,
)
from nemo_rl_mg.compat.simulated_gpu.torch_kernels import KERNELS

aten = torch.ops.aten

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TRANSFERS = {aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the host
WITHOUT_SCALARS = {aten.cat, aten.stack}  # other operators take a 0-dimensional tensor from the host as a number
FLOATING_ONLY = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
READ_NOTHING = {aten.new_empty, aten.new_zeros, aten.empty_like, aten.zeros_like, aten.set_, aten.resize_}


class DeviceOperators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and skipping would import the compiler

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_faking():
            return func(*args, **kwargs or {})
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a DTensor comes back here with its local parts
        if func.namespace.startswith("te_"):  # written in Python, which asks about devices and names them
            with torch._C._EnableTorchFunction(), DeviceCalls(), self:
                return func.redispatch(CPU_KERNEL, *args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return _run(func, args, kwargs or {})


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs = tensors_in((*args, *kwargs.values()))
    if func.namespace == "c10d":
        nccl.check(func, args, inputs)
        return func(*args, **kwargs)
    storages = [storage_of(tensor) for tensor in inputs]
    marks = [getattr(storage, "mark", HOST) for storage in storages]
    mark = _mark_of_results(marks) if inputs else state.call
    if mark.gpu is not None and inputs:
        _check_devices(func, args, kwargs, inputs, marks)
        _check_support(func, inputs, storages)
    kernel = func if mark.gpu is None else KERNELS.get(func, func)
    result = kernel(*args, **kwargs)
    if func.overloadpacket is aten.set_:
        return result  # it has another storage now, with that one's mark
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        if storage is not None and not any(storage is given for given in storages):
            storage.mark = Mark(mark.gpu, mark.origin) if mark.is_pinned else mark
    return result


def _mark_of_results(marks: list[Mark]) -> Mark:
    on_gpu = [mark for mark in marks if mark.gpu is not None]
    return next((mark for mark in on_gpu or marks if mark.origin), marks[0])


def _check_devices(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor], marks: list[Mark]
) -> None:
    if len({mark.gpu for mark in marks}) == 1 or func.overloadpacket in TRANSFERS:
        return
    written = tensors_in([kwargs.get("out"), args[0] if func._schema.is_mutable and "out" not in kwargs else None])
    indices = tensors_in([list(args[1])]) if func.overloadpacket in INDEXING else []

    def may_be_on_the_host(tensor: Tensor) -> bool:
        if any(tensor is other for other in written):
            return False
        is_number = tensor.dim() == 0 and func.overloadpacket not in WITHOUT_SCALARS
        return is_number or any(tensor is index for index in indices)

    binding = [
        mark
        for tensor, mark in zip(inputs, marks, strict=True)
        if mark.gpu is not None or not may_be_on_the_host(tensor)
    ]
    if len({mark.gpu for mark in binding}) > 1:
        raise WrongDevice.among(func.overloadpacket.__name__, binding)


def _check_support(func: Any, inputs: list[Tensor], storages: list[Any]) -> None:
    if func.overloadpacket in FLOATING_ONLY and not inputs[0].is_floating_point():
        raise WrongDevice(f"At {calling_line()}, {func} got {inputs[0].dtype}, which CUDA can't multiply.")
    if func.is_view or func.overloadpacket in READ_NOTHING:
        return
    for tensor, storage in zip(inputs, storages, strict=True):
        if storage is not None and storage.nbytes() == 0 and tensor.numel():
            raise WrongDevice(
                f"At {calling_line()}, {func} got a tensor whose memory on {mark_of(tensor).device} is freed."
            )
