import gc
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch

from nemo_rl_mg.algorithms.loss import value_loss
from nemo_rl_mg.config.algorithm import Algorithm
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, on_ranks, recipe_for

SHARDED = "data=2 fully_sharded=true"
LEARNS = ["optimizer.lr=1e-2", "optimizer.eps=1e-4", "algorithm.kl_coef=0.1"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", SHARDED),
        ("qwen2", "fully_sharded=true"),
        ("qwen3_moe", f"{SHARDED} context=2 expert=2"),
        ("nemotron_h", f"{SHARDED} model.recompute_activations=true"),
        *(
            pytest.param(family, SHARDED, marks=pytest.mark.slow)
            for family in ("nemotron_h_moe", "deepseek_v3", "qwen3_next")
        ),
    ],
)
def test_full_sharding_gives_the_same_gradient(small_model, family, layout):
    batch, model = oracle.random_batch(), oracle.load(small_model(family))
    expected = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean())
    norm = torch.cat([one.flatten() for one in expected.values()]).norm().item()
    found, metrics = on_ranks(
        recipe_for(small_model(family), layout), lambda rank: (rank.gradients(batch), rank.update(batch))
    )
    oracle.assert_same_tensors(found, expected, 1e-4)
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("nemotron_h_moe", f"{SHARDED} expert=2", "tensor=2"),
        ("llama", "pipeline=2", f"{SHARDED} optimizer.on_host=true"),
        ("qwen3_moe", f"{SHARDED} model.freeze_router=true", f"{SHARDED} expert=2 model.freeze_router=true"),
        pytest.param("nemotron_h_moe", f"{SHARDED} tensor=2 expert=2", "pipeline=2", marks=pytest.mark.slow),
        pytest.param("llama", "data=3", f"{SHARDED} tensor=2", marks=pytest.mark.slow),
    ],
)
def test_training_goes_on_alike_between_sharded_and_other_layouts(small_model, tmp_path, family, first, second):
    batch = oracle.random_batch()

    def finish(rank):
        rank.worker.offload("weights", "optimizer")
        rank.worker.offload()
        reference = rank.logprobs(batch, reference=True)
        rank.update(batch)
        rank.worker.offload("optimizer")
        weights = rank.weights()
        rank.worker.offload()
        return weights | {"reference": reference, "logprobs": rank.logprobs(batch)}

    def start(rank):
        rank.update(batch)
        rank.worker.start_save(tmp_path)
        rank.worker.finish_save()
        return finish(rank)

    expected = on_ranks(recipe_for(small_model(family), first, *LEARNS), start)
    found = on_ranks(
        recipe_for(small_model(family), second, *LEARNS), lambda rank: rank.worker.load(tmp_path) or finish(rank)
    )
    oracle.assert_same_tensors(found, expected, 1e-4)


@pytest.mark.parametrize("layout", ["data=2 expert=2", SHARDED])
def test_the_optimizer_steps_alike_on_the_host(small_model, layout):
    batch = oracle.random_batch()

    def train(rank):
        return [rank.update(batch)["grad_norm"] for _ in range(3)], rank.weights()

    recipes = (
        recipe_for(
            small_model("nemotron_h_moe"), layout, *LEARNS, "model.dtype=bfloat16", f"optimizer.on_host={on_host}"
        )
        for on_host in (False, True)
    )
    (norms, weights), (host_norms, host_weights) = (on_ranks(recipe, train) for recipe in recipes)
    assert norms == host_norms and len(set(norms)) == 3
    oracle.assert_same_tensors(host_weights, weights, 0)


def test_the_model_is_never_whole(small_model):
    folder = small_model("nemotron_h_moe")
    weights = oracle.read_weights(folder)

    def start(recipe):
        from nemo_rl_mg.policy.sharded import ShardedOptimizer

        wrap, before = ShardedOptimizer._wrap, {}

        def measure_and_wrap(optimizer, model, device):
            storages = {parameter.untyped_storage() for parameter in model.chunks[0].parameters()}
            before["bytes"] = sum(storage.nbytes() for storage in storages)
            before["largest"] = weakref.ref(max(storages, key=lambda storage: storage.nbytes()))
            return wrap(optimizer, model, device)

        with patch.object(ShardedOptimizer, "_wrap", measure_and_wrap):
            rank = Rank(recipe)
        gc.collect()
        return before["bytes"], before["largest"]() is None, rank.weights()

    (bytes_before_sharding, is_freed, found), _ = run_ranks(2, start, recipe_for(folder, SHARDED))
    assert bytes_before_sharding < 0.2 * sum(tensor.nbytes for tensor in weights.values())
    assert is_freed
    torch.testing.assert_close(found, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3", SHARDED), pytest.param("llama", f"{SHARDED} tensor=2", marks=pytest.mark.slow)],
)
def test_a_sharded_critic_learns_as_transformers_does(small_model, family, layout):
    """Qwen3's folder has an output layer, which a critic does not import. Llama's is tied."""
    batch, body = oracle.random_batch(), oracle.load(small_model(family)).base_model
    head = torch.nn.Linear(64, 1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    returns = torch.linspace(-1, 2, batch.response_tokens)
    parameters = [*body.parameters(), *head.parameters()]
    adam, expected = torch.optim.Adam(parameters, lr=1e-2, eps=1e-4), []
    for _ in range(3):
        adam.zero_grad()
        (((head(oracle.outputs(body, batch))[:, 0] - returns) ** 2).mean() / 2).backward()
        expected.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
        adam.step()

    batch = batch.with_token_fields(values=torch.zeros_like(returns), returns=returns)
    loss = partial(value_loss, Algorithm(name="ppo", value_clip=None))
    recipe = recipe_for(small_model(family), layout, *LEARNS[:2])
    norms = on_ranks(recipe, lambda rank: [rank.update(batch, loss)["grad_norm"] for _ in range(3)], "critic")
    assert norms == pytest.approx(expected, rel=1e-3)
