"""A rehearsal compares every token with `transformers`, but for those at the edge of a top-k or top-p set."""

import pytest
import torch

from nemo_rl_mg.commands.rehearse.oracle import IMPOSSIBLE, compare_tokens
from nemo_rl_mg.config import Sampling
from tests.support.logprobs import kept_by_sorting

SETTINGS = [{}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 20, "top_p": 0.9, "temperature": 0.6}]


def sample(logits, sampling):
    logits = logits / sampling.temperature
    table = logits.masked_fill(~kept_by_sorting(logits, sampling.top_k, sampling.top_p), -torch.inf).log_softmax(1)
    ids = torch.multinomial(table.exp(), 1, generator=torch.Generator().manual_seed(1))
    return ids[:, 0], table.gather(1, ids)[:, 0]


def random_logits():
    return torch.randn(200, 60, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("settings", SETTINGS)
def test_one_wrong_token_in_two_hundred_shows(settings):
    logits, sampling = random_logits(), Sampling(**settings)
    ids, logprobs = sample(logits, sampling)
    assert compare_tokens(logits, ids, logprobs, sampling, "float32").gaps.max() < 1e-5
    logprobs[7] += 0.01
    comparison = compare_tokens(logits, ids, logprobs, sampling, "float32")
    assert comparison.gaps.max() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("settings", SETTINGS[1:])
def test_rounding_that_moves_the_edge_raises_no_alarm(settings):
    logits, sampling = random_logits(), Sampling(**settings)
    comparison = compare_tokens(logits, *sample(logits.bfloat16().float(), sampling), sampling, "bfloat16")
    assert comparison.gaps.max() < 0.03
    assert 0 < comparison.left_out < 30 and len(comparison.gaps) + comparison.left_out == 200


def test_only_a_token_at_the_edge_is_left_out():
    logits, sampling = torch.tensor([[2.0, 1.0, 1.0 - 1e-6, 0.0]]).expand(4, 4), Sampling(top_k=2)
    first = torch.tensor([2.0, 1.0]).log_softmax(0)[0]
    comparison = compare_tokens(logits, torch.arange(4), first.expand(4), sampling, "float32")
    assert comparison.left_out == 2 and comparison.gaps.tolist() == pytest.approx([0, IMPOSSIBLE], abs=1e-5)
