"""The trainer scores tokens under the distribution that the recipe has the generator sample from."""

from functools import partial

import pytest
import torch

from nemo_rl_mg import Policy
from nemo_rl_mg.algorithms.loss import policy_loss
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import Algorithm
from tests.support import oracle
from tests.support.logprobs import kept_by_sorting
from tests.support.models import VOCAB
from tests.support.workers import on_ranks, recipe_for


def every_id_after(prompt):
    """A response for each row of the head, even those that the tokenizer has no text for."""
    return Batch.from_sequences([prompt] * VOCAB, torch.arange(VOCAB)[:, None], [0] * VOCAB)


def logprobs_under(folder, batch, temperature, top_k=None, top_p=1.0):
    """By a full sort. A target that the filter drops joins the kept set."""
    logits = oracle.outputs(oracle.load(folder), batch).detach() / temperature
    targets = batch.tokens[batch.is_response].long()[:, None]
    is_kept = kept_by_sorting(logits, top_k, top_p).scatter(1, targets, True)
    return logits.masked_fill(~is_kept, -torch.inf).log_softmax(1).gather(1, targets)[:, 0]


@pytest.mark.parametrize("sampling", [{"temperature": 0.6, "top_k": 5}, {"temperature": 1.3, "top_p": 0.7}], ids=str)
def test_the_policy_has_the_recipes_filter_and_the_reference_its_temperature_alone(small_model, sampling):
    folder, batch = small_model("llama"), every_id_after([7, 8, 9])
    settings = [f"generation.{name}={value}" for name, value in sampling.items()]
    with_recorded_sets = batch.with_token_fields(kept_ids=torch.tensor([3, 4]).expand(VOCAB, 2))

    def score(rank):
        return rank.logprobs(batch), rank.logprobs(with_recorded_sets, reference=True)

    logprobs, reference = on_ranks(recipe_for(folder, "", "algorithm.kl_coef=0.1", *settings), score)
    torch.testing.assert_close(logprobs, logprobs_under(folder, batch, **sampling), rtol=0, atol=1e-4)
    torch.testing.assert_close(reference, logprobs_under(folder, batch, sampling["temperature"]), rtol=0, atol=1e-4)


def test_the_public_policy_takes_every_filter_off_its_reference(small_model, tmp_path):
    folder, batch = small_model("llama"), every_id_after([7, 8, 9])
    with_recorded_sets = batch.with_token_fields(kept_ids=torch.tensor([3, 4]).expand(VOCAB, 2))
    recipe = {
        "model": {"name": str(folder)},
        "algorithm": {"kl_coef": 0.1},
        "cluster": {"device": "cpu"},
        "generation": {"temperature": 0.6, "top_k": 5, "top_p": 0.7},
        "output": {"dir": str(tmp_path)},
    }
    wanted = logprobs_under(folder, batch, temperature=0.6)
    with Policy(recipe) as policy:
        for options in ({"reference": True}, {"unfiltered": True}):
            torch.testing.assert_close(policy.logprobs(with_recorded_sets, **options), wanted, rtol=0, atol=1e-4)
        assert (policy.logprobs(batch) - wanted).abs().max() > 0.1


def test_an_update_counts_a_token_outside_the_trainers_set_and_stays_finite(small_model):
    folder, prompt = small_model("llama"), [7, 8, 9]
    logits = oracle.load(folder)(torch.tensor([prompt])).logits[0, -1]
    likeliest_three = logits.topk(3).indices
    batch = Batch.from_sequences([prompt] * 3, likeliest_three[:, None]).with_token_fields(advantages=torch.ones(3))
    loss = partial(policy_loss, Algorithm())

    metrics = on_ranks(recipe_for(folder, "", "generation.top_k=2"), lambda rank: rank.update(batch, loss))
    assert metrics["sums"]["outside_kept_set_share"] == 1
    assert metrics["skipped_updates"] == 0
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("float32_head", [False, True])
def test_a_float32_head_tells_apart_the_logits_that_bfloat16_rounds_together(small_model, float32_head):
    folder = small_model("qwen3", dtype=torch.bfloat16)

    def with_nearly_equal_rows(rank):
        head = rank.worker.model.chunks[0].output_layer.weight.data
        head.copy_(4 * head[0] + head / 16)
        return rank.logprobs(every_id_after([7, 8, 9]))

    recipe = recipe_for(folder, "", "model.dtype=bfloat16", f"model.float32_head={float32_head}")
    all_differ = len(on_ranks(recipe, with_nearly_equal_rows).unique()) == VOCAB
    assert all_differ == float32_head
