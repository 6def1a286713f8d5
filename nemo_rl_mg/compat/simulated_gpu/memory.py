"""Which device a tensor counts as being on. The mark is on its storage, so views and `.data` share it."""

import functools
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.errors import RunError

# Frames in these are never where a mistake was made.
PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), sysconfig.get_path("stdlib") + "/contextlib")


@dataclass(frozen=True, slots=True)
class Mark:
    gpu: int | None = None  # its index, or None for the host
    origin: str | None = None  # the line that chose this device, for this tensor or one that it was computed from
    is_pinned: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu)


HOST = Mark()


class _State(threading.local):
    current_gpu = 0
    # The device of the call under way. torch's own code sees the CPU, and makes its temporary tensors there.
    call = HOST


state = _State()


def is_faking() -> bool:
    """DTensor works out its results' shapes on fake tensors, which have no memory on any device."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def storage_of(tensor: Tensor) -> Any:
    """None where it has no memory of its own. A DTensor's is its local part's."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.untyped_storage() if tensor.layout is torch.strided and tensor.is_cpu else None


def mark_of(tensor: Tensor) -> Mark:
    return getattr(storage_of(tensor), "mark", HOST)


def set_mark(tensor: Tensor, mark: Mark) -> Tensor:
    if (storage := storage_of(tensor)) is not None:
        storage.mark = mark
    return tensor


def gpu_named(device: Any) -> int | None:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return state.current_gpu if device.index is None else device.index


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and not isinstance(value[0], int | float):
            found += tensors_in(value)
    return found


def calling_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PLUMBING):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


class WrongDevice(RunError):
    """CUDA would raise here too, or crash."""

    @classmethod
    def among(cls, what: object, marks: Iterable[Mark]) -> "WrongDevice":
        origins = {str(mark.device): mark.origin for mark in reversed(list(marks))}
        message = f"At {calling_line()}, {what} got a tensor on {' and one on '.join(sorted(origins))}."
        for device, origin in sorted(origins.items()):
            if origin:
                message += f" The one on {device} comes from {origin}."
        return cls(message)


def require_gpu(what: object, values: Iterable[Any]) -> None:
    """For what can't read the host's memory, such as a kernel or NCCL."""
    with torch._C.DisableTorchFunction():
        marks = [mark_of(tensor) for tensor in tensors_in(values) if tensor.numel()]
    if wrong := [mark for mark in marks if mark.gpu != state.current_gpu]:
        raise WrongDevice.among(f"{what}, which runs on cuda:{state.current_gpu},", wrong)


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a stand-in for compiled code. It takes and gives tensors on the GPU, and autograd sees nothing of it."""

    @functools.wraps(function)
    def launch(*arguments: P.args, **options: P.kwargs) -> R:
        require_gpu(function.__name__, [*arguments, *options.values()])
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            result = function(*arguments, **options)
            for tensor in tensors_in([result]):
                set_mark(tensor, Mark(state.current_gpu))
        return result

    return launch
