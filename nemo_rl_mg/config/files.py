"""Reading recipes, with `defaults:`, overrides and interpolation, and writing them back."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from pydantic import ValidationError

from nemo_rl_mg.config.interpolation import escape, interpolate
from nemo_rl_mg.config.keys import ANY_SOURCE, explain, keys
from nemo_rl_mg.config.prose import QUOTING, check_backslashes
from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.roles import check_roles
from nemo_rl_mg.config.section import merged
from nemo_rl_mg.config.template_file import is_jinja, template_text
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.config.yaml_text import DEEPEST, MOST_CHARACTERS, YamlReader
from nemo_rl_mg.errors import InputError, nearest

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Values = dict[str, Any]

# Keys that may name a file: looked for in the current directory, then beside the recipe that names them.
CODE_KEYS = ("reward", "reward.function", "environment.name", "agent.name", "algorithm.advantage", "algorithm.loss")
MODEL_KEYS = tuple(f"{role}model.{key}" for role in ("", "critic.", "teacher.") for key in ("name", "tokenizer"))
RUN_KEYS = ("train.start_from", "train.from_rollouts")
PATH_KEYS = (*MODEL_KEYS, "data.train", "data.validation", "data.chat_template", *CODE_KEYS, *RUN_KEYS)

MOST_FILES = 100  # that one recipe's `defaults` lead to, counting a file each time
LARGEST_FILE_BYTES = 4 * MOST_CHARACTERS


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes"  # in a wheel
    if not folder.is_dir():
        folder = package.parent / "recipes"  # in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: RecipeSource, overrides: Iterable[str] = ()) -> Recipe:
    """Check a recipe: a file, a bundled recipe's name or a mapping. `overrides` are `key=value` strings."""
    if isinstance(recipe, Recipe):
        label = "The recipe"
        values = escape(recipe.model_dump())
    elif isinstance(recipe, Mapping):
        label = "The recipe"
        values = _Files().inherit(dict(recipe), Path(), inheritors=())
    else:
        label = os.fspath(recipe)
        path = _find(label, Path())
        default_output = {"output": {"dir": f"runs/{path.stem}"}}
        values = _merge(default_output, _Files().read(path, inheritors=()))
    for override in overrides:
        values = _merge(values, _parse_override(override))

    checked = _check(values, label)
    output_dir = Path(checked.output.dir).expanduser().absolute()
    return checked.replace(output=checked.output.replace(dir=str(output_dir)))


def _check(values: Values, label: str) -> Recipe:
    """`label` names the recipe in messages."""
    try:
        interpolated = interpolate(values)  # only after all the merging, so that it follows an override
        recipe = Recipe.model_validate(_anchor_paths(interpolated, Path()))
        problems = check_passed_through(recipe)
        check_roles(recipe)
        check_backslashes(recipe.data)
        if isinstance(recipe.data.chat_template, str):
            # As text, so that a checkpoint has it whatever becomes of its file.
            template = template_text(recipe.data.chat_template)
            recipe = recipe.replace(data=recipe.data.replace(chat_template=template))
    except InputError as error:
        problems = [str(error)]
    except ValidationError as error:
        problems = explain(error, interpolated)
    if problems:
        raise InputError(f"{label}: " + "\n  ".join(problems))
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads as the same recipe, from any directory."""
    values = escape(recipe.model_dump())
    return OmegaConf.to_yaml(OmegaConf.create(values))


def _find(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        return path.resolve()
    bundled = bundled_recipes()
    if name in bundled:
        return bundled[name]
    raise InputError(f"There is no recipe file {path}, and no bundled recipe of that name.{nearest(name, bundled)}")


class _Files:
    """Reads a recipe and its `defaults`, which count towards the same limits."""

    def __init__(self) -> None:
        self._yaml = YamlReader()
        self._count = 0

    def read(self, path: Path, inheritors: tuple[Path, ...]) -> Values:
        """`inheritors` are the files whose `defaults` have led here."""
        if path in inheritors:
            raise InputError(f"Recipes inherit in a circle: {' -> '.join(map(str, (*inheritors, path)))}.")
        self._count += 1
        if self._count > MOST_FILES:
            raise InputError(f"{path}: a recipe's defaults may lead to at most {MOST_FILES} files, repeats included.")
        try:
            if path.stat().st_size > LARGEST_FILE_BYTES:
                raise ValueError(f"it may have at most {LARGEST_FILE_BYTES:,} bytes.")
            # As bytes, so that YAML's own reader takes a byte-order mark or UTF-16.
            values = self._yaml.read(path.read_bytes())
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{path} can't be read as a recipe: {_reason(error)}") from error
        if values is None:
            return {}
        if not isinstance(values, dict):
            kind = "a list" if isinstance(values, list) else "one value"
            raise InputError(f"{path} must hold keys and values, not {kind}.")
        return self.inherit(values, path.parent, (*inheritors, path))

    def inherit(self, values: Values, folder: Path, inheritors: tuple[Path, ...]) -> Values:
        """Later `defaults` win over earlier ones, and the recipe's own values over them all."""
        defaults = values.pop("defaults", None) or []
        if not isinstance(defaults, list):
            defaults = [defaults]
        inherited: Values = {}
        for name in defaults:
            parent = self.read(_find(str(name), folder), inheritors)
            inherited = _merge(inherited, parent)
        # Before the merge, after which nothing says which file named a path.
        return _merge(inherited, _anchor_paths(values, folder))


def _reason(error: Exception) -> str:
    reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
    if isinstance(error, yaml.reader.ReaderError):
        return f"{reason}. Save it as UTF-8."
    if isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        return f"{reason}. Indent with spaces. {QUOTING}"
    return reason


def _merge(base: Values, changes: Values) -> Values:
    """A bare `section:` changes nothing."""
    sections = Recipe.model_fields.keys() - keys()
    bare_sections = {key for key in sections if changes.get(key) is None}
    return merged(base, {key: value for key, value in changes.items() if key not in bare_sections})


def _parse_override(override: str) -> Values:
    """train.steps=3 gives {"train": {"steps": 3}}."""
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise InputError(f"An override is key=value, not {override!r}.")
    if key.count(".") >= DEEPEST:
        raise InputError(f"The override {override!r:.200} may nest at most {DEEPEST} deep.")
    value: Any = text
    if not _stays_text(key, text):
        try:
            value = YamlReader().read(text)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            reason = getattr(error, "problem", error)
            raise InputError(f"The value of the override {override!r:.200} is not valid YAML: {reason}") from error
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _stays_text(key: str, text: str) -> bool:
    """For a key that takes text it does, whatever YAML would make of a colon or a hash in it."""
    if key not in keys():
        return False
    if key == "data.chat_template":
        return text.lower() not in ("true", "false", "yes", "no", "on", "off")
    allowed = keys()[key].allowed
    is_list = "list" in allowed and text.startswith("[")
    return allowed.startswith("text") and text != "null" and not is_list


def _anchor_paths(values: Any, folder: Path, key: str = "") -> Any:
    """Make each path absolute, if it exists. `values` are those of `key`, or the whole recipe's."""
    if isinstance(values, dict):
        anchored = {}
        for name, value in values.items():
            anchored[name] = _anchor_paths(value, folder, _inner_key(key, name))
        return anchored
    if key == "agent.command" and isinstance(values, list):
        return [_anchor_argument(argument, folder) for argument in values]
    if key not in PATH_KEYS:
        return values
    if isinstance(values, list):
        return [_anchor_paths(value, folder, key) for value in values]
    if not isinstance(values, str):
        return values
    if key in CODE_KEYS:
        file, colon, function = values.rpartition(":")  # a built-in, such as math, has no file
        return _anchor_path(file, folder) + colon + function
    return _anchor_path(values, folder)


def _inner_key(key: str, name: object) -> str:
    """A data source's keys count as the recipe's own: data.sources.web.reward is reward."""
    if key == "data.sources":
        return ANY_SOURCE
    if key == ANY_SOURCE:
        return f"data.{name}" if name in ("train", "validation") else str(name)
    return f"{key}.{name}" if key else str(name)


def _anchor_argument(argument: Any, folder: Path) -> Any:
    """Only what looks like a file's name: a word such as `run` may be a subcommand, and a file by chance."""
    if not isinstance(argument, str) or not ("." in argument or "/" in argument):
        return argument
    for base in (Path(), folder):
        if os.path.isfile(base / argument):  # noqa: PTH113 (pathlib raises on a name that is too long)
            return str((base / argument).absolute())
    return argument


def _anchor_path(name: str, folder: Path) -> str:
    """Not with pathlib, which raises on an unknown user or a long name."""
    if not name or "\0" in name or is_jinja(name):
        return name
    for base in (Path(), folder):
        path = base / os.path.expanduser(name)  # noqa: PTH111
        if os.path.exists(path) or glob.glob(str(path), recursive=True):  # noqa: PTH110, PTH207
            return str(path.absolute())
    return name
