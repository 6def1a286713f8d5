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

from nemo_rl_mg.config.keys import explain, keys
from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.roles import check_roles
from nemo_rl_mg.config.section import merged
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.errors import InputError, nearest

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Values = dict[str, Any]

# Keys that may name a file: looked for in the current directory, then beside the recipe that names them.
CODE_KEYS = ("reward", "reward.function", "environment.name", "algorithm.advantage", "algorithm.loss")
PATH_KEYS = ("model.name", "critic.model.name", "teacher.model.name", "data.train", "data.validation", *CODE_KEYS)


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # wheel or checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: RecipeSource, overrides: Iterable[str] = ()) -> Recipe:
    """Check a recipe: a file, a bundled recipe's name or a mapping. `overrides` are `key=value` strings."""
    if isinstance(recipe, Recipe):
        label, values = "The recipe", _escaped(recipe.model_dump())
    elif isinstance(recipe, Mapping):
        label, values = "The recipe", _inherit(dict(recipe), Path(), ())
    else:
        path = _find(os.fspath(recipe), Path())
        label, values = os.fspath(recipe), _merge({"output": {"dir": f"runs/{path.stem}"}}, _read(path, ()))
    for override in overrides:
        values = _merge(values, _parse_override(override))
    try:
        plain: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
        checked = Recipe.model_validate(_anchor_paths(plain, Path()))
        problems = check_passed_through(checked)
        check_roles(checked)
    except InputError as error:
        problems = [str(error)]
    except OmegaConfBaseException as error:
        problems = [f"{error.full_key}: {str(error).splitlines()[0]}"]
    except ValidationError as error:
        problems = explain(error, plain)
    if problems:
        raise InputError(f"{label}: " + "\n  ".join(problems))
    return checked.replace(output=checked.output.replace(dir=str(Path(checked.output.dir).expanduser().absolute())))


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads as the same recipe, from any directory."""
    return OmegaConf.to_yaml(OmegaConf.create(_escaped(recipe.model_dump())))


def _find(name: str, folder: Path) -> Path:
    path, bundled = folder / Path(name).expanduser(), bundled_recipes()
    if path.is_file():
        return path.resolve()
    if name in bundled:
        return bundled[name]
    raise InputError(f"There is no recipe file {path}, and no bundled recipe of that name.{nearest(name, bundled)}")


def _read(path: Path, inheritors: tuple[Path, ...]) -> Values:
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
    defaults = values.pop("defaults", None) or []
    inherited: Values = {}
    for name in defaults if isinstance(defaults, list) else [defaults]:
        inherited = _merge(inherited, _read(_find(str(name), folder), inheritors))
    return _merge(inherited, _anchor_paths(values, folder))


def _merge(base: Values, changes: Values) -> Values:
    """A bare `section:` changes nothing."""
    sections = Recipe.model_fields.keys() - keys()
    return merged(base, {key: value for key, value in changes.items() if value is not None or key not in sections})


def _parse_override(override: str) -> Values:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"An override is key=value, not {override!r}.")
    allowed = keys()[key].allowed if key in keys() else ""
    value: Any = text
    # Text stays text, whatever YAML would make of a colon or a hash in it.
    if not allowed.startswith("text") or text == "null" or ("list" in allowed and text.startswith("[")):
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"The value of the override {override!r} is not valid YAML.") from error
        value = parsed["value"]
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _anchor_paths(values: Any, folder: Path, key: str = "") -> Any:
    """Make each path absolute, if it exists. Not with pathlib, which raises on an unknown user or a long name."""
    if isinstance(values, dict):
        return {name: _anchor_paths(value, folder, f"{key}.{name}".lstrip(".")) for name, value in values.items()}
    if key in PATH_KEYS and isinstance(values, list):
        return [_anchor_paths(value, folder, key) for value in values]
    if key in PATH_KEYS and isinstance(values, str) and (key not in CODE_KEYS or ":" in values):
        file = values.rpartition(":")[0] if key in CODE_KEYS else values
        for base in (Path(), folder):
            path = base / os.path.expanduser(file)  # noqa: PTH111
            if file and (os.path.exists(path) or glob.glob(str(path), recursive=True)):  # noqa: PTH110, PTH207
                return str(path.absolute()) + values.removeprefix(file)
    return values


def _escaped(values: Any) -> Any:
    """Keep a `${` in resolved text from being read as an interpolation."""
    if isinstance(values, dict):
        return {key: _escaped(value) for key, value in values.items()}
    if isinstance(values, list):
        return [_escaped(value) for value in values]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", values) if isinstance(values, str) else values
