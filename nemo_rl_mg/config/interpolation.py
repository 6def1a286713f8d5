"""Fills in `${train.steps}` and the like, by OmegaConf's rules, but within limits.

OmegaConf works a value out anew for each reference to it, so 30 values that each name the one before twice take all of
a machine's memory. Here each value with an interpolation is swapped for a call of a resolver. That has OmegaConf work
the value out once, and counts its size each time that it is used.
"""

import re
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from nemo_rl_mg.config.prose import PROSE_KEYS
from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.yaml_text import MOST_CHARACTERS
from nemo_rl_mg.errors import InputError

MOST_INTERPOLATIONS = 1000
MOST_IN_ONE_VALUE = 50
LONGEST_CHAIN = 20
CHARACTERS_PER_VALUE = 20  # what an item of a list or a mapping counts as, besides its text

# OmegaConf's rule: before `${`, each two backslashes stand for one, and an odd one out makes the `${` text.
OPENING = re.compile(r"(?<!\\)(\\*+)\$\{")
MISSING = re.compile(r"\\*\?\?\?")  # its mark for a value that must be overridden, which a backslash escapes too
# What follows `${`: a name such as `train`, `oc.env` or `..steps`, and the character after it.
REFERENCE = re.compile(r"\s*+(?P<dots>\.*+)(?P<name>[A-Za-z_][\w.-]*+)\s*+(?P<next>[:}\[$])")
LIKE_A_KEY = re.compile(r"[a-z_]{3,}\.[a-z_]")
AS_TEXT = "For the text ${, write \\${."

KeyPath = tuple[Any, ...]  # of keys and of indices in lists


def interpolate(values: dict[str, Any]) -> Any:
    return _Interpolator().fill(values)


def escape(values: Any) -> Any:
    """What `interpolate` turns back into these values."""
    if isinstance(values, dict):
        return {key: escape(value) for key, value in values.items()}
    if isinstance(values, list):
        return [escape(value) for value in values]
    if not isinstance(values, str):
        return values
    if MISSING.fullmatch(values):
        return "\\" + values
    return OPENING.sub(_escaped, values)


class _Interpolator:
    def __init__(self) -> None:
        self._resolver = f"nemo_rl_mg.value{id(self)}"  # resolvers are the whole process's
        self._texts: list[tuple[KeyPath, str]] = []  # by the number that their call has as its argument
        self._results: dict[int, tuple[Any, int]] = {}  # each with its size
        self._chain: list[int] = []  # those that are being worked out
        self._interpolations = 0
        self._characters = 0
        self._error: InputError | None = None  # the first, which OmegaConf would wrap once for each link of a chain

    def fill(self, values: dict[str, Any]) -> Any:
        OmegaConf.register_resolver(self._resolver, self._resolve, annotation_validation="off")
        try:
            config = OmegaConf.create(self._with_calls(values, ()))
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise self._error or InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise InputError("its values nest too deep.") from None
        finally:
            OmegaConf.clear_resolver(self._resolver)

    def _with_calls(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: self._with_calls(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._with_calls(inner, (*path, index)) for index, inner in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value

        is_prose = ".".join(map(str, path[:2])) in PROSE_KEYS
        text = OPENING.sub(_escaped_unless_meant, value) if is_prose else value
        count = sum(not _is_escaped(opening) for opening in OPENING.finditer(text))
        self._interpolations += count
        if count > MOST_IN_ONE_VALUE or self._interpolations > MOST_INTERPOLATIONS:
            raise InputError(
                f"{_name(path)}: a value may have at most {MOST_IN_ONE_VALUE} interpolations, "
                f"and a recipe {MOST_INTERPOLATIONS:,}."
            )
        number = len(self._texts)
        self._texts.append((path, text))
        if count == 0:  # OmegaConf's parser is slow over a long text
            plain = OPENING.sub(lambda opening: opening[1][: len(opening[1]) // 2] + "${", text)
            self._results[number] = (plain, 0)
        return self._call(number)

    def _call(self, number: int) -> str:
        return f"${{{self._resolver}:{number}}}"

    def _resolve(self, number: int, *, _parent_: Any) -> Any:
        """OmegaConf calls it, with the list or the mapping that holds the value."""
        path, _ = self._texts[number]
        try:
            if number not in self._results:
                self._results[number] = self._work_out(number, _parent_)
            value, size = self._results[number]
            self._characters += size
            if self._characters > MOST_CHARACTERS:
                raise InputError(f"{_name(path)}: interpolations may add at most {MOST_CHARACTERS:,} characters.")
        except InputError as error:
            self._error = self._error or error
            raise
        return value

    def _work_out(self, number: int, parent: Any) -> tuple[Any, int]:
        path, text = self._texts[number]
        if number in self._chain:
            raise InputError(f"{_name(path)} refers to itself.")
        if len(self._chain) == LONGEST_CHAIN:
            raise InputError(f"{_name(path)}: a chain of interpolations may have at most {LONGEST_CHAIN} links.")
        self._chain.append(number)
        try:
            parent[path[-1]] = text  # in its own place, which a relative key such as ${.steps} starts from
            value = parent[path[-1]]
            parent[path[-1]] = self._call(number)
            is_container = isinstance(value, DictConfig | ListConfig)
            return value, _size(OmegaConf.to_container(value, resolve=True) if is_container else value)
        except OmegaConfBaseException as error:
            reason = "it has a ${ that is no interpolation" if type(error) is GrammarParseError else error
            raise InputError(f"{_name(path)}: {str(reason).splitlines()[0]:.200}. {AS_TEXT}") from None
        finally:
            self._chain.pop()


def _is_escaped(opening: re.Match[str]) -> bool:
    return len(opening[1]) % 2 == 1


def _escaped(opening: re.Match[str]) -> str:
    return 2 * opening[1] + "\\${"


def _escaped_unless_meant(opening: re.Match[str]) -> str:
    """In prose, ${x}$ and ${prompt}$ are LaTeX. Only a key, a misspelt one or a resolver is meant to be filled in."""
    if _is_escaped(opening):
        return opening[0]
    reference = REFERENCE.match(opening.string, opening.end())
    if reference is None:
        return _escaped(opening)
    name = reference["name"]
    if reference["next"] == ":":
        is_meant = OmegaConf.has_resolver(name)
    else:
        is_meant = bool(reference["dots"] or name in Recipe.model_fields or LIKE_A_KEY.match(name))
    return opening[0] if is_meant else _escaped(opening)


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    if isinstance(value, list):
        return sum(CHARACTERS_PER_VALUE + _size(inner) for inner in value)
    return len(value) if isinstance(value, str) else 1


def _name(path: KeyPath) -> str:
    return ".".join(map(str, path))
