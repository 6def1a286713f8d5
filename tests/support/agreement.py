"""Holds a worker in some layout to `transformers` in float32."""

import functools
import traceback

import pytest
import torch

from tests.support import oracle
from tests.support.layouts import BFLOAT16_GRADIENTS, BFLOAT16_LOGPROBS, MOE
from tests.support.workers import Rank, on_ranks

ONE_GROUP = {"n_routed_experts": 4, "n_group": 1}
EVERY_KEY = {"index_topk": 512}  # since rounding would flip an indexer's close choices too
# At a gain of 1, recurrent MoEs magnify rounding so much that `transformers` in bfloat16 is outside the tolerance too.
# A delta net's output can be nearly zero, and its norm then divides by little more than the root of epsilon.
DELTA_NET = {"gain": 0.05, "rms_norm_eps": 1e-4}
BFLOAT16_MODELS = {
    "deepseek_v3": ONE_GROUP,
    "glm4_moe_lite": ONE_GROUP,
    "kimi_k25": ONE_GROUP,
    "deepseek_v32": ONE_GROUP | EVERY_KEY,
    "glm_moe_dsa": ONE_GROUP | EVERY_KEY,
    "nemotron_h_moe": {"gain": 0.05},
    # With seed 0, one token has a third of the gradient, and bfloat16's noise on the projections alone moves that of
    # `transformers` in float32 by up to 0.14. Of the seeds 0 to 3, this one's moves least: by up to 0.05.
    "nemotron_3": {"gain": 0.05, "seed": 2},
    "qwen3_next": DELTA_NET,
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
}


def model_for(small_model, family, dtype):
    if dtype == "float32":
        return small_model(family)
    # Every token takes every expert, since rounding would flip close choices, which is another function.
    every_expert = {"num_experts_per_tok": 4} if family in MOE else {}
    return small_model(family, dtype=torch.bfloat16, **every_expert | BFLOAT16_MODELS.get(family, {}))


@functools.cache
def expected(folder):
    model, batch = oracle.load(folder), oracle.random_batch()
    scores = oracle.scores(model, batch)
    return scores.logprobs.detach(), oracle.gradients(model, oracle.plain_loss(scores, batch).mean())


def check(recipe):
    judge(recipe, on_ranks(recipe, measure))


def measure(rank):
    batch = oracle.random_batch()
    return rank.weights(), rank.logprobs(batch), rank.gradients(batch), rank.worker.optimizer.step()["grad_norm"]


def measure_each(recipes):
    """In one process, since importing Megatron takes longer than a case. Each has been to the host and back."""
    results = []
    for recipe in recipes:
        try:
            rank = Rank(recipe)
            rank.worker.offload("weights", "optimizer")
            rank.worker.offload()
            results.append(measure(rank))
            rank.worker.close()
        except Exception as error:
            error.add_note(traceback.format_exc())
            results.append(error)
    return results


def judge(recipe, measured):
    """Its export, its log-probs, and the gradient of each tensor."""
    folder, (weights, logprobs, gradients, norm) = recipe.model.name, measured
    wanted_logprobs, wanted_gradients = expected(folder)
    wanted_norm = torch.cat([one.flatten() for one in wanted_gradients.values()]).norm().item()
    is_float32 = recipe.model.dtype == "float32"
    torch.testing.assert_close(weights, oracle.plain_weights(folder), rtol=0, atol=0, check_dtype=is_float32)
    if is_float32:
        torch.testing.assert_close(logprobs, wanted_logprobs, rtol=1e-4, atol=0)
    else:
        assert (logprobs - wanted_logprobs).abs().mean() < BFLOAT16_LOGPROBS
    tolerance = 1e-4 if is_float32 else BFLOAT16_GRADIENTS
    oracle.assert_same_tensors(gradients, wanted_gradients, tolerance)
    assert norm == pytest.approx(wanted_norm, rel=tolerance)
