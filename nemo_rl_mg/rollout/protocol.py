"""All that rollouts know of the engines. `inference.pool.EnginePool` is one."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Protocol

from nemo_rl_mg.inference.requests import Completion, Request

# Cancelling the wait cancels the request.
Complete = Callable[[Request], Awaitable[Completion]]


class Engines(Protocol):
    @property
    def running_since(self) -> float:
        """The `time.monotonic()` at which they last began to decode. Infinite while they don't."""

    def reserve(self, tokens: int) -> AbstractContextManager[Complete]:
        """One engine, for requests that should share its prefix cache and will have about this many tokens."""
