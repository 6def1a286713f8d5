"""The routers' biases move by the load of the whole update, in any layout."""

import pytest
import torch

from nemo_rl_mg.errors import InputError
from tests.support import oracle
from tests.support.workers import on_ranks, recipe_for

RATE = 0.25
SETTINGS = [f"model.router_bias_update_rate={RATE}", "algorithm.kl_coef=0.1"]


def loads_in_transformers(folder, batch):
    """By the name of each router's bias: how many of the batch's input tokens each expert gets."""
    model, loads = oracle.load(folder), {}

    def count(name, module, arguments):
        chosen = arguments[1].flatten()
        loads[name] = loads.get(name, 0) + chosen.bincount(minlength=module.num_experts)

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            bias = name.replace(".experts", ".gate.e_score_correction_bias")
            module.register_forward_pre_hook(lambda *arguments, bias=bias: count(bias, *arguments))
    for ids in batch.tokens.long().split(batch.lengths.tolist()):
        model(ids[None, :-1])
    return loads


@pytest.mark.parametrize(
    "layout",
    [
        "tensor=2 pipeline=2 expert=2",
        pytest.param("data=2 context=2 train.packing=false", marks=pytest.mark.slow),
        pytest.param("data=2 fully_sharded=true model.recompute_activations=true", marks=pytest.mark.slow),
    ],
)
def test_a_bias_moves_against_its_experts_load_and_the_reference_keeps_the_first(small_model, layout):
    folder = small_model("deepseek_v3")
    # Long shared prompts and short responses, so that counting a prompt once would give other loads.
    batch = oracle.random_batch([(30, 2)] * 6 + [(3, 40), (4, 31)])

    def work(rank):
        rank.update(batch, lambda scores, _: scores.logprobs * torch.nan)  # which is skipped
        rank.update(batch)
        reference = rank.logprobs(batch, reference=True)
        return rank.weights(), reference

    weights, reference = on_ranks(recipe_for(folder, layout, *SETTINGS), work)

    first = oracle.read_weights(folder)
    loads = loads_in_transformers(folder, batch)
    assert len(loads) == 3
    for name, load in loads.items():
        torch.testing.assert_close(weights[name], first[name] + RATE * (load.double().mean() - load).sign().float())
    torch.testing.assert_close(reference, oracle.scores(oracle.load(folder), batch).logprobs, rtol=1e-4, atol=0)


def test_routers_without_a_bias_are_refused(small_model):
    with pytest.raises(InputError, match="needs routers with a bias"):
        recipe_for(small_model("qwen3_moe"), "", *SETTINGS)
