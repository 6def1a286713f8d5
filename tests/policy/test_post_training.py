"""SFT, PPO and distillation: each loss's gradient, against plain `transformers`."""

from functools import partial

import pytest
import torch

from nemo_rl_mg.algorithms.loss import policy_loss, value_loss
from nemo_rl_mg.config.algorithm import Algorithm
from tests.support import oracle
from tests.support.models import VOCAB
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, on_ranks, recipe_for

CASES = pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ""),
        pytest.param("qwen3_moe", "", marks=pytest.mark.slow),
        pytest.param("nemotron_h", "", marks=pytest.mark.slow),
        pytest.param("llama", "tensor=2 pipeline=2", marks=pytest.mark.slow),
        ("qwen3_moe", "pipeline=2 data=2 expert=2"),
        ("nemotron_h", "tensor=2 context=2"),
    ],
)


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@CASES
def test_sft_has_the_gradient_of_cross_entropy(small_model, family, layout):
    batch, model, loss = (
        oracle.random_batch(),
        oracle.load(small_model(family)),
        partial(policy_loss, Algorithm(name="sft")),
    )
    logits, targets = oracle.outputs(model, batch), batch.tokens[batch.is_response].long()
    expected = oracle.gradients(model, torch.nn.functional.cross_entropy(logits, targets))
    found = on_ranks(recipe_for(small_model(family), layout), lambda rank: rank.gradients(batch, loss))
    oracle.assert_same_tensors(found, expected, 1e-4)


@CASES
@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_distillation_has_the_gradient_of_the_kl_over_the_top_tokens_and_the_rest(
    small_model, family, layout, direction
):
    batch, model = oracle.random_batch(), oracle.load(small_model(family))
    teacher, student = (2 * noise(batch.response_tokens, VOCAB)).softmax(1), oracle.outputs(model, batch).softmax(1)
    top, ids = teacher.topk(8)
    p, q = (
        torch.cat([one.gather(1, ids), one.scatter(1, ids, 0).sum(1, keepdim=True)], 1) for one in (teacher, student)
    )
    p, q = (p, q) if direction == "forward" else (q, p)
    expected = oracle.gradients(model, (p * (p / q).log()).sum(1).mean())
    batch = batch.with_token_fields(top_ids=ids.int(), teacher_logprobs=top.log())
    loss = partial(policy_loss, Algorithm(name="distill", distill_kl=direction))
    found = on_ranks(recipe_for(small_model(family), layout), lambda rank: rank.gradients(batch, loss))
    oracle.assert_same_tensors(found, expected, 1e-4)


@CASES
def test_a_critic_has_the_gradient_of_the_clipped_value_loss(small_model, family, layout):
    batch, model = oracle.random_batch(), oracle.load(small_model(family))
    weight, bias = (noise(1, 64) / 8).requires_grad_(), noise(1).requires_grad_()
    values = oracle.outputs(model.base_model, batch) @ weight[0] + bias
    old, returns = values.detach() + 0.3 * noise(len(values), seed=2), noise(len(values), seed=3)
    clipped = old + (values - old).clamp(-0.2, 0.2)
    expected = oracle.gradients(model, torch.max((values - returns) ** 2, (clipped - returns) ** 2).mean() / 2)
    expected = {name: one for name, one in expected.items() if name != "lm_head.weight"}
    batch, head = (
        batch.with_token_fields(values=old, returns=returns),
        {"weight": weight.detach(), "bias": bias.detach()},
    )

    def gradients(rank):
        last = rank.worker.model.chunks[-1]
        if last.post_process:
            last.output_layer.load_state_dict(head)
        found = rank.gradients(batch, partial(value_loss, Algorithm()))
        heads = [None] * torch.distributed.get_world_size()
        own = last.post_process and {name: one.main_grad for name, one in last.output_layer.named_parameters()}
        torch.distributed.all_gather_object(heads, own)
        return found | heads[-1]

    found = on_ranks(recipe_for(small_model(family), layout), gradients, "critic")
    oracle.assert_same_tensors(found, expected | {"weight": weight.grad, "bias": bias.grad}, 1e-4)


def test_one_rank_of_a_critic_returns_a_value_for_each_response_token(small_model):
    folder, batch = small_model("llama"), oracle.random_batch()
    head = {"weight": noise(1, 64) / 8, "bias": noise(1)}
    hidden = oracle.outputs(oracle.load(folder).base_model, batch).detach()
    expected = hidden @ head["weight"][0] + head["bias"]
    recipe = recipe_for(folder, "context=2")

    def values():
        rank = Rank(recipe, "critic")
        rank.worker.model.chunks[0].output_layer.load_state_dict(head)
        share = rank.share(batch.with_token_fields(slot=torch.arange(batch.response_tokens)))
        return rank.worker.values(share), torch.cat([part["slot"] for part in share])

    (found, slots), (of_other_rank, _) = run_ranks(2, values)
    assert found._fields == ("values",)
    torch.testing.assert_close(found.values, expected[slots], atol=1e-4, rtol=0)
    assert of_other_rank is None


@pytest.mark.parametrize("layout", ["tensor=2 pipeline=2", "data=2 fully_sharded=true"])
def test_a_teacher_gives_its_top_tokens_and_holds_only_weights(small_model, layout):
    batch = oracle.random_batch()
    expected = oracle.outputs(oracle.load(small_model("llama")), batch).log_softmax(1).topk(5)

    def check(rank):
        share = rank.share(batch.with_token_fields(slot=torch.arange(batch.response_tokens)))
        if scores := rank.worker.scores(share, False, {"top_logprobs": 5}):
            slots = torch.cat([part["slot"] for part in share])
            assert scores.top_ids.equal(indices[slots])
            torch.testing.assert_close(scores.top_logprobs, values[slots], atol=1e-4, rtol=0)
        rank.worker.offload("weights", "optimizer")
        return rank.worker.optimizer.gradients() + rank.worker.optimizer.state()

    values, indices = expected.values.detach(), expected.indices
    assert on_ranks(recipe_for(small_model("llama"), layout), check, "teacher") == []
