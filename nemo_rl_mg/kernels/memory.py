"""Large tensors that are quick to touch for the first time, and copies that no device waits for."""

import ctypes
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def new_large(like: Tensor, *shape: int) -> Tensor:
    """Like `new_empty`. On a CPU, the faults of small pages would cost a tenth of the matrix product that fills it."""
    tensor = like.new_empty(shape)
    if tensor.is_cpu and tensor.nbytes > 8 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        bytes_to_page_start = -tensor.data_ptr() % HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + bytes_to_page_start)
        size = ctypes.c_size_t(tensor.nbytes - bytes_to_page_start)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """Like `to`. From memory that is not pinned, a copy may first wait for all that a GPU has queued."""
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=True)
