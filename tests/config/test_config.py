import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.errors import InputError

BASE = {"model": {"name": "owner/model"}}


def test_later_defaults_win_and_interpolation_follows_overrides(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/a.yaml").write_text(
        "model: {name: owner/a}\ntrain: {steps: 5, seed: 1}\ndata: {train: rows.jsonl}"
    )
    (tmp_path / "bases/b.yaml").write_text("train: {steps: 7}\noptimizer: {lr: 1e-8}")
    (tmp_path / "bases/rows.jsonl").touch()
    (tmp_path / "mine.yaml").write_text("defaults: [bases/a.yaml, bases/b.yaml]\noutput:\n  save_every: ${train.steps}")
    recipe = load_recipe(tmp_path / "mine.yaml")
    assert (recipe.train.steps, recipe.train.seed, recipe.optimizer.lr) == (7, 1, 1e-8)
    assert recipe.data.train == str(tmp_path / "bases/rows.jsonl")
    assert recipe.output.dir.endswith("runs/mine")
    assert load_recipe(tmp_path / "mine.yaml", ["train.steps=9"]).output.save_every == 9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "Did you mean train.steps?"),
        ("optimiser.lr=1", "Did you mean optimizer?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("train=3", "is a section"),
        ("train.steps", "key=value"),
        ("train.steps=0", "a whole number >= 1, not 0"),
        ("train.steps=true", "a whole number"),
        ("train.steps=${nothing}", "nothing"),
        ("optimizer.lr=.nan", "a number >= 0"),
        ("generation.top_p=0", "> 0 and <= 1"),
        ("generation.top_p=1.1", "> 0 and <= 1"),
        ("generation.top_k=-2", ">= -1"),
        ("generation.top_k=1.5", "whole number"),
        ("generation.temperature=0", "> 0"),
        ("generation.backend=sglang", "auto or vllm or transformers"),
        ("generation.dedicated_devices=1", "leaves none"),
        ("generation.vllm.max_num_seq=3", "Did you mean max_num_seqs?"),
        ("generation.vllm.dtype=half", "decided by model.dtype"),
        ("model.megatron.moe_grouped_gem=true", "Did you mean moe_grouped_gemm?"),
        ("algorithm.loss=cisp", "Did you mean cispo?"),
        ("reward=[{function: math, wieght: 2}]", "Did you mean weight?"),
        ("reward=[{weight: 2}]", "reward must be"),
        ("reward=null", "only with an environment"),
        ("data.prompt_template=Solve it", "{prompt}"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError) as error:
        load_recipe(BASE, [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {name: a/b}\ntrain: {stpes: 3}", "Did you mean train.steps?"),
        ("model: {name: a/b}\nmodel: {name: c/d}", "duplicate key"),
        ("defaults: recipe.yaml", "circle"),
        ("defaults: absent.yaml", "no recipe file"),
        ("model: [", "line"),
        ("- a", "not a list"),
        ("", "model.name is required"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes("model:\r\n  name: a/b\r\ndata:\r\n  system_prompt: é\r\n".encode(encoding))
    assert load_recipe(tmp_path / "r.yaml").data.system_prompt == "é"


@pytest.mark.parametrize("top_k", ["null", "-1", "0"])
def test_top_k_has_three_ways_to_be_off(top_k):
    assert load_recipe(BASE, [f"generation.top_k={top_k}"]).generation.top_k is None


def test_null_clears_a_key_even_if_a_section_has_its_name():
    assert load_recipe("quickstart", ["data.validation=null"]).data.validation is None
    assert load_recipe("quickstart", ["validation=null"]).validation.every == 4


def test_a_preset_gives_defaults_that_a_key_overrides():
    algorithm = load_recipe(BASE, ["algorithm.name=dapo", "algorithm.clip_high=0.3"]).algorithm
    assert (algorithm.dynamic_sampling, algorithm.clip_high) == (True, 0.3)


@given(text=st.text("${}\\:#'\" a1e.\n"))
def test_a_dumped_recipe_loads_as_itself_whatever_its_text(tmp_path_factory, text):
    recipe = load_recipe(BASE)
    recipe = recipe.replace(data=recipe.data.replace(system_prompt=text))
    file = tmp_path_factory.getbasetemp() / "dumped.yaml"
    file.write_text(dump_recipe(recipe))
    assert load_recipe(file) == recipe


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["train", "quickstart", "train.stpes=1"], 2),
        (["train", "quickstrat"], 2),
        (["train", "quickstart", "generation.vllm.x=1"], 2),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(arguments, status):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nemo_rl_mg", *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert not imported & {"torch", "ray", "vllm", "transformers"}
