import json
import logging
import re
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from nemo_rl_mg.commands.plan import show
from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.resolve.memory import built
from nemo_rl_mg.resolve.memory.built.process import BUILDER
from nemo_rl_mg.resolve.memory.plan import warn_meanwhile_unless_it_fits, warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import runs
from tests.support.models import MODELS
from tests.support.shapes import write_shape

ON_GPUS = [name for name in bundled_recipes() if load_recipe(name).cluster.device == "cuda"]
GIB = 2**30
LLAMA = "grpo-llama3.2-1b-1n8g-temp0.6"
QWEN_30B = "grpo-qwen3-30ba3b-8n8g"
DEEPSEEK = "grpo-deepseek-v3-64n8g"
GLM = "grpo-glm4.5-air-8n8g"
ROOMY = {"device_memory_gib": 10**5, "host_memory_gib": 10**6}
UNSPLIT = ["parallel.tensor=1", "parallel.pipeline=1", "parallel.expert=1", "generation.tensor_parallel=1"]


def recipe_of(name, folder, *overrides):
    return load_recipe(name, [f"model.name={write_shape(folder, load_recipe(name).model.name)}", *overrides])


def plan_of(recipe):
    return json.loads(show.answer(recipe, as_json=True))


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("grpo-llama3.2-1b-1n8g-sampling", 1_235_814_400),
        ("grpo-qwen2.5-0.5b-gsm8k-1n1g", 494_032_768),
    ],
)
def test_the_count_of_parameters_is_the_published_one(tmp_path, name, parameters):
    assert plan_of(recipe_of(name, tmp_path))["parameters"] == parameters


def test_each_published_config_has_the_count_that_is_listed_beside_it(shared):
    shapes = shared / "model-shapes"
    listed = {}
    for folders, count in re.findall(r"^\| (`.*?) \|.*\| ([\d,]+) \|$", (shapes / "README.md").read_text(), re.M):
        listed |= dict.fromkeys(re.findall(r"`(.*?)`", folders), int(count.replace(",", "")))
    listed["kimi-k2"] = listed["kimi-k2.5"]  # which has the same text model
    planned = {}
    for config in shapes.glob("*/config.json"):
        # On one device, and with room enough, so that there is no search for a layout.
        plan = plan_of(load_recipe({"model": {"name": str(config.parent)}, "cluster": ROOMY}))
        assert plan["estimated_modules"] == []
        planned[config.parent.name] = plan["parameters"]
    assert planned == listed


@pytest.mark.parametrize("family", MODELS)
def test_the_count_of_parameters_is_that_of_transformers(small_model, family):
    recipe = load_recipe({"model": {"name": str(small_model(family))}})
    plan = plan_of(recipe)
    assert plan["parameters"] == on_meta(config_of(recipe.model).for_transformers()).num_parameters()
    assert plan["estimated_modules"] == []


def test_a_recipes_changes_to_the_config_are_planned(tmp_path):
    changes = {"num_hidden_layers": 7, "first_k_dense_replace": 3, "n_routed_experts": 24, "use_qk_norm": True}
    recipe = recipe_of(GLM, tmp_path, f"model.config_overrides={json.dumps(changes)}", "parallel.expert=8")
    config = transformers.AutoConfig.from_pretrained(tmp_path, **changes)
    assert plan_of(recipe)["parameters"] == on_meta(config).num_parameters()


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("glm4_moe", 4 * 100 * 128),  # layers × tokens × a token's keys and values
        ("gpt_oss", 2 * 100 * 128 + 2 * 8 * 128),  # half of its layers have a window of 8
        ("deepseek_v3", 4 * 100 * 48),
        ("deepseek_v32", 4 * 100 * (48 + 32)),  # and its indexer's key
        ("qwen3_5", 1 * 100 * 128),  # the other layers are recurrent
    ],
)
def test_a_sequences_cache_has_so_many_values(small_model, family, values):
    lengths = ["data.max_prompt_tokens=60", "generation.max_new_tokens=40"]
    plan = plan_of(load_recipe({"model": {"name": str(small_model(family))}}, lengths))
    assert plan["devices"][0]["generate"]["kv_cache"] == 2 * values * plan["engine_sequences"]


def test_an_engine_that_drafts_has_one_more_layer_which_is_saved_only_if_it_is_trained(tmp_path):
    plain, drafting, trained = (
        plan_of(recipe_of(GLM, tmp_path, "generation.tensor_parallel=1", "cluster.device_memory_gib=999", *changes))
        for changes in ([], ["generation.vllm.spec_method=mtp"], ["model.train_mtp=true"])
    )
    model = on_meta(transformers.AutoConfig.from_pretrained(tmp_path))
    last_layer = sum(parameter.numel() for parameter in model.model.layers[-1].parameters())
    draft = last_layer + 2 * 4096 * 4096 + 3 * 4096  # and a projection, and three norms
    assert drafting["parameters"] == trained["parameters"] == plain["parameters"] + draft
    weights = [plan["devices"][0]["generate"]["engine_weights"] for plan in (plain, drafting, trained)]
    assert weights == [weights[0], weights[0] + 2 * draft, weights[0]]
    assert drafting["checkpoint_bytes"] == plain["checkpoint_bytes"] == trained["checkpoint_bytes"] - 14 * draft


@pytest.mark.slow
def test_an_untested_family_is_counted_exactly_and_its_unknown_modules_are_named(tmp_path):
    config = transformers.AutoConfig.for_model("gemma3_text", architectures=["Gemma3ForCausalLM"], rms_norm_eps=1e-5)
    config.save_pretrained(tmp_path)
    recipe = load_recipe({"model": {"name": str(tmp_path)}})
    plan = plan_of(recipe)
    assert plan["parameters"] == on_meta(config).num_parameters()
    assert plan["estimated_modules"] == ["Gemma3SelfAttention", "Gemma3TEDotProductAttention"]
    assert "guesses for these unknown kinds of module: Gemma3SelfAttention" in show.answer(recipe, as_json=False)

    transformers.AutoConfig.for_model("phi", architectures=["PhiForCausalLM"]).save_pretrained(tmp_path / "phi")
    with pytest.raises(InputError, match=r"has no mapping for the architectures \['PhiForCausalLM'"):
        plan_of(load_recipe({"model": {"name": str(tmp_path / "phi")}}))


def test_a_second_plan_starts_no_process_and_the_driver_never_imports_megatron(tmp_path):
    plan_of(recipe_of(LLAMA, tmp_path))
    program = f"""
import sys
from nemo_rl_mg import load_recipe
from nemo_rl_mg.commands.plan import show

sys.executable = "/no/python"
print(show.answer(load_recipe({LLAMA!r}, ["model.name={tmp_path}", "parallel.tensor=2"]), as_json=False))
assert "megatron" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and "1,235,814,400 parameters" in result.stdout, result.stderr


def test_a_run_does_not_wait_for_its_models_first_plan(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(built, "cache_directory", lambda: tmp_path)
    new_config = "model.config_overrides.num_hidden_layers=5"
    recipe = resolve(recipe_of(LLAMA, tmp_path, new_config, "cluster.device_memory_gib=4"), here=False)
    with caplog.at_level(logging.WARNING):
        with BUILDER._lock:  # as if it were still importing Megatron
            warn_meanwhile_unless_it_fits(recipe)
            assert caplog.text == ""
        (thread,) = [thread for thread in threading.enumerate() if thread.name == "plan"]
        thread.join()
    assert "does not fit" in caplog.text


def test_a_builder_that_dies_is_reported_and_does_not_stop_a_run(tmp_path, monkeypatch, caplog):
    recipe = recipe_of(LLAMA, tmp_path, "model.config_overrides.num_hidden_layers=3")
    monkeypatch.setattr(built, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(built, "BUILDER", type(BUILDER)())
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))  # where Python finds no library
    with pytest.raises(RunError, match=r"ended with status 1:(.|\n)*No module named 'encodings'"):
        plan_of(recipe)
    with caplog.at_level(logging.INFO):
        warn_unless_it_fits(resolve(recipe, here=False))
    assert "is not known" in caplog.text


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
        ("", 0),  # each device has the whole model already
        ("generation.tensor_parallel=8", 0),
        ("parallel.tensor=8 generation.tensor_parallel=8", 0),
        ("parallel.tensor=2", 1 / 2),  # each lacks a half
        ("parallel.tensor=8", 7 / 8 + 1 / 8),  # it passes on what the next one lacks, and sends its own to the first
        ("generation.dedicated_devices=4", 1),
        ("generation.dedicated_devices=4 generation.vllm.quantization=fp8", 1),  # it is sent in bfloat16
    ],
)
def test_the_busiest_link_carries_so_many_models(tmp_path, changes, models):
    plan = plan_of(recipe_of(LLAMA, tmp_path, *changes.split()))
    assert plan["sync_busiest_link_bytes"] == pytest.approx(models * 2 * plan["parameters"], rel=0.001)


def test_two_trainer_ranks_share_the_sending_as_evenly_as_whole_slices_allow(tmp_path):
    changes = "cluster.devices_per_node=6 generation.dedicated_devices=4 generation.tensor_parallel=4"
    plan = plan_of(recipe_of(LLAMA, tmp_path, *changes.split()))
    half_of_the_bytes = plan["parameters"]
    slice_of_a_layer = 2 * 60_821_504 // 4
    assert half_of_the_bytes <= plan["sync_busiest_link_bytes"] <= half_of_the_bytes + slice_of_a_layer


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
    assert plan_of(recipe_of(name, tmp_path))["warnings"] == []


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
        assert plan["fits"] and plan["warnings"] == []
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


def test_a_quantised_model_is_planned_as_its_dequantised_twin(tmp_path):
    config = hub.read_config(load_recipe("grpo-small-hybrid-cpu").model.name)
    block_fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": block_fp8}))
    quantised = plan_of(load_recipe("grpo-small-hybrid-cpu", [f"model.name={tmp_path}"]))
    assert quantised == plan_of(load_recipe("grpo-small-hybrid-cpu"))
