"""What the three APIs' requests have in common. An option is read, or can't matter, or is refused: none is dropped."""

import inspect
from collections.abc import Collection
from typing import Any

import pydantic
from transformers import PreTrainedTokenizerBase

from nemo_rl_mg.compat.vllm_frontend import VLLMValidationError
from nemo_rl_mg.data.template import Variables
from nemo_rl_mg.rollout.endpoint.errors import ApiError, unsupported

Json = dict[str, Any]

# The recipe's hold instead.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
# They are about a provider's billing, caches and records, and change no reply.
WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "safety_identifier", "service_tier", "inference_geo", "priority"),
    *("cache_control", "cache_salt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("prediction", "stream_options", "include"),
)
# Any other may be given only with an empty value, or with the one that asks for nothing.
DEFAULTS = {
    "n": 1,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "truncation": "disabled",
    "verbosity": "medium",
    "add_generation_prompt": True,
    "skip_special_tokens": True,
    "include_reasoning": True,
}
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256
# With these an agent could replace the template, or what it is given.
NOT_VARIABLES = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}


def read_options[Request: pydantic.BaseModel](
    body: Json, request_type: type[Request], typed: Collection[str], others: Collection[str], **required: object
) -> Request:
    """vLLM's type of the request, with the `typed` options. The caller reads the `others` from the body itself."""
    for name, value in body.items():
        is_known = name in typed or name in others or name in SAMPLING or name in WITHOUT_EFFECT
        if not is_known and value and value != DEFAULTS.get(name):
            raise unsupported(name, value)
    given = {name: body[name] for name in typed if body.get(name) is not None}
    try:
        return request_type.model_validate(required | given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(str(part) for part in problem["loc"])
        raise ApiError(f"{name}: {problem['msg']}.", param=name) from None
    except VLLMValidationError as error:
        raise ApiError(str(error), param=error.parameter) from None


def read_list(body: Json, name: str, is_required: bool = False) -> list[Json]:
    values = body.get(name) or []
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise ApiError(f"{name} must be a list of objects.", param=name)
    if is_required and not values:
        raise ApiError(f"{name} must not be empty.", param=name)
    return values


def read_object(body: Json, name: str) -> Json:
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise ApiError(f"{name} must be an object.", param=name)
    return value


def read_stop(body: Json, name: str) -> tuple[str, ...]:
    strings = body.get(name) or []
    if isinstance(strings, str):
        strings = [strings]
    is_few = isinstance(strings, list) and len(strings) <= MOST_STOP_STRINGS
    if not is_few or not all(_is_stop_string(string) for string in strings):
        raise ApiError(
            f"{name} must be at most {MOST_STOP_STRINGS} texts, of 1 to {LONGEST_STOP_STRING} characters.", param=name
        )
    return tuple(strings)


def read_variables(given: Variables | None, **implied: object) -> Variables:
    """For the chat template: vLLM's `chat_template_kwargs`, and those that the API's own options imply."""
    variables = {name: value for name, value in implied.items() if value is not None} | (given or {})
    for name in variables.keys() & NOT_VARIABLES:
        raise unsupported(f"chat_template_kwargs.{name}", variables[name])
    return variables


def read_max_tokens(name: str, value: int | None) -> int | None:
    if value is not None and value < 1:
        raise ApiError(f"{name} must be at least 1.", param=name)
    return value


def most_tool_calls(choice: object, in_parallel: bool | None) -> int | None:
    """To force a call would take constrained decoding, whose samples are not the policy's."""
    if choice == "none":
        return 0
    if choice not in (None, "auto"):
        raise unsupported("tool_choice", choice)
    return 1 if in_parallel is False else None


def function_tool(function: Json) -> Json:
    """As chat completions have it, so that a tool is described alike by whichever API it came."""
    parameters = function.get("parameters")
    if not isinstance(function.get("name"), str) or not isinstance(parameters, dict | None):
        raise ApiError("Each tool needs a name, and a JSON schema as its parameters.", param="tools")
    described = {
        "name": function["name"],
        "description": str(function.get("description") or ""),
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described}


def _is_stop_string(string: object) -> bool:
    is_short_text = isinstance(string, str) and 0 < len(string) <= LONGEST_STOP_STRING
    return is_short_text and not any("\ud800" <= character <= "\udfff" for character in str(string))
