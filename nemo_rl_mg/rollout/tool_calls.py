"""Reads tool calls in the forms that chat templates teach."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def read_tool_calls(text: str) -> list[ToolCall]:
    """A call that can't be read is no call, and nor is one inside a think block."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    # Qwen3-Coder and Nemotron 3 write tags.
    calls = [
        ToolCall(name, dict(re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)))
        for name, body in re.findall(r"<function=([^>]+)>(.*?)</function>", text, re.DOTALL)
    ]
    return calls or list(_json_calls(text))


def _json_calls(text: str) -> Iterator[ToolCall]:
    """Qwen, Llama and Nemotron put the name inside the object, and DeepSeek before it."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        before, end = text[end:start], start + 1
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        arguments = found.get("arguments", found.get("parameters"))
        if named := re.search(
            r"<｜tool▁sep｜>([\w.-]+)\s*```json\s*$|<｜tool▁call▁begin｜>([\w.-]+)<｜tool▁sep｜>$", before
        ):
            yield ToolCall(named[1] or named[2], found)
        elif isinstance(found.get("name"), str) and isinstance(arguments, dict):
            yield ToolCall(found["name"], arguments)
