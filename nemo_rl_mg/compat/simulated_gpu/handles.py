"""A GPU's tensor on its way to another process: as a handle to its memory, or pickled, which copies it."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from nemo_rl_mg.compat.simulated_gpu.memory import Mark, WrongDevice, calling_line, mark_of, set_mark


def patches() -> dict[Any, dict[str, Any]]:
    real_reduce, real_pickle = reductions.reduce_tensor, Tensor.__reduce_ex__

    def gpu_of(tensor: Tensor) -> int | None:
        with torch._C.DisableTorchFunction():
            return mark_of(tensor).gpu

    def reduce_tensor(tensor: Tensor) -> Any:
        if (gpu := gpu_of(tensor)) is None:
            return real_reduce(tensor)
        layout = tensor.size(), tensor.stride(), tensor.storage_offset()
        # The device's index is the seventh, as in `rebuild_cuda_tensor`. The storage goes by shared memory.
        return _open, (type(tensor), *layout, torch.UntypedStorage, tensor.dtype, gpu, tensor.untyped_storage(), gpu)

    def pickle(tensor: Tensor, protocol: int) -> Any:
        gpu = gpu_of(tensor)
        return real_pickle(tensor, protocol) if gpu is None else (_unpickle, (tensor.detach().cpu(), gpu))

    return {reductions: {"reduce_tensor": reduce_tensor}, Tensor: {"__reduce_ex__": pickle}}


def _open(
    kind: type, size: Any, stride: Any, offset: int, _: type, dtype: torch.dtype, gpu: int, storage: Any, owner: int
) -> Tensor:
    if gpu != owner:
        raise WrongDevice(f"At {calling_line()}, a handle to the memory of cuda:{owner} was opened on cuda:{gpu}.")
    with torch._C.DisableTorchFunction():
        return set_mark(torch.empty(0, dtype=dtype).set_(storage, offset, size, stride), Mark(gpu, calling_line()))


def _unpickle(tensor: Tensor, gpu: int) -> Tensor:
    """As on a real node, that fails in a process without GPUs."""
    return tensor.to(f"cuda:{gpu}")
