"""A reply as server-sent events. An engine gives a completion whole, so they are all sent at its end."""

import json
from typing import Any


class Events:
    def __init__(self, ends_with_done: bool = False) -> None:
        self._events: list[str] = []
        self._end = "data: [DONE]\n\n" if ends_with_done else ""

    def __len__(self) -> int:
        return len(self._events)

    def add(self, event: dict[str, Any]) -> None:
        name = f"event: {event['type']}\n" if "type" in event else ""
        self._events.append(f"{name}data: {json.dumps(event)}\n\n")

    def encode(self) -> bytes:
        return "".join([*self._events, self._end]).encode()
