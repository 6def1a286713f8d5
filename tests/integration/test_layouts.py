"""The layout never changes the answer."""

import functools

import pytest
import torch

from tests.support import oracle
from tests.support.layouts import BFLOAT16_GRADIENTS, BFLOAT16_LOGPROBS, LAYOUTS, MOE, QUICK, TABLE
from tests.support.models import MODELS
from tests.support.workers import on_ranks, recipe_for

CASES = [
    pytest.param(family, layout, marks=[] if layout in QUICK[family] else pytest.mark.slow) for family, layout in TABLE
]


@functools.cache
def expected(folder):
    model, batch = oracle.load(folder), oracle.random_batch()
    scores = oracle.scores(model, batch)
    return scores.logprobs.detach(), oracle.gradients(model, oracle.plain_loss(scores, batch).mean())


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_logprobs_gradients_and_export_match_transformers(small_model, family, layout):
    folder, batch = small_model(family), oracle.random_batch()

    def measure(rank):
        return rank.weights(), rank.logprobs(batch), rank.gradients(batch), rank.worker.optimizer.step()["grad_norm"]

    weights, logprobs, gradients, norm = on_ranks(recipe_for(folder, LAYOUTS[layout]), measure)
    wanted_logprobs, wanted_gradients = expected(folder)
    torch.testing.assert_close(weights, oracle.read_weights(folder), rtol=0, atol=0)
    torch.testing.assert_close(logprobs, wanted_logprobs, rtol=1e-4, atol=0)
    oracle.assert_same_tensors(gradients, wanted_gradients, 1e-4)
    assert norm == pytest.approx(torch.cat([g.flatten() for g in wanted_gradients.values()]).norm().item(), rel=1e-4)


# At a gain of 1, those two magnify rounding so much that `transformers` in bfloat16 is outside the tolerance too.
BFLOAT16_MODELS = {
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1},
    "nemotron_h_moe": {"gain": 0.05},
    "qwen3_next": {"gain": 0.05},
}
BFLOAT16_LAYOUTS = {"llama": "tensor=2", "qwen3_moe": "data=2 expert=2", "nemotron_h": "context=2"}


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in BFLOAT16_LAYOUTS else pytest.mark.slow) for family in MODELS]
)
def test_bfloat16_is_close_to_transformers_in_float32(small_model, family):
    # Every token takes every expert, since rounding would flip close choices, which is another function.
    every_expert = {"num_experts_per_tok": 4} if family in MOE else {}
    folder, batch = (
        small_model(family, dtype=torch.bfloat16, **every_expert | BFLOAT16_MODELS.get(family, {})),
        oracle.random_batch(),
    )
    recipe = recipe_for(folder, BFLOAT16_LAYOUTS.get(family, "pipeline=2"), "model.dtype=bfloat16")
    weights, logprobs, gradients = on_ranks(
        recipe, lambda rank: (rank.weights(), rank.logprobs(batch), rank.gradients(batch))
    )
    wanted_logprobs, wanted_gradients = expected(folder)
    torch.testing.assert_close(weights, oracle.read_weights(folder), rtol=0, atol=0, check_dtype=False)
    assert (logprobs - wanted_logprobs).abs().mean() < BFLOAT16_LOGPROBS
    oracle.assert_same_tensors(gradients, wanted_gradients, BFLOAT16_GRADIENTS)
