import json
import logging

import pytest

from nemo_rl_mg.commands.plan import show
from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.resolve.memory.plan import warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import oracle, runs
from tests.support.models import MODELS
from tests.support.shapes import write_shape

ON_GPUS = [name for name in bundled_recipes() if load_recipe(name).cluster.device == "cuda"]
UNSPLIT = ["parallel.tensor=1", "parallel.pipeline=1", "parallel.expert=1", "generation.tensor_parallel=1"]


def recipe_of(name, folder, *overrides):
    return load_recipe(name, [f"model.name={write_shape(folder, load_recipe(name).model.name)}", *overrides])


def plan_of(recipe):
    return json.loads(show.answer(recipe, as_json=True))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("grpo-nano-v2-12b-1n8g", 12_310_001_152),
        ("grpo-nano-v2-9b-1n8g", 8_888_227_328),
        ("grpo-qwen3-30ba3b-8n8g", 30_532_122_624),
        ("grpo-llama3.2-1b-1n8g-sampling", 1_235_814_400),
        ("grpo-qwen2.5-0.5b-gsm8k-1n1g", 494_032_768),
    ],
)
def test_the_count_of_parameters_is_the_published_one(tmp_path, name, parameters):
    assert plan_of(recipe_of(name, tmp_path))["parameters"] == parameters


@pytest.mark.parametrize("family", MODELS)
def test_the_count_of_parameters_is_that_of_transformers(small_model, family):
    plan = plan_of(load_recipe({"model": {"name": str(small_model(family))}}))
    assert plan["parameters"] == oracle.load(small_model(family)).num_parameters()


@pytest.mark.parametrize("name", ON_GPUS)
def test_a_bundled_recipe_fits_its_cluster(tmp_path, name):
    assert plan_of(recipe_of(name, tmp_path))["fits"]


@pytest.mark.parametrize("name", ["grpo-qwen3-30ba3b-8n8g", "grpo-qwen3-30ba3b-1n8g-offload"])
def test_a_recipe_that_does_not_fit_gets_layouts_that_do(tmp_path, name, caplog):
    recipe = recipe_of(name, tmp_path, *UNSPLIT, "optimizer.on_host=false")
    plan = plan_of(recipe)
    assert not plan["fits"] and plan["layouts_that_fit"]
    assert all(plan_of(load_recipe(recipe, overrides))["fits"] for overrides in plan["layouts_that_fit"])
    with caplog.at_level(logging.WARNING):
        warn_unless_it_fits(resolve(recipe, here=False))
    assert "does not fit" in caplog.text


def test_the_command_says_when_nothing_would_fit(tmp_path):
    model = f"model.name={write_shape(tmp_path, 'meta-llama/Llama-3.2-1B-Instruct')}"
    output = runs.command("plan", "grpo-llama3.2-1b-1n8g-temp0.6", model, "cluster.device_memory_gib=4").stdout
    assert "1,235,814,400 parameters" in output and "No layout would." in output


def test_dedicated_devices_hold_an_engine_alone(tmp_path):
    plan = plan_of(recipe_of("grpo-llama3.2-1b-1n8g-temp0.6", tmp_path, "generation.dedicated_devices=2"))
    assert ["engine_weights" in device["train"] for device in plan["devices"]] == [False] * 6 + [True] * 2
    assert ["weights" in device["generate"] for device in plan["devices"]] == [True] * 6 + [False] * 2
