"""How a run's processes start and run quickly, and never outlive it."""

import ctypes
import gc
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager

# From <linux/prctl.h> and <malloc.h>.
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # which Slurm and Kubernetes may send to every process of a job


def die_with_parent() -> None:
    """The kernel sees to it, so it works on a process that is stopped, or stuck outside Python."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, even if it has a session of its own."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)


@contextmanager
def job_signals_blocked() -> Iterator[None]:
    """Processes that start inside never get them, and nor do their descendants. So they last until the run has saved.

    They inherit the block. To ignore the signals would not do, since Ray's processes install handlers of their own.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock_signals() -> None:
    """For a user's program, which expects `terminate` and `timeout` to work on its own children."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def allow_many_files() -> None:
    """The usual limit is 1,024, and each call that is waiting holds a socket."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def reuse_freed_memory() -> None:
    """Or each micro-batch gets its tensors from the kernel again, a page fault at a time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # smaller blocks come from the heap; this is the most that glibc takes
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)  # the heap keeps up to 2 GiB that is free at its top


@contextmanager
def importing() -> Iterator[None]:
    """Large imports make millions of objects that stay, which the garbage collector would go over again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # later collections leave out all that exists now
        gc.enable()
