"""Settings as a flat mapping of dotted keys: from YAML, or from overrides."""

import math
import re
from typing import Any

import yaml

from nemo_rl_mg.commands.convert.unknowns import mark_in
from nemo_rl_mg.errors import InputError

Values = dict[str, Any]

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\Z")
OVERRIDE = re.compile(r"[+]{0,2}(?P<key>[A-Za-z_][\w./@-]*)=(?P<value>.*)|~(?P<removed>[\w.]+)(?:=.*)?", re.DOTALL)
# Within an override's list or mapping.
HYDRA_TOKEN = re.compile(
    r"""(?P<string>"[^"]*"|'[^']*')"""
    r"|(?P<interpolation>[^\s,\[\]{}:]*\$\{[^\s,\]]*\}[^\s,\]}]*)"
    r"|(?P<key>[{,] *\w+:)"
)
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
MOST_KEYS = 2_000
LONGEST_KEY = 250
LONGEST_OVERRIDE = 20_000
MOST_VALUES = 200_000  # a few aliases or interpolations can stand for billions


class _Loader(yaml.SafeLoader):
    """`1e-8` is a number, and a date is text."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MOST_KEYS:  # `<<` keeps every repeat
            raise InputError(f"a mapping has more than {MOST_KEYS:,} keys.")


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+\Z"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str) -> Any:
    try:
        parsed = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, KeyError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"it is not valid YAML: {reason}") from error
    _check_values(parsed)
    return parsed


def _check_values(parsed: object) -> None:
    values = [parsed]
    for value in values:  # the list grows meanwhile
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif not isinstance(value, str | float | int | None):
            raise InputError(f"a setting can't be of type {type(value).__name__}.")
        if isinstance(value, str) and "\0" in value:
            raise InputError("a setting has a null character in it.")
        if len(values) > MOST_VALUES:
            raise InputError(f"it holds more than {MOST_VALUES:,} values.")


def as_number(value: Any) -> Any:
    """Text that is a number, as that number. Anything else as it is."""
    if not (isinstance(value, str) and len(value) < 30 and NUMBER.match(value)):
        return value
    digits = value.replace("_", "")
    return float(digits) if re.search("[.eE]", digits) else int(digits)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e18 and math.isfinite(value)


def flatten(value: object, key: str = "") -> Values:
    """`{a: {b: 1}}` gives `{a.b: 1}`. An empty mapping stays, as a value."""
    if len(key) > LONGEST_KEY:
        raise InputError(f"the key {key[:40]!r}... has more than {LONGEST_KEY} characters.")
    if not isinstance(value, dict) or (key and not value):
        return {key: value}
    flat: Values = {}
    for name, inner in value.items():
        inner_key = f"{key}.{name}" if key else str(name)
        flat.update(flatten(inner, inner_key))
    return flat


def nest(values: Values) -> Values:
    nested: Values = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        inner = nested
        for section in sections:
            if not isinstance(inner.get(section), dict):
                inner[section] = {}
            inner = inner[section]
        inner[name] = value
    return nested


def under(values: Values, section: str) -> Values:
    return {key.removeprefix(f"{section}."): value for key, value in values.items() if key.startswith(f"{section}.")}


def merge(base: Values, changes: Values) -> Values:
    """Mappings merge, and anything else replaces: a change to `a.b` takes away both a value at `a` and `a.b.c`."""
    sections: set[str] = set()
    for key in changes:
        sections.update(key[: dot.start()] for dot in re.finditer(r"\.", key))
    replaced = tuple(f"{key}." for key, value in changes.items() if value != {})
    kept = {key: value for key, value in base.items() if key not in sections and not key.startswith(replaced)}
    return kept | changes


def with_overrides(values: Values, overrides: list[str]) -> Values:
    """In Hydra's syntax: `+` and `++` add a key, and `~` takes one away."""
    if len(overrides) > MOST_KEYS or any(len(override) > LONGEST_OVERRIDE for override in overrides):
        raise InputError(f"there may be {MOST_KEYS:,} overrides, each of at most {LONGEST_OVERRIDE:,} characters.")
    for override in overrides:
        found = OVERRIDE.fullmatch(override)
        if not found:
            raise InputError(f"an override is key=value, not {override!r:.100}.")
        if found["removed"]:
            values = merge(values, {found["removed"]: None})  # which takes away the keys below it
            del values[found["removed"]]
        else:
            value = _parse_value(found["key"], found["value"])
            values = merge(values, flatten(value, found["key"]))
    return values


def _parse_value(key: str, text: str) -> object:
    text = text.strip()
    if mark := mark_in(text):
        return mark
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith(("[", "{")):
        text = HYDRA_TOKEN.sub(_as_yaml, text)
        try:
            return parse_yaml(text)
        except InputError as error:
            raise InputError(f"{key} is not a valid list or mapping: {text!r:.100}.") from error
    return CONSTANTS.get(text.lower(), as_number(text))


def _as_yaml(token: re.Match[str]) -> str:
    """Unlike Hydra, YAML needs quotes around an interpolation, and a space after a colon."""
    if token["interpolation"]:
        return f"'{token[0]}'"
    if token["key"]:
        return f"{token[0]} "
    return token[0]
