import json
import os

import pytest

from nemo_rl_mg.commands.rehearse.machine import Machine
from nemo_rl_mg.commands.rehearse.shrinking import small_config, small_recipe
from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.models.layout import SIZES
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import runs
from tests.support.bundled import GPU_RECIPES, stand_ins
from tests.support.models import MODELS
from tests.support.shapes import write_shape

QUICK = "grpo-small-hybrid-cpu"
UNTESTED = {"model_type": "olmoe", "architectures": ["OlmoeForCausalLM"], "num_hidden_layers": 2}


@pytest.mark.timeout(1800)  # the largest recipes start many ranks, on cores that other tests share
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != QUICK)) for name in bundled_recipes()]
)
def test_a_bundled_recipe_rehearses(tmp_path, name):
    output = runs.command("rehearse", name, *stand_ins(name, tmp_path), cwd=tmp_path).stdout
    print(output)
    assert "pass  log-probs" in output and "The first prompt" in output and "A CPU can't check" in output
    assert not (tmp_path / "runs").exists()
    if name == QUICK:  # its reward is for the prompt's last digit, and the audit says so without failing
        assert "The reward is wrong on a copy of the prompt" in output


@pytest.mark.parametrize(
    ("mistake", "check", "cause"),
    [
        ("data.prompt_column=problem", "data", "there is no data.prompt_column problem"),
        ("reward=broken.py:reward", "reward", "ZeroDivisionError"),
        ("parallel.tensor=3 cluster.devices_per_node=3", "layout", "does not divide num_attention_heads, 4"),
        pytest.param("cluster.device=cuda model.name=.", "data", "A CPU runs only", marks=pytest.mark.slow),
        ("cluster.device=cuda cluster.device_memory_gib=1", "memory", "does not fit"),
        ("cluster.device=cuda cluster.host_memory_gib=1", "memory", "a host needs"),
    ],
)
def test_a_planted_mistake_is_caught_before_any_worker_starts(tmp_path, mistake, check, cause):
    (tmp_path / "broken.py").write_text("def reward(solution_str):\n    return 1 / 0\n")
    (tmp_path / "config.json").write_text(json.dumps(hub.read_config(load_recipe(QUICK).model.name) | UNTESTED))
    result = runs.command("rehearse", QUICK, *mistake.split(), status=2, cwd=tmp_path)
    assert f"FAIL  {check}" in result.stdout and "Starting Ray" not in result.stdout
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_shrunken_recipe_keeps_each_kind_of_parallelism(tmp_path, name):
    model = write_shape(tmp_path / "model", load_recipe(name).model.name)
    recipe = load_recipe(name, [f"model.name={model}"])
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/config.json").write_text(json.dumps(small_config(config_of(recipe.model).text)))
    small = resolve(small_recipe(recipe, tmp_path)[0])
    kinds = [[one.data_parallel > 1, *(getattr(one.parallel, size) > 1 for size in SIZES)] for one in (recipe, small)]
    assert kinds[0] == kinds[1] and small.devices <= 8


def test_a_shrunken_recipe_takes_nothing_from_another_run(tmp_path):
    recipe = load_recipe(QUICK, [f"train.start_from={tmp_path}", f"train.from_rollouts={tmp_path}"])
    small, unchecked = small_recipe(recipe, tmp_path)
    assert small.train.start_from is None and small.train.from_rollouts is None
    assert all(key in "".join(unchecked) for key in ("train.start_from", "train.from_rollouts"))


@pytest.mark.parametrize("family", MODELS)
def test_a_shrunken_model_of_each_family_runs(small_model, tmp_path, family):
    from nemo_rl_mg.models.random_weights import write_random_model
    from tests.support import oracle
    from tests.support.workers import on_ranks, recipe_for

    write_random_model(tmp_path, small_config(config_of(recipe_for(small_model(family)).model).text), [])
    batch = oracle.random_batch()
    found = on_ranks(recipe_for(tmp_path, "tensor=2"), lambda rank: rank.logprobs(batch))
    assert found == pytest.approx(oracle.scores(oracle.load(tmp_path), batch).logprobs.detach(), abs=1e-4)


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", GPU_RECIPES)
@pytest.mark.parametrize("dedicated", [False, True])
def test_a_rehearsal_on_real_gpus_takes_no_more_than_there_are(tmp_path, monkeypatch, name, gpus, dedicated):
    monkeypatch.setattr(Machine, "devices", lambda self: gpus)
    model, nodes = write_shape(tmp_path / "model", load_recipe(name).model.name), load_recipe(name)
    changes = [f"cluster.nodes={2 * nodes.cluster.nodes}", f"generation.dedicated_devices={nodes.devices}"]
    recipe = load_recipe(name, [f"model.name={model}", *(changes if dedicated else [])])
    (tmp_path / "policy").mkdir()
    config = small_config(config_of(recipe.model).text, Machine("cuda"))
    (tmp_path / "policy/config.json").write_text(json.dumps(config))
    small, unchecked = small_recipe(recipe, tmp_path, Machine("cuda"))
    assert resolve(small, here=False).generation.backend == "vllm" and small.devices <= gpus
    for size in SIZES:
        is_lost = getattr(recipe.parallel, size) > 1 and getattr(small.parallel, size) == 1
        assert any(f"parallel.{size}," in note for note in unchecked) == is_lost


def test_a_rehearsal_on_gpus_is_refused_where_there_is_none(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    result = runs.command("rehearse", QUICK, "--device", "cuda", status=2, cwd=tmp_path, env=hidden)
    assert "this machine has none" in result.stderr
