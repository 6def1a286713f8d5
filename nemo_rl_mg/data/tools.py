"""Reads descriptions of tools, into the JSON schemas that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from nemo_rl_mg.errors import InputError

Tools = list[dict[str, Any]]  # each {"type": "function", "function": {"name", ...}}, or what is inside that

MAY_BE_NULL = ("default", "const")  # in a JSON schema


def read_tools(tools: object) -> Tools | None:
    """A list of schemas or Python functions, or JSON text of one."""
    if isinstance(tools, str) and tools:
        with suppress(ValueError, RecursionError):  # other text is refused below
            tools = json.loads(tools)
    if not tools:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list, not {tools!r:.80}.")
    return [_read_tool(tool) for tool in tools]


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Its name, description and parameters."""
    function: dict[str, Any] = tool.get("function", tool)
    return function


def _read_tool(tool: object) -> dict[str, Any]:
    if callable(tool):
        return _schema_of(tool)
    if not isinstance(tool, dict):
        raise InputError(f"a tool must be a JSON schema or a function, not {tool!r:.80}.")
    schema: dict[str, Any] = _without_null_keywords(tool)
    if schema.get("type") == "function" and "function" not in schema:  # as the Responses API has it
        del schema["type"]
        return {"type": "function", "function": schema}
    return schema


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as upstream

    try:
        return dict(upstream.get_json_schema(function))
    except (upstream.DocstringParsingException, upstream.TypeHintParsingException) as error:
        raise InputError(f"a tool can't be described to the model: {error}") from error


def _without_null_keywords(schema: Any) -> Any:
    """Clients write null for what they have not set, and a template would show it to the model."""
    if isinstance(schema, list):
        return [_without_null_keywords(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: inner for key, inner in schema.items() if inner is not None or key in MAY_BE_NULL}
    return {key: _without_null_keywords(inner) for key, inner in kept.items()}
