"""Reads a source, has it translated, checks the result and writes it."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from nemo_rl_mg.commands.convert import layout, nemo_rl, reading, verl
from nemo_rl_mg.commands.convert.model_facts import facts_of
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.tables import load_table
from nemo_rl_mg.commands.convert.values import Values, nest, with_overrides
from nemo_rl_mg.config import Recipe, dump_recipe, load_recipe
from nemo_rl_mg.config.keys import explain
from nemo_rl_mg.config.roles import error_context, recipe_of
from nemo_rl_mg.config.schema import Output, Parallel
from nemo_rl_mg.config.upstream import check_passed_through
from nemo_rl_mg.errors import InputError, printable


def convert(file: Path, overrides: Iterable[str] = ()) -> str:
    """Our recipe as YAML, for a NeMo-RL recipe, a verl script or a list of verl overrides.

    `overrides` are `key=value` strings in the source's own keys, after any arguments that a script needs.
    """
    try:
        source = _translated(file, list(overrides))
        layout.fit(source)
        without_effect = source.classify_the_rest()
        values = _changed_keys(_checked(source))
        _check_against_models(load_recipe(values))  # what is printed must load
        return OmegaConf.to_yaml(values) + _comments(source, without_effect)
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
        source = Source(reading.verl_settings(text, overrides), load_table("verl.yaml"))
        verl.translate(source)
    return source


def _checked(source: Source) -> Recipe:
    """What our schema objects to is refused too, under the source's name for it."""
    values = nest(source.ours)
    problems = []
    try:
        # These are checked on their own, so that a fault elsewhere in the recipe does not hide theirs.
        problems += check_passed_through(_passed_through_options(values))
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        problems += explain(error, values)
    for problem in problems:
        our_key = problem.split()[0]
        if our_key in source.origins:
            source.refuse(source.origins[our_key], problem.removesuffix("."))
    reasons = list(source.refusals.values()) or problems
    if reasons:
        advice = "these settings don't convert. To change one, add key=value after the file."
        raise InputError("\n  ".join([advice, *map(printable, reasons)]))
    return recipe


def _check_against_models(recipe: Recipe) -> None:
    """As `plan` does, if the models' configs are on this machine."""
    names = [recipe_of(role, recipe).model.name for role in recipe.roles]
    if not all(facts_of(name).is_from_config for name in names):
        return
    from nemo_rl_mg.resolve.recipe import resolve  # which imports PyTorch

    for role in recipe.roles:
        with error_context(role):
            resolve(recipe_of(role, recipe), here=False)


def _passed_through_options(values: Values) -> Recipe:
    """A recipe with only the options for Megatron and vLLM."""
    megatron = values.get("model", {}).get("megatron", {})
    vllm = values.get("generation", {}).get("vllm", {})
    return Recipe.model_validate({"model": {"name": "any", "megatron": megatron}, "generation": {"vllm": vllm}})


def _changed_keys(recipe: Recipe) -> Values:
    """Those that differ from our defaults, which are the algorithm's."""
    values: Any = OmegaConf.to_container(OmegaConf.create(dump_recipe(recipe)))
    bare = {"model": {"name": "any"}, "algorithm": {"name": recipe.algorithm.name}}
    defaults = Recipe.model_validate(bare).model_dump()
    defaults["model"]["name"] = None
    defaults["algorithm"]["name"] = "grpo"
    if recipe.reward:
        defaults["output"]["best_metric"] = Output().best_metric
    for section, own in values["critic"].items():
        values["critic"][section] = _differences(own, values[section])
    values["teacher"]["parallel"] = _differences(values["teacher"]["parallel"], Parallel().model_dump())
    changed: Values = {}
    for name, default in defaults.items():
        if isinstance(default, dict):
            section = _differences(values[name], default)
            if section:
                changed[name] = section
        elif values[name] != default:
            changed[name] = values[name]
    if isinstance(changed.get("reward"), list):
        changed["reward"] = [_without_empty_keys(reward) for reward in changed["reward"]]
    return changed


def _differences(values: Values, defaults: Values) -> Values:
    return {key: value for key, value in values.items() if value != defaults[key]}


def _without_empty_keys(values: Values) -> Values:
    return {key: value for key, value in values.items() if value not in (None, {})}


def _comments(source: Source, without_effect: list[str]) -> str:
    text = _comment_list(f"Converted from {source.table.name}.", list(dict.fromkeys(source.notes)))
    if without_effect:
        text += _comment_list("No effect here, or the same as here:", _grouped_by_section(without_effect))
    return text


def _grouped_by_section(keys: list[str]) -> list[str]:
    """`a.b.x` and `a.b.y` give `a.b: x, y`."""
    names_by_section: dict[str, list[str]] = {}
    for key in keys:
        section, _, name = key.rpartition(".")
        names_by_section.setdefault(section, []).append(name)
    lines = []
    for section in sorted(names_by_section):
        names = ", ".join(sorted(names_by_section[section]))
        lines.append(f"{section}: {names}" if section else names)
    return lines


def _comment_list(title: str, items: list[str]) -> str:
    wrapper = textwrap.TextWrapper(120, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False)
    text = f"\n# {title}\n"
    for item in items:
        text += wrapper.fill(printable(item)) + "\n"
    return text
