"""The schema as a flat table of keys, for error messages and the key reference."""

import json
from dataclasses import dataclass
from functools import cache, reduce
from operator import getitem
from typing import Any

from pydantic import ValidationError

from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.schema import Lora, Reward
from nemo_rl_mg.errors import nearest


@dataclass(frozen=True)
class Key:
    allowed: str
    default: str
    meaning: str


@cache
def keys() -> dict[str, Key]:
    schema = Recipe.model_json_schema()
    fields: dict[str, Any] = {}
    for name, field in schema["properties"].items():
        if "$ref" in field:
            for key, value in schema["$defs"][field["$ref"].rpartition("/")[2]]["properties"].items():
                inner = schema["$defs"]["Lora"]["properties"] if key == "lora" else {}
                fields |= {f"{name}.{key}": value} | {f"{name}.{key}.{part}": one for part, one in inner.items()}
        else:
            fields[name] = field
    return {
        name: Key(_allowed(field), json.dumps(field["default"]) if "default" in field else "", field["description"])
        for name, field in fields.items()
    }


def _allowed(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(map(_allowed, field["anyOf"]))
    if "$ref" in field:
        return f"a mapping of {', '.join((Lora if field['$ref'].endswith('Lora') else Reward).model_fields)}"
    if "pattern" in field:
        return f"text that starts with {field['pattern'].lstrip('^')}"
    if "enum" in field or "const" in field:
        return " or ".join(map(str, field.get("enum") or [field["const"]]))
    if field["type"] == "array":
        return f"a list, each {_allowed(field['items'])}"
    kinds = {"integer": "a whole number", "number": "a number", "string": "text", "boolean": "true or false"}
    bounds = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
    limits = " and ".join(f"{sign} {field[bound]}" for bound, sign in bounds.items() if bound in field)
    return f"{(kinds | {'null': 'null', 'object': 'a mapping'})[field['type']]} {limits}".strip()


def explain(error: ValidationError, values: dict[str, Any]) -> list[str]:
    """One sentence for each wrong key."""
    problems: dict[str, str] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key = path[0] if path and path[0] in keys() else ".".join(path[: 3 if path[1:2] == ["lora"] else 2])
        if not path or problem["type"] == "value_error":
            text = problem["msg"].removeprefix("Value error, ")
        elif problem["type"] == "extra_forbidden" and key == "reward":
            text = problems[key] = f"{path[-1]} is not a key of a reward.{nearest(path[-1], Reward.model_fields)}"
        elif problem["type"] in ("extra_forbidden", "invalid_key"):
            text = f"{key} is not a key.{_suggestion(key)}"
        elif problem["type"] == "missing" and key.startswith("model"):
            text = "model.name is required."
        elif key in keys():
            given = reduce(getitem, key.split("."), values)
            text = f"{key} must be {keys()[key].allowed}, not {json.dumps(given, default=str)}."
        else:
            inside = ", ".join(name for name in keys() if name.startswith(f"{key}."))
            text = f"{key} is a section, not a value. Its keys are {inside}."
        problems.setdefault(key, text)
    return list(problems.values())


def _suggestion(wrong: str) -> str:
    section, _, name = wrong.rpartition(".")
    misplaced = [key for key in keys() if key.rpartition(".")[2] == name]
    if misplaced:
        return f" Did you mean {' or '.join(misplaced)}?"
    if not section:
        return nearest(wrong, [*Recipe.model_fields, "defaults", *keys()])
    return nearest(wrong, [key for key in keys() if key.startswith(f"{section}.")])


def reference_page() -> str:
    lines = ["# Recipe keys", "", "`tools/write-docs` generates this page from the schema."]
    section = None
    for name, key in keys().items():
        if section != name.partition(".")[0]:
            section = name.partition(".")[0]
            lines += ["", f"## {section}", "", "| Key | Default | Allowed | Meaning |", "|---|---|---|---|"]
        default = f"`{key.default}`".replace('"', "") if key.default else "required"
        lines.append(f"| `{name}` | {default} | {key.allowed} | {key.meaning} |")
    return "\n".join(lines) + "\n"
