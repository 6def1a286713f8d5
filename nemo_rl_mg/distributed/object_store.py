"""Large arrays that stay in the object store of the node that made them, until a process reads them.

A worker gives each as a return value of a call. Ray has the caller own those, so an array outlives the worker, where
one from `ray.put` would die with it. The driver holds only the reference, and the array is freed when that goes.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import ray

from nemo_rl_mg.errors import RunError, WorkerDied

# Ray sends a smaller return value to the caller, in the reply: its `max_direct_call_object_size`.
SMALLEST_STORED_BYTES = 100 * 1024
RESCUE_SECONDS = 60

_is_passing_references = ContextVar("is_passing_references", default=False)
_alive: "weakref.WeakSet[StoredArray]" = weakref.WeakSet()


class ArraysLost(WorkerDied):
    """With the node whose store held them."""


class StoredArray:
    """`np.asarray` reads it, as a read-only view of this node's store."""

    def __init__(self, reference: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self._reference = reference
        self._values: np.ndarray | None = None
        _alive.add(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        fetch([self])
        return np.array(self._values, dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, such as a user's saved batch, may outlive Ray. So it has the values, unless it is for a worker."""
        if _is_passing_references.get() and self._reference is not None:
            return StoredArray, (self._reference, self.shape, self.dtype)
        return np.asarray, (np.asarray(self),)


@contextmanager
def passing_references() -> Iterator[None]:
    """Around a call of Ray's that pickles stored arrays for workers."""
    token = _is_passing_references.set(True)
    try:
        yield
    finally:
        _is_passing_references.reset(token)


def padded(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a worker returns for an array: large enough that Ray leaves it in the store."""
    padding = np.zeros(max(0, SMALLEST_STORED_BYTES - array.nbytes), np.uint8)
    return np.ascontiguousarray(array), padding  # Ray maps only a contiguous array without a copy


def fetch(arrays: Iterable[object], timeout: float | None = None) -> None:
    """Bring those that are stored to this node, from all their nodes at once."""
    missing = list({array for array in arrays if isinstance(array, StoredArray) and array._values is None})
    if not missing:
        return
    if not ray.is_initialized():  # `ray.get` would start another
        raise RunError("The batch's routes, kept sets or teacher's log-probs were in a Ray that has shut down.")
    try:
        results = ray.get([array._reference for array in missing], timeout=timeout)
    except ray.exceptions.ObjectLostError as error:
        raise ArraysLost(
            "Routes, kept sets or a teacher's log-probs were lost with the node whose object store held them."
        ) from error
    for array, (values, _) in zip(missing, results, strict=True):
        array._values = values


def rescue() -> None:
    """Before Ray shuts down: copy each array that this process still refers to, so that it can be read afterwards."""
    arrays = [array for array in _alive if array._reference is not None]
    with suppress(RunError, ray.exceptions.RayError):  # reading one will then say what happened
        fetch(arrays, RESCUE_SECONDS)
    for array in arrays:
        if array._values is not None:
            array._values = array._values.copy()
            array._reference = None
