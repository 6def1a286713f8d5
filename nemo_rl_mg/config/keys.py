"""The schema as a flat table of keys, for error messages and the key reference."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.schema import Agent, DataSource, Environment, Lora, Reward
from nemo_rl_mg.errors import nearest

JsonSchema = dict[str, Any]

TYPE_WORDS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "true or false",
    "null": "null",
    "object": "a mapping",
}
INNER_SECTIONS = {section.__name__: section for section in (Agent, Environment, Lora, Reward)}
ANY_SOURCE = "data.sources.NAME"
BOUND_SIGNS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


@dataclass(frozen=True)
class Key:
    allowed: str
    default: str
    meaning: str


@cache
def keys() -> dict[str, Key]:
    """By dotted name, such as train.steps. A section is no key, but `reward` is one."""
    table = {}
    for name, field in _fields().items():
        default = json.dumps(field["default"]) if "default" in field else ""
        table[name] = Key(_allowed(field), default, field["description"])
    return table


def _fields() -> dict[str, JsonSchema]:
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    fields = {}
    for name, field in schema["properties"].items():
        if "$ref" not in field:
            fields[name] = field
            continue
        section = definitions[_class_name(field)]
        for key, key_field in section["properties"].items():
            fields[f"{name}.{key}"] = key_field
            # Two keys have keys of their own.
            if key == "lora":
                for lora_key, lora_field in definitions["Lora"]["properties"].items():
                    fields[f"{name}.lora.{lora_key}"] = lora_field
            if key == "sources":
                for source_key, source_field in definitions["DataSource"]["properties"].items():
                    fields[f"{ANY_SOURCE}.{source_key}"] = source_field
    return fields


def _class_name(field: JsonSchema) -> str:
    """Lora for {"$ref": "#/$defs/Lora"}"""
    return str(field["$ref"].rpartition("/")[2])


def _allowed(field: JsonSchema) -> str:
    """In words, such as "a whole number >= 1 or null"."""
    if "anyOf" in field:
        return " or ".join(_allowed(option) for option in field["anyOf"])
    if "$ref" in field:
        section = INNER_SECTIONS[_class_name(field)]
        return f"a mapping of {', '.join(section.model_fields)}"
    if "pattern" in field:
        return f"text that starts with {field['pattern'].lstrip('^')}"
    if "enum" in field:
        return " or ".join(str(choice) for choice in field["enum"])
    if "const" in field:
        return str(field["const"])
    if field["type"] == "array":
        return f"a list, each {_allowed(field['items'])}"
    kind = TYPE_WORDS[field["type"]]
    bounds = [f"{sign} {field[bound]}" for bound, sign in BOUND_SIGNS.items() if bound in field]
    if bounds:
        return f"{kind} {' and '.join(bounds)}"
    return kind


def explain(error: ValidationError, values: dict[str, Any]) -> list[str]:
    """One sentence for each wrong key. Pydantic has a problem for each member of a union, and the first is taken."""
    sentences: dict[str, str] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key = _key_at(path)
        if key == "data.sources" and len(path) > 3:
            key = ".".join(path[:4])
            if key not in sentences or problem["type"] == "extra_forbidden":
                sentences[key] = _sentence_of_source(problem, path)
        elif problem["type"] == "extra_forbidden" and key == "reward":
            # This says more than the earlier problems of `reward`, which are that it is not text.
            sentences[key] = f"{path[-1]} is not a key of a reward.{nearest(path[-1], Reward.model_fields)}"
        elif key not in sentences:
            sentences[key] = _sentence(problem, key, values)
    return list(sentences.values())


def _key_at(path: list[str]) -> str:
    """Pydantic's path goes on into a union's members: model.lora.alpha.float is the key model.lora.alpha."""
    if path and path[0] in keys():
        return path[0]
    is_in_lora = len(path) > 1 and path[1] == "lora"
    depth = 3 if is_in_lora else 2
    return ".".join(path[:depth])


def _sentence(problem: ErrorDetails, key: str, values: dict[str, Any]) -> str:
    if not problem["loc"] or problem["type"] == "value_error":  # from our own validators
        return problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return f"{key} is not a key.{_suggestion(key)}"
    if problem["type"] == "missing" and key.startswith("model"):
        return "model.name is required."
    if key in keys():
        given = values
        for part in key.split("."):
            given = given[part]
        return f"{key} must be {keys()[key].allowed}, not {_shown(given)}."
    return f"{key} is a section, not a value. Its keys are {', '.join(_keys_in(key))}."


def _sentence_of_source(problem: ErrorDetails, path: list[str]) -> str:
    """`path` is like data, sources, web, agent, max_calls."""
    key = ".".join(path[:4])
    if problem["type"] == "extra_forbidden":
        if len(path) == 4:
            return f"{key} is not a key.{nearest(path[3], DataSource.model_fields)}"
        section = INNER_SECTIONS[path[3].capitalize()]
        return f"{path[-1]} is not a key of {key}.{nearest(path[-1], section.model_fields)}"
    known_as = f"{ANY_SOURCE}.{path[3]}"
    if path[3] in ("agent", "environment") and len(path) > 4:
        key = ".".join(path[:5])
        known_as = ".".join(path[3:5])
    return f"{key} must be {keys()[known_as].allowed}, not {_shown(problem['input'])}."


def _shown(value: object) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:200]


def _keys_in(section: str) -> list[str]:
    return [key for key in keys() if key.startswith(f"{section}.")]


def _suggestion(wrong: str) -> str:
    section, _, name = wrong.rpartition(".")
    in_other_sections = [key for key in keys() if key.rpartition(".")[2] == name and ANY_SOURCE not in key]
    if in_other_sections:
        return f" Did you mean {' or '.join(in_other_sections)}?"
    if not section:
        return nearest(wrong, [*Recipe.model_fields, "defaults", *keys()])
    return nearest(wrong, _keys_in(section))


def reference_page() -> str:
    lines = ["# Recipe keys", "", "`tools/write-docs` generates this page from the schema."]
    previous_section = None
    for name, key in keys().items():
        section = name.partition(".")[0]
        if section != previous_section:
            lines += ["", f"## {section}", "", "| Key | Default | Allowed | Meaning |", "|---|---|---|---|"]
            previous_section = section
        default = f"`{key.default}`".replace('"', "") if key.default else "required"
        lines.append(f"| `{name}` | {default} | {key.allowed} | {key.meaning} |")
    return "\n".join(lines) + "\n"
