"""Prefix trees give the gradient of their sequences, each computed alone by `transformers`."""

import pytest

from nemo_rl_mg.errors import InputError
from tests.support import agreement, oracle
from tests.support.layouts import BFLOAT16_GRADIENTS, LAYOUTS, TABLE
from tests.support.workers import gpu_recipe_for, on_ranks, recipe_for

ROOMY = "train.tokens_per_microbatch=2000"
# One family for each kind of layer: attention with a window, with sinks, latent and sparse; Mamba; the delta net.
KINDS = ["qwen3", "mistral", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "nemotron_h_moe", "qwen3_5_moe"]
QUICK = [("gpt_oss", "CP2"), ("nemotron_h_moe", "CP2"), ("qwen3_5_moe", "TP2"), ("glm_moe_dsa", "one rank")]
SHARING = [cell for cell in TABLE if cell[0] in KINDS and "padded" not in cell[1] and "not shared" not in cell[1]]


def check(recipe, seed, tolerance=1e-4):
    batch = oracle.random_tree(seed)

    def measure(rank):
        return rank.gradients(batch), rank.computed_tokens(batch)

    gradients, computed = on_ranks(recipe, measure)
    model = oracle.load(recipe.model.name)
    expected = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean())
    oracle.assert_same_tensors(gradients, expected, tolerance)
    if recipe.data_parallel == 1 and recipe.parallel.virtual_pipeline == 1:  # or else the tree is split
        assert computed == oracle.distinct_inputs(batch) < 0.8 * len(batch.tokens)


@pytest.mark.parametrize(
    ("family", "layout"), [pytest.param(*cell, marks=[] if cell in QUICK else pytest.mark.slow) for cell in SHARING]
)
def test_a_random_tree_has_the_gradient_of_its_sequences(small_model, family, layout):
    check(recipe_for(small_model(family), LAYOUTS[layout], ROOMY), seed=SHARING.index((family, layout)))


@pytest.mark.slow
@pytest.mark.parametrize("layer_spec", ["portable", "transformer_engine"])
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "one rank"), ("bfloat16", "CP2")])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "deepseek_v3", "nemotron_h", "qwen3_5"])
def test_so_it_has_on_a_simulated_gpu(small_model, family, dtype, layout, layer_spec):
    folder = agreement.model_for(small_model, family, dtype)
    recipe = gpu_recipe_for(folder, layer_spec, LAYOUTS[layout], f"model.dtype={dtype}", ROOMY)
    check(recipe, seed=0, tolerance=1e-4 if dtype == "float32" else BFLOAT16_GRADIENTS)


@pytest.mark.slow
def test_a_kernel_that_would_not_know_the_tree_is_refused(small_model):
    recipe = recipe_for(small_model("qwen3_5"), "", ROOMY)

    def update(rank):
        for module in rank.worker.model.chunks[0].modules():
            if hasattr(module, "gated_delta_rule"):  # as a fused convolution does, it passes over the bounds' tree
                plain = module.pre_gated_delta_rule
                module.pre_gated_delta_rule = lambda *arguments, f=plain: f(*arguments[:-1], arguments[-1].clone())
        rank.update(oracle.random_tree(0))

    with pytest.raises(InputError, match=r"train\.share_prompts=false"):
        on_ranks(recipe, update)
