"""Reading recipes, with `defaults:`, overrides and interpolation, and writing them back."""

import glob
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from nemo_rl_mg.config.keys import ANY_SOURCE, explain, keys
from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.roles import check_roles
from nemo_rl_mg.config.section import merged
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.errors import InputError, nearest

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Values = dict[str, Any]

# Keys that may name a file: looked for in the current directory, then beside the recipe that names them.
CODE_KEYS = ("reward", "reward.function", "environment.name", "agent.name", "algorithm.advantage", "algorithm.loss")
PATH_KEYS = ("model.name", "critic.model.name", "teacher.model.name", "data.train", "data.validation", *CODE_KEYS)
PATH_KEYS += ("train.start_from", "train.from_rollouts")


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
        values = _escape_interpolations(recipe.model_dump())
    elif isinstance(recipe, Mapping):
        label = "The recipe"
        values = _inherit(dict(recipe), Path(), inheritors=())
    else:
        label = os.fspath(recipe)
        path = _find(label, Path())
        default_output = {"output": {"dir": f"runs/{path.stem}"}}
        values = _merge(default_output, _read(path, inheritors=()))
    for override in overrides:
        values = _merge(values, _parse_override(override))

    checked = _check(values, label)
    output_dir = Path(checked.output.dir).expanduser().absolute()
    return checked.replace(output=checked.output.replace(dir=str(output_dir)))


def _check(values: Values, label: str) -> Recipe:
    """`label` names the recipe in messages."""
    try:
        # Only after all the merging, so that an interpolation follows an override.
        interpolated: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
        recipe = Recipe.model_validate(_anchor_paths(interpolated, Path()))
        problems = check_passed_through(recipe)
        check_roles(recipe)
    except InputError as error:
        problems = [str(error)]
    except OmegaConfBaseException as error:
        problems = [f"{error.full_key}: {str(error).splitlines()[0]}"]
    except ValidationError as error:
        problems = explain(error, interpolated)
    if problems:
        raise InputError(f"{label}: " + "\n  ".join(problems))
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads as the same recipe, from any directory."""
    values = _escape_interpolations(recipe.model_dump())
    return OmegaConf.to_yaml(OmegaConf.create(values))


def _find(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    bundled = bundled_recipes()
    if name in bundled:
        return bundled[name]
    raise InputError(f"There is no recipe file {path}, and no bundled recipe of that name.{nearest(name, bundled)}")


def _read(path: Path, inheritors: tuple[Path, ...]) -> Values:
    """`inheritors` are the files whose `defaults` have led here."""
    if path in inheritors:
        raise InputError(f"Recipes inherit in a circle: {' -> '.join(map(str, (*inheritors, path)))}.")
    try:
        # As bytes, so that YAML's own reader takes a byte-order mark or UTF-16.
        values: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(path.read_bytes())))
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise InputError(f"{path} can't be read as a recipe: {reason}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, not a list.")
    return _inherit(values, path.parent, (*inheritors, path))


def _inherit(values: Values, folder: Path, inheritors: tuple[Path, ...]) -> Values:
    """Later `defaults` win over earlier ones, and the recipe's own values over them all."""
    defaults = values.pop("defaults", None) or []
    if not isinstance(defaults, list):
        defaults = [defaults]
    inherited: Values = {}
    for name in defaults:
        parent = _read(_find(str(name), folder), inheritors)
        inherited = _merge(inherited, parent)
    # Before the merge, after which nothing says which file named a path.
    return _merge(inherited, _anchor_paths(values, folder))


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
    value: Any = text
    if not _stays_text(key, text):
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"The value of the override {override!r} is not valid YAML.") from error
        value = parsed["value"]
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _stays_text(key: str, text: str) -> bool:
    """For a key that takes text it does, whatever YAML would make of a colon or a hash in it."""
    if key not in keys():
        return False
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
    if not name:
        return name
    for base in (Path(), folder):
        path = base / os.path.expanduser(name)  # noqa: PTH111
        if os.path.exists(path) or glob.glob(str(path), recursive=True):  # noqa: PTH110, PTH207
            return str(path.absolute())
    return name


def _escape_interpolations(values: Any) -> Any:
    """Keep a `${` in resolved text from being read as an interpolation."""
    if isinstance(values, dict):
        return {key: _escape_interpolations(value) for key, value in values.items()}
    if isinstance(values, list):
        return [_escape_interpolations(value) for value in values]
    if isinstance(values, str):
        # OmegaConf's rule: one backslash escapes the `${`, and those that were already before it are doubled.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", values)
    return values
