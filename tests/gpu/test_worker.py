"""The Megatron worker on one real GPU, with each layer spec, against `transformers`."""

import pytest

from nemo_rl_mg.compat.gpu_packages import is_installed
from tests.support import agreement
from tests.support.ranks import run_ranks
from tests.support.workers import gpu_recipe_for

CASES = [
    ("llama", "float32"),
    *((family, "bfloat16") for family in ("qwen3_moe", "nemotron_h_moe", "deepseek_v3", "qwen3_next")),
]


@pytest.fixture(scope="module", params=["portable", "transformer_engine"])
def layer_spec(request):
    return request.param


# The simulated GPU runs these tests' own code, so that a GPU's time is not spent on a mistake in it.
@pytest.fixture(
    scope="module",
    params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("simulated", marks=pytest.mark.slow)],
)
def measured(request, small_model, layer_spec):
    if request.param == "cuda" and layer_spec == "transformer_engine" and not is_installed(layer_spec):
        pytest.skip("Transformer Engine is not installed")
    recipes = [
        gpu_recipe_for(agreement.model_for(small_model, family, dtype), layer_spec, f"model.dtype={dtype}")
        for family, dtype in CASES
    ]
    (results,) = run_ranks(1, agreement.measure_each, recipes, device=request.param, layer_spec=layer_spec)
    return dict(zip(CASES, zip(recipes, results, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_a_worker_matches_transformers(measured, case):
    recipe, result = measured[case]
    if isinstance(result, Exception):
        raise result
    agreement.judge(recipe, result)
