"""Reads a source, has it translated, checks the result and writes it."""

import itertools
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from nemo_rl_mg.commands.convert import nemo_rl, reading, verl
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.tables import load_table
from nemo_rl_mg.commands.convert.values import Values, nest, with_overrides
from nemo_rl_mg.config import Recipe, dump_recipe, load_recipe
from nemo_rl_mg.config.keys import explain
from nemo_rl_mg.config.schema import Model
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.errors import InputError, printable


def convert(file: Path, overrides: Iterable[str] = ()) -> str:
    """Our recipe as YAML, for a NeMo-RL recipe, a verl script or a list of verl overrides.

    `overrides` are `key=value` strings in the source's own keys.
    """
    try:
        source = _translated(file, list(overrides))
        idle = source.classify_the_rest()
        values = _changed_keys(_checked(source))
        load_recipe(values)
        return OmegaConf.to_yaml(values) + _comments(source, idle)
    except RecursionError as error:
        raise InputError(f"{file}: it nests too deeply.") from error
    except (InputError, OmegaConfBaseException) as error:
        raise InputError(f"{file}: {error}") from error


def _translated(file: Path, overrides: list[str]) -> Source:
    text = reading.read_text(file)
    if reading.is_yaml(text):
        source = Source(with_overrides(reading.nemo_settings(file), overrides), load_table("nemo_rl.yaml"))
        nemo_rl.translate(source, file)
    else:
        source = Source(with_overrides(reading.verl_settings(text), overrides), load_table("verl.yaml"))
        verl.translate(source)
    return source


def _checked(source: Source) -> Recipe:
    """What our schema objects to is refused too, under the source's name for it."""
    values, problems = nest(source.ours), []
    options = {"model": {"name": "any", "megatron": values.get("model", {}).get("megatron", {})}}
    options["generation"] = {"vllm": values["generation"].get("vllm", {})}
    try:
        problems += check_passed_through(Recipe.model_validate(options))
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        problems += explain(error, values)
    for problem in problems:
        if origin := source.origins.get(problem.split()[0]):
            source.refuse(origin, problem.removesuffix("."))
    if reasons := list(source.refusals.values()) or problems:
        advice = "these settings don't convert. To change one, add key=value after the file."
        raise InputError("\n  ".join([advice, *map(printable, reasons)]))
    return recipe


def _changed_keys(recipe: Recipe) -> Values:
    values: Any = OmegaConf.to_container(OmegaConf.create(dump_recipe(recipe)))
    defaults, changed = Recipe(model=Model.model_construct(name="")).model_dump(), Values()
    for name, default in defaults.items():
        if not isinstance(default, dict):
            changed |= {name: values[name]} if values[name] != default else {}
        elif keys := {key: value for key, value in values[name].items() if value != default[key]}:
            changed[name] = keys
    if isinstance(changed.get("reward"), list):
        changed["reward"] = [
            {key: value for key, value in each.items() if value not in (None, {})} for each in changed["reward"]
        ]
    return changed


def _comments(source: Source, idle: list[str]) -> str:
    parted = sorted(key.rpartition(".")[::2] for key in idle)
    sections = [
        f"{section}{section and ': '}{', '.join(name for _, name in names)}"
        for section, names in itertools.groupby(parted, key=lambda pair: pair[0])
    ]
    text = ""
    for title, items in (
        (f"Converted from {source.table.name}.", source.notes),
        ("No effect here, or the same as here:", sections),
    ):
        text += f"\n# {title}\n" if items or not text else ""
        for item in items:
            lines = textwrap.wrap(
                printable(item), 120, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False
            )
            text += "\n".join(lines) + "\n"
    return text
