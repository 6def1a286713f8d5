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


# Qwen3-Coder and Nemotron 3 write tags.
FUNCTION_TAG = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
PARAMETER_TAG = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# DeepSeek writes the name before a JSON object of arguments: V3 in the first form, and V3.1 in the second.
NAME_BEFORE_OBJECT = re.compile(r"<｜tool▁sep｜>([\w.-]+)\s*```json\s*$|<｜tool▁call▁begin｜>([\w.-]+)<｜tool▁sep｜>$")


def read_tool_calls(text: str) -> list[ToolCall]:
    """A call that can't be read is no call, and nor is one inside a think block."""
    after_thinking = text.rpartition("</think>")[2]
    answer = after_thinking.partition("<think>")[0]  # a block that never closes runs to the end
    calls = [ToolCall(name, dict(PARAMETER_TAG.findall(body))) for name, body in FUNCTION_TAG.findall(answer)]
    return calls or list(_json_calls(answer))


def _json_calls(text: str) -> Iterator[ToolCall]:
    for before, found in _json_objects(text):
        named = NAME_BEFORE_OBJECT.search(before)
        if named:
            yield ToolCall(named[1] or named[2], found)
            continue
        # Qwen, Llama and Nemotron put the name inside the object.
        arguments = found.get("arguments", found.get("parameters"))
        if isinstance(found.get("name"), str) and isinstance(arguments, dict):
            yield ToolCall(found["name"], arguments)


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each outermost one, with the text since the one before."""
    position = 0
    while True:
        start = text.find("{", position)
        if start < 0:
            return
        before = text[position:start]
        try:
            found, position = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
        else:
            yield before, found
