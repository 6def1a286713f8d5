import pytest
import torch

from tests.support import oracle
from tests.support.workers import on_ranks, recipe_for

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
