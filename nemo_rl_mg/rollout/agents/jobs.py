"""What goes from the driver to a node for one episode of an agent, and what comes back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    label: str  # for the log
    function: str | None
    options: dict[str, Any]
    command: list[str] | None
    row: dict[str, Any]
    messages: list[dict[str, Any]]
    root_url: str  # of the endpoint, without /v1
    api_key: str
    model: str

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that a function may name, and that a command finds in its file."""
        return {
            "row": self.row,
            "messages": self.messages,
            "base_url": f"{self.root_url}/v1",
            "api_key": self.api_key,
            "model": self.model,
        }


ARGUMENTS = ("row", "messages", "base_url", "api_key", "model")


@dataclass(frozen=True)
class Result:
    reward: object = None  # as a reward function gives it
    failure: str | None = None
