"""Reads messages in any form that OpenAI's APIs take or log, into the one form that chat templates expect.

    {"role": "assistant", "content": "", "reasoning_content": "...",
     "tool_calls": [{"id": "...", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]}

Its role is never `developer` or `function`, its content is always text, and no value is null. Other keys stay, since a
template may read them.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from nemo_rl_mg.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

ROLES = {"developer": "system", "function": "tool"}
# What the Responses API has besides messages.
CALL_ITEMS = ("function_call", "custom_tool_call")
RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
ITEMS = ("reasoning", *CALL_ITEMS, *RESULT_ITEMS)
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # servers and templates differ
# Of a message in the API's own replies. They say nothing to a model.
BOOKKEEPING = ("type", "status", "annotations", "parsed", "refusal", "function_call", "cache_control")


def is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    if value.get("type") in ITEMS:
        return True
    has_body = any(value.get(key) for key in ("tool_calls", "function_call", "refusal", *REASONING_KEYS))
    may_be_empty = value.get("role") in ("assistant", "tool", "function")
    has_content = isinstance(value.get("content"), str | list)
    return isinstance(value.get("role"), str) and (has_content or has_body or may_be_empty)


def is_trained_reply(message: Message) -> bool:
    """A fine-tuning file gives a reply the weight 0 to leave it out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def read_messages(items: Iterable[Any], name: str = "messages") -> Messages:
    """`name` is the list's, for errors."""
    messages: Messages = []
    # The Responses API gives one reply as several items: its reasoning, its text, and each call.
    follows_an_item = False
    for index, item in enumerate(items):
        try:
            message = _read_item(item)
        except InputError as error:
            raise InputError(f"{name}[{index}] {error}") from None
        is_item = item.get("type") in ITEMS
        joins_a_reply = bool(messages) and messages[-1]["role"] == message["role"] == "assistant"
        if joins_a_reply and (is_item or follows_an_item):
            _join_reply(messages[-1], message)
        else:
            messages.append(message)
        follows_an_item = is_item
    return messages


def tool_call(name: str, arguments: object, call_id: str | None = None) -> dict[str, Any]:
    """Arguments that are written as a JSON object are read. Any other text stays as it is."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments or "{}")
            arguments = parsed if isinstance(parsed, dict) else arguments
    call = {"type": "function", "function": {"name": name, "arguments": {} if arguments is None else arguments}}
    return {"id": call_id} | call if call_id else call


def arguments_as_text(call: dict[str, Any]) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def text_of(content: object) -> str:
    """Parts are joined by line breaks, as vLLM's server joins them."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InputError(f"must have text or a list of parts as its content, not {content!r:.80}.")
    return "\n".join(_text_of_part(part) for part in content)


def without_nulls(value: Any) -> Any:
    """At any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def _read_item(item: Any) -> Message:
    if not is_message(item):
        raise InputError(f"must be a message with a role and content, not {item!r:.80}.")
    kind = item.get("type")
    if kind == "reasoning":
        reasoning = text_of(item.get("content") or item.get("summary"))
        return {"role": "assistant", "content": ""} | ({"reasoning_content": reasoning} if reasoning else {})
    if kind in CALL_ITEMS:
        return {"role": "assistant", "content": "", "tool_calls": [_read_call(item, item.get("call_id"))]}
    if kind in RESULT_ITEMS:
        return {"role": "tool", "content": text_of(item.get("output")), "tool_call_id": item.get("call_id") or ""}
    return _read_message(item)


def _read_message(written: Mapping[str, Any]) -> Message:
    # A null is left out, since a template may ask only whether a key is there.
    message = {key: value for key, value in written.items() if value is not None and key not in BOOKKEEPING}
    message["role"] = ROLES.get(written["role"], written["role"])
    message["content"] = text_of(written.get("content") or written.get("refusal"))
    if written.get("audio"):
        raise InputError("has audio, and only text can be trained.")

    reasonings = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    if any(reasonings):
        message["reasoning_content"] = next(filter(None, reasonings))

    calls = message.pop("tool_calls", None) or []
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise InputError(f"must have a list of calls as its tool_calls, not {calls!r:.80}.")
    calls = [_read_call(call.get("function") or call.get("custom") or call, call.get("id")) for call in calls]
    if written.get("function_call"):  # the API's older form
        calls.append(_read_call(written["function_call"], None))
    if calls:
        message["tool_calls"] = calls
    return message


def _read_call(function: Any, call_id: object) -> dict[str, Any]:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"has a tool call without a name: {function!r:.80}.")
    arguments = function.get("arguments")
    if arguments is None and function.get("input") is not None:  # a custom tool takes one text
        arguments = {"input": function["input"]}
    return tool_call(function["name"], arguments, str(call_id) if call_id else None)


def _text_of_part(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and kind in (*TEXT_PARTS, "refusal"):
        text = part.get("refusal" if kind == "refusal" else "text")
        if isinstance(text, str):
            return text
    raise InputError(f"has a part that is not text, and only text can be trained: {kind or part!r:.80}.")


def _join_reply(reply: Message, more: Message) -> None:
    for key in ("content", "reasoning_content"):
        if more.get(key):
            reply[key] = "\n".join(filter(None, [reply.get(key), more[key]]))
    if "tool_calls" in more:
        reply["tool_calls"] = [*reply.get("tool_calls", []), *more["tool_calls"]]
