"""Drafts save decoding steps, and change nothing that is sampled or recorded."""

import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference import lookup
from nemo_rl_mg.inference.decode_batch import DecodeBatch
from nemo_rl_mg.inference.requests import Request
from tests.inference.test_engines import BACKENDS, PROMPTS, apart, recipe_on  # noqa: F401 (a fixture)
from tests.support import engines, oracle
from tests.support.engines import decode, joined, requests_for, scored, sync, worker_for
from tests.support.mtp import WithMtp

LOOKUP = "generation.speculation=lookup"
SAMPLING = {"temperature": 0.3, "top_k": 20, "top_p": 0.9}
ALWAYS_PAYS = {"cpu": 100_000}


def steps_of(completions):
    return sum(one.decode_steps for one in completions)


def knowing(requests, earlier):
    return [replace(request, earlier_responses=(one.ids,) * 2) for request, one in zip(requests, earlier, strict=True)]


def assert_exact(folder, completions):
    """Log-probs, kept sets and routes are those of `transformers` on the tokens that came out."""
    np.testing.assert_allclose(joined(completions), scored(folder, PROMPTS, completions, **SAMPLING), atol=2e-4)
    model = oracle.load(folder)
    chosen = []
    for name, module in model.named_modules():
        if name.endswith(".mlp.gate"):
            module.register_forward_hook(lambda _, inputs, output: chosen.append(output[2].sort().values))
    for prompt, one in zip(PROMPTS, completions, strict=True):
        chosen.clear()
        output = model(torch.tensor([[*prompt, *one.ids[:-1]]]))
        for logits, kept in zip(output.logits[0, len(prompt) - 1 :], one.kept_ids, strict=True):
            top = (logits / SAMPLING["temperature"]).topk(SAMPLING["top_k"])
            probabilities = top.values.softmax(0)
            is_kept = probabilities.cumsum(0) - probabilities < SAMPLING["top_p"]
            assert set(kept[kept >= 0]) == set(top.indices[is_kept].tolist())
        if one.routes is not None:
            assert one.routes.shape[1] == model.config.num_hidden_layers
            assert np.array_equal(np.sort(one.routes[:, -len(chosen) :]), torch.stack(chosen, 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_drafts_from_earlier_responses_save_steps_and_keep_every_record_exact(apart, small_model, backend):  # noqa: F811
    folder = small_model("qwen3_moe")
    recipe = recipe_on(backend, folder, LOOKUP)

    def twice():
        worker = worker_for(recipe)
        requests = requests_for(PROMPTS, length=16, **SAMPLING)
        first = decode(worker, requests)
        ended = decode(worker, knowing(requests, first), steps=3)
        sync(worker, oracle.plain_weights(folder), version=1)  # with drafts in flight
        second = sorted(ended + decode(worker, []), key=lambda one: one.id)
        # vLLM draws anew to check a draft, so only a greedy response is sure to repeat itself.
        requests = requests_for(PROMPTS, length=16, top_k=1)
        greedy = decode(worker, requests)
        return first, second, greedy, decode(worker, knowing(requests, greedy))

    first, second, greedy, greedy_again = apart(twice)
    assert_exact(folder, first)
    assert_exact(folder, second)
    assert steps_of(second) < len(joined(second))
    assert joined(greedy_again, "ids").tolist() == joined(greedy, "ids").tolist()
    assert steps_of(greedy_again) < 0.5 * len(joined(greedy_again))
    if backend == "transformers":  # where even the samples are the same
        plain = apart(lambda: engines.generate(worker_for(recipe_on(backend, folder)), PROMPTS, 16, **SAMPLING))
        assert joined(second, "ids").tolist() == joined(plain, "ids").tolist()


def eager_to_accept(backend):
    """A fifth of the drafts that should be refused are taken."""
    if backend == "vllm":
        from vllm.v1.sample import rejection_sampler

        fair = rejection_sampler.generate_uniform_probs

        def biased_uniforms(*arguments):
            return (fair(*arguments) - 0.2) / 0.8

        return patch.object(rejection_sampler, "generate_uniform_probs", biased_uniforms)

    extend = DecodeBatch._extend

    def biased_extend(self, row, sampled):
        if row.draft and (row.request.seed + len(row.ids)) % 5 == 0:
            sampled[0] = (row.draft[0], *sampled[0][1:])
        return extend(self, row, sampled)

    return patch.object(DecodeBatch, "_extend", biased_extend)


@pytest.mark.parametrize("is_biased", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_drafted_samples_have_the_models_distribution(apart, small_model, backend, is_biased):  # noqa: F811
    folder, prompt, count, length = small_model("qwen3_moe"), [7, 8, 9], 1500, 4
    recipe = recipe_on(backend, folder, LOOKUP)

    def sample():
        with patch.dict(lookup.TOKENS_PER_READ, ALWAYS_PAYS), eager_to_accept(backend) if is_biased else nullcontext():
            worker = engines.new_worker(recipe, stop_ids=set())
            sync(worker, oracle.plain_weights(folder))
            return engines.generate(worker, [prompt] * count, length, temperature=0.7, top_k=2)

    completions = apart(sample)
    assert steps_of(completions) < 0.9 * count * length
    model, chances = oracle.load(folder), {(): 1.0}
    for _ in range(length):
        longer = {}
        for ids, chance in chances.items():
            top = (model(torch.tensor([[*prompt, *ids]])).logits[0, -1] / 0.7).topk(2)
            for token, probability in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True):
                longer[(*ids, token)] = chance * probability
        chances = longer
    seen = Counter(tuple(one.ids.tolist()) for one in completions)
    chi_square = sum((seen[ids] - count * chance) ** 2 / (count * chance) for ids, chance in chances.items())
    # With 15 degrees of freedom, fair samples pass 44 once in 10,000 times.
    assert (chi_square > 44 or not seen.keys() <= chances.keys()) == is_biased


@pytest.mark.slow
def test_the_draft_layer_drafts_on_vllm_and_keeps_every_record_exact(apart, small_model, tmp_path):  # noqa: F811
    model = WithMtp(small_model, "glm4_moe", tmp_path / "model")
    recipe = recipe_on("auto", model.folder, "generation.speculation=mtp")

    def sample():
        from vllm.v1.sample import rejection_sampler

        worker = engines.new_worker(recipe, set())
        sync(worker, oracle.plain_weights(model.policy) | model.tensors)
        with patch.object(rejection_sampler, "rejection_sample", wraps=rejection_sampler.rejection_sample) as checks:
            return engines.generate(worker, PROMPTS, 16, **SAMPLING), checks.call_count

    completions, checks = apart(sample)
    assert checks >= 10
    assert_exact(model.policy, completions)
    assert [len(one.routes) for one in completions] == [len(prompt) + 15 for prompt in PROMPTS]


def drafted_tokens(responses, rows=1):
    """By `lookup`, as these responses to one prompt are sampled in turn, among so many rows."""
    drafter, drafted = lookup.Lookup(8, "cpu"), []
    for number in range(len(responses) + rows):
        drafter.add(Request(number, np.array([0]), 1000, Sampling(), 0, True))
    idle = dict.fromkeys(range(len(responses), len(responses) + rows - 1), ())
    for number, response in enumerate(responses):
        drafts = [drafter.draft({number: response[:length]} | idle)[number] for length in range(1, len(response))]
        drafted.append(sum(map(len, drafts)))
    return drafted


def test_drafting_backs_off_where_guesses_fail_or_the_batch_is_large():
    noise = np.random.default_rng(0).integers(30, size=(4, 300)).tolist()
    assert drafted_tokens(noise, rows=8)[-1] == 0
    repeated = [list(itertools.islice(itertools.cycle(range(30)), 300))]
    assert drafted_tokens(repeated, rows=8)[0] > 1000
    assert drafted_tokens(repeated, rows=200) == [0]


@pytest.mark.parametrize(
    ("family", "backend", "overrides", "message"),
    [
        ("nemotron_h", "transformers", [LOOKUP], "needs generation.backend=vllm for this model"),
        ("llama", "vllm", ["generation.speculation=mtp"], "need a multi-token prediction layer"),
        ("llama", "vllm", [LOOKUP, "generation.vllm.speculative_config={method: ngram}"], "can't both be set"),
    ],
)
def test_drafts_that_cannot_be_made_are_refused(small_model, family, backend, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe_on(backend, small_model(family), *overrides)
