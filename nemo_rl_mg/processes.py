"""How a run's processes start quickly, and never outlive it."""

import ctypes
import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """The kernel sees to it, so it works on a process that is stopped, or stuck outside Python."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def importing() -> Iterator[None]:
    """Large imports make millions of objects that stay, which the garbage collector would go over again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
