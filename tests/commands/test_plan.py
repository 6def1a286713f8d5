import json
import logging

import pytest

from nemo_rl_mg.commands.plan import show
from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.models import hub
from nemo_rl_mg.resolve.memory.plan import warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import oracle, runs
from tests.support.models import MODELS
from tests.support.shapes import write_shape

ON_GPUS = [name for name in bundled_recipes() if load_recipe(name).cluster.device == "cuda"]
GIB = 2**30
LLAMA = "grpo-llama3.2-1b-1n8g-temp0.6"
QWEN_30B = "grpo-qwen3-30ba3b-8n8g"
DEEPSEEK = "grpo-deepseek-v3-64n8g"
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
        ("grpo-qwen3-235ba22b-16n8g", 235_093_634_560),
        ("grpo-deepseek-v3-64n8g", 671_026_404_352),
        ("grpo-llama3.2-1b-1n8g-sampling", 1_235_814_400),
        ("grpo-qwen2.5-0.5b-gsm8k-1n1g", 494_032_768),
    ],
)
def test_the_count_of_parameters_is_the_published_one(tmp_path, name, parameters):
    assert plan_of(recipe_of(name, tmp_path))["parameters"] == parameters


def test_latent_experts_are_counted_at_their_own_width(shared):
    plan = plan_of(load_recipe({"model": {"name": str(shared / "model-shapes/nemotron-3-super-120b-fp8")}}))
    assert plan["parameters"] == 120_668_687_360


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


def test_a_recipe_that_fits_its_devices_but_not_its_hosts_does_not_fit(tmp_path, caplog):
    recipe = recipe_of("grpo-qwen3-30ba3b-1n8g-offload", tmp_path, "cluster.host_memory_gib=512")
    plan = plan_of(recipe)
    assert plan["peak_bytes"] < 80 * GIB and plan["host_peak_bytes"] > 512 * GIB and not plan["fits"]
    with caplog.at_level(logging.WARNING):
        warn_unless_it_fits(resolve(recipe, here=False))
    assert "cluster.host_memory_gib, 512" in caplog.text and "device_memory_gib" not in caplog.text


def test_full_hosts_get_the_optimizer_back_on_the_devices(tmp_path):
    changes = ["optimizer.on_host=true", "generation.dedicated_devices=4", "cluster.host_memory_gib=65"]
    recipe = recipe_of(LLAMA, tmp_path, *changes)
    assert plan_of(recipe)["layouts_that_fit"][-1] == ["optimizer.on_host=false"]


@pytest.mark.parametrize("layout", ["", "parallel.fully_sharded=true", "parallel.pipeline=2", "model.lora.rank=8"])
def test_the_hosts_copy_one_checkpoint_between_them(tmp_path, layout):
    plan = plan_of(
        recipe_of("grpo-nano-v2-12b-1n8g", tmp_path, "cluster.nodes=2", "parallel.tensor=1", *layout.split())
    )
    copies = sum(host["save"]["checkpoint"] for host in plan["hosts"])
    assert copies == pytest.approx(plan["checkpoint_bytes"], rel=0.001)


def test_routes_wait_where_they_are_made_and_are_copied_where_they_train(tmp_path):
    changes = ["cluster.nodes=5", "generation.dedicated_devices=8", "parallel.pipeline=2", "train.max_staleness=1"]
    hosts = plan_of(recipe_of(QWEN_30B, tmp_path, *changes))["hosts"]
    routes = 64 * 32 * 4608 * 48 * 8  # prompts, samples, tokens, layers and experts a token, of one byte each
    # Each of the two stages needs all the routes, and has two nodes. The engines hold two steps.
    assert [host["train"]["object_store"] for host in hosts] == [routes // 2] * 4 + [2 * routes]


@pytest.mark.parametrize(
    ("changes", "models"),
    [
        ("cluster.devices_per_node=1", 0),
        ("", 1 + 1 / 8),  # a device passes on a whole model, and sends an eighth of one
        ("generation.tensor_parallel=8", 1 / 8),
        ("generation.tensor_parallel=2", 1 / 2 + 1 / 8),
        ("generation.dedicated_devices=4", 1),
        ("generation.dedicated_devices=4 generation.vllm.quantization=fp8", 1),  # it is sent in bfloat16
        ("generation.dedicated_devices=4 generation.tensor_parallel=4 cluster.devices_per_node=6", 1 / 2),
    ],
)
def test_the_busiest_link_carries_so_many_models(tmp_path, changes, models):
    plan = plan_of(recipe_of(LLAMA, tmp_path, *changes.split()))
    assert plan["sync_busiest_link_bytes"] == pytest.approx(models * 2 * plan["parameters"], rel=0.001)


def test_the_trainers_fullest_stage_decides_what_a_rank_sends(tmp_path):
    changes = (
        "cluster.devices_per_node=6 generation.dedicated_devices=4 generation.tensor_parallel=4 parallel.pipeline=2"
    )
    plan = plan_of(recipe_of(LLAMA, tmp_path, *changes.split()))
    embedding = 128256 * 2048  # the first stage has it, and half of the layers
    assert plan["sync_busiest_link_bytes"] == pytest.approx(plan["parameters"] + embedding, rel=0.001)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ("train.prompts_per_step=1 generation.samples_per_prompt=2", "4 data-parallel ranks for the 2 samples"),
        ("train.prompts_per_step=1", "idle 38% of the time, with 5 micro-batches"),
        ("parallel.layers_per_stage=[24,8,8,8]", "up to 24 layers"),
        ("parallel.tensor=1 parallel.pipeline=32 parallel.expert=2", "32 ranks for only 48 layers"),
        ("parallel.expert=1", "runs every expert"),
        ("cluster.nodes=64 parallel.expert=128", "between 128 trainer ranks"),
        ("parallel.expert=1 parallel.expert_tensor=16", "parallel.expert_tensor splits"),
        ("cluster.device_memory_gib=28", "room for 12 of the 128 sequences"),
        ("generation.data_parallel=4", "without generation.expert_parallel"),
        ("cluster.nodes=6 generation.data_parallel=3 generation.expert_parallel=true", "can't share 128 experts"),
    ],
)
def test_an_unreasonable_layout_gets_a_warning(tmp_path, changes, warning):
    assert warning in " ".join(plan_of(recipe_of(QWEN_30B, tmp_path, *changes.split()))["warnings"])


@pytest.mark.parametrize("name", ON_GPUS)
def test_a_bundled_recipe_is_reasonable(tmp_path, name):
    assert [text for text in plan_of(recipe_of(name, tmp_path))["warnings"] if "quantised" not in text] == []


@pytest.mark.parametrize(
    ("name", "changes", "spans_nodes_by"),
    [
        ("grpo-qwen3-235ba22b-16n8g", "train.prompts_per_step=4", "data_parallel"),
        (DEEPSEEK, "cluster.nodes=128", "data_parallel"),
        (
            "grpo-nano-v2-12b-1n8g",
            "cluster.nodes=32 cluster.devices_per_node=1 cluster.device_memory_gib=32",
            "pipeline_parallel",
        ),
    ],
)
def test_a_model_too_large_for_a_node_gets_reasonable_layouts_that_span_nodes(tmp_path, name, changes, spans_nodes_by):
    one_device = ["generation.data_parallel=1", "generation.expert_parallel=false"]
    recipe = recipe_of(name, tmp_path, *UNSPLIT, *one_device, *changes.split())
    suggestions = plan_of(recipe)["layouts_that_fit"]
    assert suggestions
    for overrides in suggestions:
        changed = load_recipe(recipe, overrides)
        plan = plan_of(changed)
        assert plan["fits"] and [text for text in plan["warnings"] if "quantised" not in text] == []
        generation = changed.generation
        assert generation.tensor_parallel <= changed.cluster.devices_per_node < generation.replica_devices
        assert getattr(generation, spans_nodes_by) > 1


def test_a_suggestion_keeps_the_trainers_layout_if_only_the_engine_is_too_small(tmp_path):
    plan = plan_of(recipe_of(QWEN_30B, tmp_path, "generation.tensor_parallel=1"))
    assert plan["layouts_that_fit"] == [["generation.tensor_parallel=2"]]


def test_full_sharding_is_suggested_where_nothing_else_would_do(tmp_path):
    # A pipeline would have too few micro-batches, and a node has no second device for a tensor group.
    changes = "cluster.nodes=16 cluster.devices_per_node=1 train.prompts_per_step=1 cluster.device_memory_gib=60"
    plan = plan_of(recipe_of("grpo-nano-v2-12b-1n8g", tmp_path, *UNSPLIT, *changes.split()))
    assert plan["layouts_that_fit"] == [["parallel.fully_sharded=true"]]


def test_a_quantised_model_is_planned_but_not_trained(tmp_path):
    config = hub.read_config(load_recipe("grpo-small-hybrid-cpu").model.name)
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    model = f"model.name={tmp_path}"
    quantised = plan_of(load_recipe("grpo-small-hybrid-cpu", [model]))
    assert quantised["devices"] == plan_of(load_recipe("grpo-small-hybrid-cpu"))["devices"]
    assert "training needs a bfloat16 copy" in quantised["warnings"][0]
    result = runs.command("train", "grpo-small-hybrid-cpu", model, status=2, cwd=tmp_path)
    assert "training needs a bfloat16 copy" in result.stderr and "Starting Ray" not in result.stdout
