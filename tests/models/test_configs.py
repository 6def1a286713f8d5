"""RoPE scaling and windows, from a model's config in any spelling or from the recipe."""

import json

import pytest
import torch

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import config_of
from tests.support import agreement, oracle
from tests.support.models import SHORT_YARN
from tests.support.workers import gpu_recipe_for, on_ranks, recipe_for

slow = pytest.mark.slow
LLAMA3 = {"factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
MIXED_WINDOWS = WINDOW | {"layer_types": ["full_attention", "sliding_attention"] * 2}


def overrides(changes):
    return f"model.config_overrides={json.dumps(changes)}"


def rope(**parameters):
    return {"rope_parameters": parameters}


@pytest.mark.parametrize(
    ("family", "changes", "layout", "layer_spec"),
    [
        ("qwen3", rope(**SHORT_YARN) | MIXED_WINDOWS, "context=2 pipeline=2", None),
        ("qwen3_moe", rope(rope_type="linear", factor=4.0) | WINDOW, "", "transformer_engine"),
        pytest.param("qwen3", rope(**SHORT_YARN) | MIXED_WINDOWS, "tensor=2", "transformer_engine", marks=slow),
        pytest.param(
            "qwen2", WINDOW | {"layer_types": ["sliding_attention"] * 4}, "train.packing=false", None, marks=slow
        ),
        ("gpt_oss", {"swiglu_limit": 1.0}, "", None),  # which random weights reach
        pytest.param("gpt_oss", {"swiglu_limit": 1.0}, "", "transformer_engine", marks=slow),
        pytest.param("glm4_moe_lite", rope(rope_type="linear", factor=2.0), "", None, marks=slow),
        pytest.param("llama", rope(**LLAMA3), "", None, marks=slow),
        pytest.param("glm4_moe", rope(**SHORT_YARN, attention_factor=1.5), "context=2", None, marks=slow),
        pytest.param("qwen3_next", rope(**SHORT_YARN), "", None, marks=slow),
        pytest.param("minimax_m2", rope(**SHORT_YARN, truncate=False), "", None, marks=slow),
        pytest.param("deepseek_v3", rope(**SHORT_YARN, mscale=0.7), "", None, marks=slow),
    ],
)
def test_a_recipe_changes_the_model_as_its_config_would(small_model, tmp_path, family, changes, layout, layer_spec):
    """The oracle is the export, whose config must then have the changes, in `transformers`."""
    folder = small_model(family)
    if layer_spec:
        recipe = gpu_recipe_for(
            folder, layer_spec, layout, overrides(changes), "model.dtype=float32", "generation.backend=transformers"
        )
    else:
        recipe = recipe_for(folder, layout, overrides(changes))

    def work(rank):
        rank.worker.export(tmp_path)
        return agreement.measure(rank)

    measured = on_ranks(recipe, work)
    agreement.judge(recipe_for(tmp_path), measured)
    unchanged = oracle.scores(oracle.load(folder), oracle.random_batch()).logprobs
    assert (measured[1] - unchanged).abs().max() > 0.01


@slow
def test_a_window_holds_across_blocks_of_queries(small_model):
    folder = small_model("gpt_oss", max_position_embeddings=2048)
    batch = oracle.random_batch(((20, 1100), (20, 530)))
    found = on_ranks(recipe_for(folder, "", "train.tokens_per_microbatch=2048"), lambda rank: rank.logprobs(batch))
    torch.testing.assert_close(found, oracle.scores(oracle.load(folder), batch).logprobs, rtol=1e-4, atol=0)


@slow
def test_an_indexer_chooses_across_blocks_of_queries(small_model):
    folder = small_model("glm_moe_dsa")
    batch = oracle.random_batch(((20, 300), (20, 140)))
    found = on_ranks(recipe_for(folder, "", "train.tokens_per_microbatch=2048"), lambda rank: rank.logprobs(batch))
    torch.testing.assert_close(found, oracle.scores(oracle.load(folder), batch).logprobs, rtol=1e-4, atol=0)


def with_config(folder, source, remove=(), **changes):
    config = json.loads((source / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


OLD_YARN = {"rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}}


@pytest.mark.parametrize("changes", [OLD_YARN, rope(**SHORT_YARN)])
@pytest.mark.parametrize(
    "stored", [{"rope_theta": 5e5, "rope_scaling": None}, rope(rope_type="default", rope_theta=5e5)]
)
def test_old_and_new_spellings_of_rope_mix(small_model, tmp_path, stored, changes):
    folder = with_config(tmp_path, small_model("qwen3"), ["rope_parameters"], **stored)
    config = config_of(recipe_for(folder, "", overrides(changes)).model)
    assert config.for_transformers().rope_parameters == SHORT_YARN | {"rope_theta": 5e5}


def test_changes_go_to_the_text_model_of_one_with_a_tower(small_model):
    config = config_of(recipe_for(small_model("qwen3_5_moe"), "", overrides({"max_position_embeddings": 999})).model)
    assert config.shape.max_tokens == config.whole["text_config"]["max_position_embeddings"] == 999


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3", [overrides({"sliding_widow": 4})], "sliding_widow is no key.*sliding_window"),
        ("qwen3", [overrides(rope(rope_type="yarn", facter=4.0))], "facter is no parameter.*factor"),
        ("qwen3", [overrides(rope(rope_type="yarn"))], "`transformers` refuses its config.*factor"),
        ("qwen3", [overrides(rope(rope_type="dynamic", factor=2.0))], 'rope_type "dynamic"'),
        ("qwen3", [overrides({"rope_scaling": "yarn"})], "rope_scaling must be a mapping"),
        ("qwen3", [overrides({"hidden_size": "wide"})], "refuses its config.*hidden_size"),
        ("qwen3", [overrides(MIXED_WINDOWS), "generation.backend=vllm"], "window in only some layers"),
        (
            "gpt_oss",
            [overrides({"swiglu_limit": 1.0}), "generation.backend=vllm"],
            "swiglu_limit 1.0. Only 7.0 can be run by vLLM",
        ),
        (
            "glm4_moe_lite",
            [overrides(rope(rope_type="linear", factor=2.0)), "generation.backend=vllm"],
            'rope_type "linear".* can be run by vLLM',
        ),
        ("nemotron_h", [overrides({"sliding_window": 4})], "sliding_window 4, which `transformers` ignores"),
        ("glm_moe_dsa", [overrides({"indexer_types": ["full", "shared"] * 2})], "reuse another's indexer"),
        ("gpt_oss", ["cluster.devices_per_node=2", "parallel.expert_tensor=2"], "expert with biases"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused_by_name(small_model, family, settings, message):
    with pytest.raises(InputError, match=message):
        recipe_for(small_model(family), "", *settings)
