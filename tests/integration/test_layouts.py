"""The layout never changes the answer."""

import functools

import pytest
import torch

from tests.support import oracle
from tests.support.layouts import LAYOUTS, QUICK, TABLE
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
