"""Keeps memory that other processes open out of the GPU allocator's expandable segments.

A plain CUDA handle can't refer to such a segment. PyTorch shares one by passing file descriptors instead, which is
slower, and which a container may forbid.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@contextmanager
def no_expandable_segments() -> Iterator[None]:
    """Tensors made inside get ordinary segments, even where an expandable one has room."""
    settings = torch._C._accelerator_getAllocatorSettings()
    _apply(_without_expandable_segments(settings))
    try:
        yield
    finally:
        _apply(settings)


def disable_expandable_segments() -> None:
    """For the rest of this process's life."""
    # PyTorch may have read the variables already.
    settings = torch._C._accelerator_getAllocatorSettings()
    _apply(_without_expandable_segments(settings))
    # vLLM reads them too, and would turn the option on again.
    for name in VARIABLES:
        if name in os.environ:
            os.environ[name] = _without_expandable_segments(os.environ[name])


def _without_expandable_segments(settings: str) -> str:
    """The other options stay in the text, because PyTorch resets several of those that a new text leaves out."""
    return re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)


def _apply(settings: str) -> None:
    if settings != torch._C._accelerator_getAllocatorSettings():
        torch._C._accelerator_setAllocatorSettings(settings)
