"""Settings as a flat mapping of dotted keys: from YAML or an override, and with interpolations filled in."""

import math
import re
from collections.abc import Callable
from typing import Any

import yaml

from nemo_rl_mg.commands.convert.unknowns import mark_in, unknown
from nemo_rl_mg.errors import InputError

Values = dict[str, Any]

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\Z")
OVERRIDE = re.compile(r"(?:[+]{0,2}([A-Za-z_][\w./@-]*)=(.*)|~([\w.]+)(?:=.*)?)", re.DOTALL)
RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": max,
}
MOST_KEYS, LONGEST_KEY, LONGEST_OVERRIDE = 2_000, 250, 20_000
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
    waiting = [parsed]
    for value in waiting:
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
        if not isinstance(value, dict | list | str | float | int | None):
            raise InputError(f"a setting can't be of type {type(value).__name__}.")
        if isinstance(value, str) and "\0" in value:
            raise InputError("a setting has a null character in it.")
        if len(waiting) > MOST_VALUES:
            raise InputError(f"it holds more than {MOST_VALUES:,} values.")
    return parsed


def as_number(value: Any) -> Any:
    """Text that is a number, as that number. Anything else as it is."""
    if not (isinstance(value, str) and len(value) < 30 and NUMBER.match(value)):
        return value
    return (float if re.search("[.eE]", value) else int)(value.replace("_", ""))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e18 and math.isfinite(value)


def flatten(value: Any, key: str = "") -> Values:
    if len(key) > LONGEST_KEY:
        raise InputError(f"the key {key[:40]!r}... has more than {LONGEST_KEY} characters.")
    if not isinstance(value, dict) or (key and not value):
        return {key: value}
    inner = (flatten(each, f"{key}.{name}" if key else str(name)) for name, each in value.items())
    return {name: leaf for leaves in inner for name, leaf in leaves.items()}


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
    """Mappings merge, and anything else replaces."""
    sections = {key[: dot.start()] for key in changes for dot in re.finditer(r"\.", key)}
    replaced = tuple(f"{key}." for key, value in changes.items() if value != {})
    return {key: value for key, value in base.items() if key not in sections and not key.startswith(replaced)} | changes


def with_overrides(values: Values, overrides: list[str]) -> Values:
    """In Hydra's syntax: `+` and `++` add a key, and `~` takes one away."""
    if len(overrides) > MOST_KEYS or any(len(override) > LONGEST_OVERRIDE for override in overrides):
        raise InputError(f"there may be {MOST_KEYS:,} overrides, each of at most {LONGEST_OVERRIDE:,} characters.")
    for override in overrides:
        if not (found := OVERRIDE.fullmatch(override)):
            raise InputError(f"an override is key=value, not {override!r:.100}.")
        key = found[1] or found[3]
        values = merge(values, flatten(_parse_value(key, found[2]), key) if found[1] else {key: None})
        if found[3]:
            del values[key]
    return values


def _parse_value(key: str, text: str) -> Any:
    text = text.strip()
    if mark := mark_in(text):
        return mark
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith(("[", "{")):
        text = re.sub(r"""("[^"]*"|'[^']*')|([^\s,\[\]{}:]*\$\{[^\s,\]]*\}[^\s,\]}]*)|([{,] *\w+:)""", _as_yaml, text)
        try:
            return parse_yaml(text)
        except InputError as error:
            raise InputError(f"{key} is not a valid list or mapping: {text!r:.100}.") from error
    return {"true": True, "false": False, "null": None, "none": None}.get(text.lower(), as_number(text))


def _as_yaml(found: re.Match[str]) -> str:
    """Unlike Hydra, YAML needs quotes around an interpolation, and a space after a colon."""
    return found[1] or (f"'{found[2]}'" if found[2] else f"{found[3]} ")


class Interpolator:
    """Not OmegaConf's, whose resolvers are the whole process's and can read its environment."""

    def __init__(self, values: Values) -> None:
        self._values, self._work = values, 0

    def value(self, key: str, callers: tuple[str, ...] = ()) -> Any:
        if key in callers:
            raise InputError(f"settings refer to each other in a circle: {' -> '.join((*callers, key))}.")
        if key not in self._values and not under(self._values, key):
            return unknown(f"${{{key}}}")
        if key in self._values:
            return self._fill(self._values[key], (*callers, key))
        return nest({name: self.value(f"{key}.{name}", (*callers, key)) for name in under(self._values, key)})

    def _fill(self, value: Any, keys: tuple[str, ...]) -> Any:
        self._work += 10 + (len(value) if isinstance(value, str) else 0)
        if self._work > MOST_VALUES:
            raise InputError(f"{keys[0]}: the settings grow too large.")
        if isinstance(value, list):
            return [self._fill(each, keys) for each in value]
        if isinstance(value, dict):
            return {name: self._fill(each, keys) for name, each in value.items()}
        if not isinstance(value, str):
            return value
        levels: list[list[Any]] = [[]]  # the pieces of the text, and of each interpolation that is open
        for piece in filter(None, re.split(r"((?<!\\)\\*\$\{|\})", value)):
            if piece.endswith("${"):
                slashes, is_escaped = divmod(len(piece) - 2, 2)
                levels[-1] += filter(None, ["\\" * slashes + "${" * is_escaped])
                levels += [] if is_escaped else [[]]
            elif piece == "}" and len(levels) > 1:
                result = self._evaluate("".join(map(str, levels.pop())).strip(), keys)
                levels[-1].append(result)
            else:
                levels[-1].append(piece)
        if len(levels) > 1:
            return unknown(value)
        return levels[0][0] if len(levels[0]) == 1 else "".join(map(str, levels[0]))

    def _evaluate(self, text: str, keys: tuple[str, ...]) -> Any:
        name, colon, rest = text.partition(":")
        if not colon:
            dots = len(name) - len(name.lstrip("."))
            return mark_in(name) or self.value(".".join([*keys[-1].split(".")[:-dots], name[dots:]]), keys)
        numbers = [as_number(argument.strip()) for argument in rest.split(",")]
        if name in RESOLVERS and len(numbers) == 2 and all(map(is_number, numbers)) and (numbers[1] or name != "div"):
            return RESOLVERS[name](*numbers)
        return mark_in(text) or unknown(f"${{{text}}}")
