"""A model trains the same however its folder stores it, and its export is in that folder's own layout."""

import json

import pytest
import torch

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.source import Source
from tests.support import agreement, oracle
from tests.support.models import MODELS
from tests.support.quantised import quantised_and_twin, rewritten
from tests.support.workers import on_ranks, recipe_for

SMALL_BUCKETS = "generation.bucket_mib=0.01"  # so that tensors are read in pieces, which cut FP8's blocks
slow = pytest.mark.slow


def check_against(folder, twin, layout, export, plain_twin=None):
    """Its gradient is that of the twin in `transformers`. It exports the twin, and after a step what it then scores."""
    recipe, batch = recipe_for(folder, layout, SMALL_BUCKETS, "optimizer.lr=1e-3"), oracle.random_batch()

    def work(rank):
        for name in ("before", "after"):
            (export / name).mkdir(exist_ok=True)
        rank.worker.export(export / "before")
        measured = agreement.measure(rank)
        rank.worker.export(export / "after")
        return measured, rank.logprobs(batch)

    measured, logprobs = on_ranks(recipe, work)
    agreement.judge(recipe_for(plain_twin or twin), measured)
    torch.testing.assert_close(oracle.read_weights(export / "before"), oracle.read_weights(twin), rtol=0, atol=0)
    assert "quantization_config" not in (export / "after/config.json").read_text()
    torch.testing.assert_close(
        oracle.scores(oracle.load(export / "after"), batch).logprobs, logprobs, rtol=1e-4, atol=0
    )
    assert (logprobs - measured[1]).abs().mean() > 0.01


@pytest.mark.parametrize(
    ("format_name", "family", "stacked", "layout"),
    [
        ("block FP8", "minimax_m2", False, "tensor=2 expert_tensor=2"),
        ("tensor FP8", "nemotron_3", False, ""),
        ("MXFP4", "gpt_oss", False, "data=2 expert=2"),
        ("INT4", "kimi_k25", False, "tensor=2"),
        pytest.param("block FP8", "qwen3_5_moe", True, "data=2 expert=2", marks=slow),
        pytest.param("block FP8", "deepseek_v3", False, "data=3 fully_sharded=true", marks=slow),
        pytest.param("row FP8", "glm4_moe", False, "tensor=2", marks=slow),
        pytest.param("MXFP4", "gpt_oss", False, "data=3 fully_sharded=true", marks=slow),
    ],
)
def test_a_quantised_model_has_the_gradient_of_its_twin(small_model, tmp_path, format_name, family, stacked, layout):
    folder, twin = quantised_and_twin(small_model(family, stacked=stacked), tmp_path, format_name)
    check_against(folder, twin, layout, tmp_path)


QUICK_STACKS = ("qwen3_5_moe", "nemotron_h_moe")
STACKED = [*QUICK_STACKS, "qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "minimax_m2", "kimi_k25", "glm_moe_dsa"]


@pytest.mark.parametrize("family", [pytest.param(one, marks=[] if one in QUICK_STACKS else slow) for one in STACKED])
def test_experts_may_be_stacked_as_transformers_holds_them(small_model, tmp_path, family):
    folder = small_model(family, stacked=True)
    assert any(name.endswith("experts.down_proj") for name in oracle.read_weights(folder))
    check_against(folder, folder, "tensor=2 expert_tensor=2", tmp_path, plain_twin=small_model(family))


@slow
@pytest.mark.parametrize("family", MODELS)
def test_an_export_loads_in_transformers_with_the_same_logprobs(small_model, tmp_path, family):
    check_against(small_model(family), small_model(family), "", tmp_path)


def test_kimi_k2_runs_and_is_exported_without_its_own_code(small_model, tmp_path):
    twin = small_model("deepseek_v3")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = rewritten(twin, tmp_path / "kimi", oracle.read_weights(twin), model_type="kimi_k2", auto_map=code)
    (folder / "own.py").write_text("raise SystemExit('the code of a model was run')")
    check_against(folder, twin, "", tmp_path)


def test_a_tokenizer_json_serves_where_the_model_and_its_tokenizer_are_code(small_model, tmp_path):
    source = small_model("deepseek_v3")
    folder = rewritten(source, tmp_path / "kimi", {}, model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text("raise SystemExit('the code of a model was run')")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | code))
    assert Chat(folder, Data()).tokenizer.encode("012") == [3, 4, 5]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"needs a tokenizer\.json"):
        Chat(folder, Data())


def test_a_head_of_its_own_is_not_tied_whatever_the_config_says(small_model, tmp_path):
    untied = small_model("qwen3")
    folder = rewritten(untied, tmp_path / "model", oracle.read_weights(untied), tie_word_embeddings=True)
    check_against(folder, untied, "", tmp_path)
    assert not json.loads((tmp_path / "after/config.json").read_text())["tie_word_embeddings"]
    assert "lm_head.weight" not in source_of(folder, "model.config_overrides.tie_word_embeddings=true").views


@slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "gpt_oss"])
def test_embeddings_are_tied_in_a_family_whose_published_models_are_not(small_model, family):
    agreement.check(recipe_for(small_model(family, tie_word_embeddings=True), "pipeline=2"))


def source_of(folder, *overrides):
    return Source(load_recipe({"model": {"name": str(folder)}}, overrides).model)


@pytest.mark.parametrize(
    "rename", [lambda name: name.removeprefix("model."), lambda name: name.replace("model.embed_tokens", "lm_head")]
)
def test_a_tied_model_may_lack_its_prefix_or_store_only_its_head(small_model, tmp_path, rename):
    weights = oracle.read_weights(small_model("llama"))
    folder = rewritten(small_model("llama"), tmp_path / "model", {rename(name): one for name, one in weights.items()})
    source = source_of(folder)
    torch.testing.assert_close({name: source.plain_tensor(name) for name in source.views}, weights, rtol=0, atol=0)
    assert source.spare_head is None


NAME = "model.layers.0.mlp.experts.0.up_proj.weight"
FP8 = torch.ones(32, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NAME: FP8}, f"{NAME} is stored as torch.float8_e4m3fn, without scales"),
        ({NAME: torch.ones(32, 32, dtype=torch.uint8), f"{NAME}_scale": FP8}, f"{NAME}.* is stored as torch"),
        ({NAME: FP8, f"{NAME}_scale_inv": torch.ones(2, 2)}, r"blocks of 128 × 128 make that \[1, 1\]"),
        ({"model.layers.0.mlp.experts.gate_up_proj": torch.ones(4, 64, 64)}, r"experts\.0\.gate_proj\.weight twice"),
    ],
)
def test_tensors_that_cannot_be_read_are_named(small_model, tmp_path, changes, message):
    source = small_model("qwen3_moe")
    folder = rewritten(source, tmp_path / "model", oracle.read_weights(source) | changes)
    with pytest.raises(InputError, match=message):
        _ = source_of(folder).views


@pytest.mark.parametrize(
    "quantisation",
    [
        {"quant_method": "awq"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}},
    ],
)
def test_another_quantisation_is_refused_by_the_config_alone(small_model, tmp_path, quantisation):
    config = json.loads((small_model("qwen3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    with pytest.raises(InputError, match="quantised in a way that can't be read"):
        recipe_for(tmp_path)
