"""Decides which engine gets each request, and when. A step waits for its slowest sample, so that should start first.

An engine is sent little more than it can run at once, and the rest wait here, where they can still be put in order:

1. those that an earlier step needs;
2. each group's first request, whose length tells of the others';
3. groups that have yet to finish one, since that one is long;
4. the rest, by the longest response that their prompt has had.

A group's requests go to one engine, which has its prefix in its cache. An engine with room takes over another's group
if it has none of its own waiting, or if that one's are likely to be far longer.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from nemo_rl_mg.inference.requests import Capacity, Completion, Request

Complete = Callable[[Request], Awaitable[Completion]]

SPARE_REQUESTS = 1 / 16  # over an engine's capacity, so that it need not wait for the driver when one ends
FAR_LONGER = 2
REMEMBERED_RESPONSES = 1000


class _Priority(NamedTuple):
    """The least goes first."""

    due: int
    has_started: bool
    negated_length: float


@dataclass(eq=False)
class _Engine:
    complete: Complete
    promised_tokens: int = 0  # the most that its groups may come to
    requests: int = 0
    tokens: float = 0  # that those are expected to hold in its cache
    waiting: dict["_Group", None] = field(default_factory=dict)  # a set, but in a fixed order


@dataclass(eq=False)
class _Group:
    engine: _Engine
    tokens: int
    waiting: deque[tuple[Request, asyncio.Future[tuple[_Engine, float]]]] = field(default_factory=deque)
    has_started: bool = False
    longest: int | None = None  # of its responses so far
    priority: _Priority = _Priority(0, False, 0)  # noqa: RUF009 (a tuple)

    def update_priority(self) -> None:
        if self.waiting:
            request, _ = self.waiting[0]
            known = [length for length in (self.longest, request.longest_earlier) if length is not None]
            self.priority = _Priority(request.due, self.has_started, -max(known, default=request.max_new_tokens))


class Balancer:
    """Only on the pool's event loop. Until it has a `capacity`, every request goes at once to its group's engine."""

    def __init__(self, engines: list[Complete]) -> None:
        self.capacity: Capacity | None = None
        self._engines = [_Engine(complete) for complete in engines]
        self._mean_response = 0.0
        self._responses = 0
        self._will_dispatch = False

    @contextmanager
    def reserve(self, tokens: int) -> Iterator[Complete]:
        group = _Group(min(self._engines, key=attrgetter("promised_tokens")), tokens)
        group.engine.promised_tokens += tokens
        try:
            yield partial(self._complete, group)
        finally:
            group.engine.promised_tokens -= tokens
            group.engine.waiting.pop(group, None)  # its requests were cancelled

    async def _complete(self, group: _Group, request: Request) -> Completion:
        if self.capacity is None:
            return await group.engine.complete(request)
        admission: asyncio.Future[tuple[_Engine, float]] = asyncio.get_running_loop().create_future()
        group.waiting.append((request, admission))
        group.engine.waiting[group] = None
        group.update_priority()
        self._dispatch_soon()
        try:
            engine, _ = await admission
            completion = await engine.complete(request)
        finally:
            if admission.done() and not admission.cancelled():
                engine, tokens = admission.result()
                engine.requests -= 1
                engine.tokens -= tokens
                self._dispatch_soon()
        self._learn(group, len(completion.ids))
        return completion

    def _learn(self, group: _Group, length: int) -> None:
        group.longest = max(length, group.longest or 0)
        group.update_priority()
        self._responses = min(self._responses + 1, REMEMBERED_RESPONSES)
        self._mean_response += (length - self._mean_response) / self._responses

    def _dispatch_soon(self) -> None:
        """Not at once: a step's requests come one after another, and all should be there to choose from."""
        if not self._will_dispatch:
            self._will_dispatch = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._will_dispatch = False
        with_room = [engine for engine in self._engines if self._has_room(engine)]
        while with_room:
            # An engine that has room for its own groups keeps them.
            full = [engine for engine in self._engines if engine.waiting and not self._has_room(engine)]
            elsewhere = _first_of([group for engine in full for group in engine.waiting])
            admitted = [engine for engine in with_room if self._admit_one(engine, elsewhere)]
            if not admitted:
                return
            with_room = [engine for engine in with_room if self._has_room(engine)]

    def _admit_one(self, engine: _Engine, elsewhere: _Group | None) -> bool:
        """False if it finds nothing to take."""
        group = _first_of(list(engine.waiting))
        can_move = elsewhere is not None and bool(elsewhere.waiting) and not self._has_room(elsewhere.engine)
        if elsewhere and can_move and (group is None or _is_far_ahead(elsewhere.priority, group.priority)):
            group = elsewhere
            _move(group, engine)
        if group is None:
            return False

        request, admission = group.waiting.popleft()
        group.has_started = True
        group.update_priority()
        if not group.waiting:
            del engine.waiting[group]
        if not admission.cancelled():
            tokens = len(request.prompt) / 2 + self._mean_response / 2  # siblings share a prompt, and a response grows
            engine.requests += 1
            engine.tokens += tokens
            admission.set_result((engine, tokens))
        return True

    def _has_room(self, engine: _Engine) -> bool:
        assert self.capacity is not None
        most_requests = math.ceil(self.capacity.requests * (1 + SPARE_REQUESTS))
        return engine.requests == 0 or (engine.requests < most_requests and engine.tokens < self.capacity.tokens)


def _first_of(groups: list[_Group]) -> _Group | None:
    return min(groups, key=attrgetter("priority"), default=None)


def _is_far_ahead(first: _Priority, second: _Priority) -> bool:
    if (first.due, first.has_started) != (second.due, second.has_started):
        return first < second
    return first.negated_length < FAR_LONGER * second.negated_length


def _move(group: _Group, engine: _Engine) -> None:
    del group.engine.waiting[group]
    group.engine.promised_tokens -= group.tokens
    group.engine = engine
    engine.promised_tokens += group.tokens
    engine.waiting[group] = None
