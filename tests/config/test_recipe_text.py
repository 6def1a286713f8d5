"""A recipe's text stays text, its interpolations are OmegaConf's, and one past a limit is refused."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.config.keys import keys
from nemo_rl_mg.config.yaml_text import YamlReader
from nemo_rl_mg.errors import InputError

MODEL = "model: {name: a/b}\n"
BASE = {"model": {"name": "a/b"}}
LATEX = [
    r"Solve ${prompt}$ in $\boxed{}$.",
    r"{prompt} Use ${\frac{1}{2}}$, ${x}$ or ${}^{14}C$.",
    r"{prompt} ${ a.b }$ \\${.5}$ ${x:y}$ ${",
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipes") / "recipe.yaml"

    def load(text):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(file)

    return load


@pytest.mark.parametrize("text", LATEX)
def test_latex_in_a_prompt_is_text(load, text):
    recipes = [
        load(f"{MODEL}data:\n  prompt_template: '{text}'"),
        load(f"{MODEL}data:\n  prompt_template: |-\n    {text}"),
        load_recipe(BASE, [f"data.prompt_template={text}"]),
        load_recipe(BASE | {"data": {"prompt_template": text}}),
    ]
    assert [recipe.data.prompt_template for recipe in recipes] == [text] * 4


def test_a_prompt_can_still_name_a_key_and_a_misspelt_one_is_refused(monkeypatch):
    monkeypatch.setenv("MOOD", "calm")
    text = r"${x}$: ${generation.max_new_tokens}, ${.shuffle}, ${oc.env:MOOD}, \${train.steps}"
    settings = ["generation.max_new_tokens=9", "data.shuffle=false"]
    recipe = load_recipe(BASE, [f"data.system_prompt={text}", *settings])
    assert recipe.data.system_prompt == "${x}$: 9, False, calm, ${train.steps}"
    for override in ("data.system_prompt=${generaton.max_new_tokens}", "output.dir=${HOME}", r"output.dir=${\x"):
        with pytest.raises(InputError, match=r"For the text \$\{, write"):
            load_recipe(BASE, [override])


@pytest.mark.parametrize("command", [r"\boxed{}", r"\frac{1}{2}", r"\text{cm}", r"\neq 0", r"\right)", r"\sqrt{2}"])
def test_latex_that_double_quotes_would_spoil_is_refused(load, command):
    with pytest.raises(InputError, match="single quotes"):
        load(f'{MODEL}data:\n  system_prompt: "Use {command}"')


def test_line_breaks_and_tabs_in_double_quotes_are_meant(load):
    assert load(MODEL + r'data: {system_prompt: "a\nequals\textra"}').data.system_prompt == "a\nequals\textra"


def chain(first, link, length=40):
    """Options v0, v1, ..., each made by `link` from the name of the one before."""
    lines = [f"    v{index + 1}: {link(f'v{index}', f'v{index + 1}')}" for index in range(length)]
    return "\n".join([f"{MODEL}agent:\n  options:\n    v0: {first}", *lines])


PAST_A_LIMIT = {
    "doubling text": (chain("ab", lambda old, _: f"${{.{old}}}${{.{old}}}"), "may add at most"),
    "doubling lists": (chain("[1]", lambda old, _: f"['${{..{old}}}', '${{..{old}}}']"), "may add at most"),
    "by a resolver": (chain("ab", lambda old, _: f"${{oc.select:.{old}}}" * 2), "may add at most"),
    "aliases": (chain("&v0 [1]", lambda old, new: f"&{new} [*{old}, *{old}]"), "at most 20,000 keys"),
    "merges": (chain("&v0 {a: 1}", lambda old, new: f"&{new} {{<<: [*{old}, *{old}]}}"), "at most 20,000 keys"),
    "aliases of long text": (chain("&v0 " + "x" * 100_000, lambda *_: "*v0"), "1,048,576 characters"),
    "an alias in itself": ("a: &a [*a]", "inside what it stands for"),
    "a long chain": (chain("${.v1}", lambda _, new: f"${{.v{int(new[1:]) + 1}}}"), "at most 20 links"),
    "a section in itself": (MODEL + "agent: {options: {a: '${agent}'}}", "refers to itself|parent node"),
    "a circle": (MODEL + "train: {steps: '${.seed}', seed: '${.steps}'}", "Recursive|refers to itself"),
    "many references": (chain("a", lambda old, _: "${.v0}" * 51), "at most 50 interpolations"),
    "deep lists": ("a: " + "[" * 40 + "]" * 40, "at most 32 deep"),
    "lists too deep for the scanner": ("a: " + "[" * 200_000, "at most 32 deep|maximum nesting depth"),
    "a huge file": ("#" * 5_000_000, "at most 4,194,304 bytes"),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_recipe_past_a_limit_is_refused(load, kind):
    text, message = PAST_A_LIMIT[kind]
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_chain_of_empty_values_is_worked_out_once_for_each_link(load):
    options = load(chain("''", lambda old, _: f"${{.{old}}}${{.{old}}}")).agent.options
    assert set(options.values()) == {""}


def test_defaults_that_double_at_each_level_are_refused(tmp_path):
    (tmp_path / "0.yaml").write_text(MODEL)
    for level in range(40):
        (tmp_path / f"{level + 1}.yaml").write_text(f"defaults: [{level}.yaml, {level}.yaml]")
    assert load_recipe(tmp_path / "5.yaml").model.name == "a/b"
    with pytest.raises(InputError, match="at most 100 files"):
        load_recipe(tmp_path / "40.yaml")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TRICKY = st.lists(st.sampled_from([*"\\${}:#'\" \nx.é", "${", "???", "1e3", "no", "${train.steps}"]), max_size=6)
TEXTS = TRICKY.map("".join)
VALUES = st.recursive(
    SCALARS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "name", "rank"]), inner),
    max_leaves=5,
)


@given(options=st.dictionaries(st.sampled_from("abc"), VALUES), prose=TEXTS)
def test_a_dumped_recipe_loads_as_itself_whatever_its_values(load, options, prose):
    recipe = load_recipe(BASE)
    recipe = recipe.replace(agent=recipe.agent.replace(options=options), data=recipe.data.replace(system_prompt=prose))
    assert load(dump_recipe(recipe)) == load_recipe(recipe) == recipe


@given(st.lists(st.text("0123456789e.+-_:x", min_size=1, max_size=6) | st.sampled_from(["2026-01-02", "1e-8", "on"])))
def test_yaml_means_what_it_does_to_omegaconf(words):
    text = "a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}\n" + "".join(f"k{i}:\t{word}\n" for i, word in enumerate(words))
    try:
        wanted = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, ValueError) as error:
        with pytest.raises(type(error)):
            YamlReader().read(text)
    else:
        assert json.dumps(YamlReader().read(text), sort_keys=True) == json.dumps(wanted, sort_keys=True)


@given(st.data())
def test_interpolations_give_what_omegaconf_gives(data):
    options = {"v0": 7, "v1": {"inner": [1, "x"]}, "v2": "${.v1}"}
    forms = ["${.%s}", "${agent.options.%s}", "${oc.select:.%s,5}", "${oc.select:.no%s,5}", r"\${%s}", r"\\${.%s}"]
    scalars = ["v0", "v2.inner[1]"]
    for index in range(3, 7):
        references = st.tuples(st.sampled_from(forms[:2] + forms[4:]), st.just(scalars[1])) | st.tuples(
            st.sampled_from(forms), st.sampled_from([scalars[0], *scalars[2:]])
        )
        pieces = data.draw(st.lists(references, min_size=1, max_size=3))
        options[f"v{index}"] = "".join(form % name for form, name in pieces)
        scalars.append(f"v{index}")
    values = BASE | {"agent": {"options": dict(data.draw(st.permutations(list(options.items()))))}}
    wanted = OmegaConf.to_container(OmegaConf.create(values), resolve=True)["agent"]["options"]
    assert load_recipe(values).agent.options == wanted


@given(st.lists(st.tuples(st.sampled_from([*keys(), "train", "data.sources.a", "defaults"]), VALUES), max_size=2))
def test_any_value_of_any_key_loads_or_is_refused_with_a_message(settings):
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings]
    try:
        recipe = load_recipe(BASE, overrides)
    except InputError as error:
        assert str(error).startswith("The recipe: ")
    else:
        assert load_recipe(recipe) == recipe


@given(st.lists(st.tuples(st.integers(0, 150), st.sampled_from([*b"\0\t\n\xff :-[{*&!'\"#%|$?"])), max_size=3))
def test_a_damaged_file_loads_or_is_refused_with_a_message(load, changes):
    text = bytearray(
        MODEL.encode() + b"defaults: [quickstart]\ntrain: &t\n  steps: 3\noutput:\n  save_every: ${train.steps}\n"
        b"agent: {options: *t}\ndata:\n  system_prompt: |\n    Be careful.\n"
    )
    for position, byte in changes:
        text[position % len(text)] = byte
    with suppress(InputError):
        recipe = load(bytes(text))
        assert load(dump_recipe(recipe)) == recipe
