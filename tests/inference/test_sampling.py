"""The `transformers` engine's shortcuts in sampling, against the plain rule in float64."""

import pytest
import torch

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.inference.sampling import sample


def plain_probabilities(logits, top_k, top_p):
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    probabilities = logits.double().softmax(0)
    rising, ids = probabilities.sort(stable=True)
    probabilities[ids[rising.cumsum(0) <= 1 - top_p]] = 0
    return probabilities / probabilities.sum()


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (None, 0.9), (None, 0.01), (20, 1.0), (20, 0.7)])
@pytest.mark.parametrize("vocab_size", [100, 512, 1000])
def test_a_uniform_picks_the_token_of_the_inverse_distribution(vocab_size, top_k, top_p):
    generator = torch.Generator().manual_seed(0)
    spreads = torch.linspace(0.3, 6, 40)[:, None]
    logits = (torch.randn(40, vocab_size, generator=generator) * spreads).mul(4).round() / 4  # with ties
    uniforms = torch.rand(40, generator=generator, dtype=torch.float64)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)

    ids, logprobs, _ = sample(logits, Sampling(top_k=top_k, top_p=top_p), uniforms, records=False)
    for row, uniform, token, logprob in zip(logits, uniforms, ids, logprobs, strict=True):
        probabilities = plain_probabilities(row, top_k, top_p)
        before = probabilities[:token].sum()
        assert before - 1e-6 <= uniform <= before + probabilities[token] + 1e-6
        assert logprob == pytest.approx(probabilities[token].log().item(), abs=1e-5)
