"""How a run's processes start and run quickly, and never outlive it."""

import ctypes
import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def die_with_parent() -> None:
    """The kernel sees to it, so it works on a process that is stopped, or stuck outside Python."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_freed_memory() -> None:
    """Or each micro-batch gets its tensors from the kernel again, a page fault at a time."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def importing() -> Iterator[None]:
    """Large imports make millions of objects that stay, which the garbage collector would go over again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
