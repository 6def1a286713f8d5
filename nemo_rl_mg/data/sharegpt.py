"""ShareGPT's layout, in which a message is {"from": "human", "value": "..."}, as messages with a role and content."""

import json
from typing import Any, TypeGuard

from nemo_rl_mg.data.messages import Message, Messages
from nemo_rl_mg.errors import InputError

ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
}


def is_sharegpt(value: object) -> TypeGuard[list[dict[str, Any]]]:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and "from" in turn and "value" in turn for turn in value)


def from_sharegpt(turns: list[dict[str, Any]], name: str, system: object = None) -> Messages:
    """`name` is the column's, for errors. `system` is what the row's column of that name holds."""
    messages = [_message_of(turn, f"{name}[{index}]") for index, turn in enumerate(turns)]
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _message_of(turn: dict[str, Any], name: str) -> Message:
    speaker = str(turn["from"]).strip().lower()
    if speaker not in ROLES:
        raise InputError(f"{name} is from {turn['from']!r:.80}, which is none of {', '.join(ROLES)}.")
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    message = others | {"role": ROLES[speaker], "content": turn["value"]}
    if speaker == "function_call":
        return message | {"content": "", "tool_calls": _calls_in(turn["value"], name)}
    return message


def _calls_in(value: object, name: str) -> list[Any]:
    """JSON of one call with its name and arguments, or of a list of them."""
    try:
        calls = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{name} is a function_call, so its value must be JSON, not {value!r:.80}.") from None
    return calls if isinstance(calls, list) else [calls]
