import json
import re

import pytest

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.recipe import resolve
from tests.support.workers import recipe_for


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "reason"),
    [
        ("llama", 4, ["tensor=4"], "does not divide num_key_value_heads, 2"),
        ("llama", 3, ["tensor=2"], "does not divide the number of trainer ranks, 3"),
        ("llama", 2, ["expert=2"], "without experts"),
        ("llama", 8, ["pipeline=8"], "has 4 layers"),
        ("llama", 1, ["virtual_pipeline=2"], "needs parallel.pipeline"),
        ("llama", 2, ["pipeline=2", "layers_per_stage=[1,2]"], "add up to"),
        ("qwen3_moe", 3, ["expert=3"], "the number of experts, 4"),
        (
            "qwen3_moe",
            4,
            ["expert=4", "pipeline=2"],
            "parallel.expert × parallel.expert_tensor × parallel.pipeline is 8",
        ),
        ("nemotron_h", 3, ["context=3"], "mamba_num_heads"),
    ],
)
def test_an_impossible_layout_gets_the_reason_and_one_that_works(small_model, family, ranks, layout, reason):
    base = {"model": {"name": str(small_model(family))}, "cluster": {"device": "cpu", "devices_per_node": ranks}}
    overrides = [f"parallel.{setting}" for setting in layout]
    with pytest.raises(InputError, match=reason) as error:
        resolve(load_recipe(base, overrides))
    resolve(load_recipe(base, overrides + re.findall(r"parallel\.\w+=\w+", str(error.value))))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("generation.tensor_parallel=2", "does not divide the generator's 1"),
        ("generation.tensor_parallel=2 cluster.devices_per_node=2", "need generation.backend=vllm"),
        ("generation.expert_parallel=true", "for MoE"),
        ("generation.replay_routes=true", "needs an MoE"),
        ("train.share_prompts=true train.packing=false", "needs train.packing"),
        ("cluster.nodes=2", "cluster.address"),
        ("cluster.device=cuda cluster.devices_per_node=64", "needs 64 GPUs"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(small_model, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe_for(small_model("llama"), "", *overrides.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type"),
        ({"model_type": "mixtral"}, "need a GPU and Transformer Engine"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(small_model, tmp_path, change, message):
    config = json.loads((small_model("qwen3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=message):
        recipe_for(tmp_path)
