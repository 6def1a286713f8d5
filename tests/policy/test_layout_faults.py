"""Faults that come with packing and parallelism, and raise no error."""

import dataclasses
import itertools
import shutil

import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.policy.microbatch import lay_out
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, on_ranks, recipe_for

ONE_PACK = "train.tokens_per_microbatch=1000"


def assert_matches_oracle(folder, layout, batch, *overrides, loss=oracle.plain_loss, **scoring):
    gradients = on_ranks(recipe_for(folder, layout, *overrides), lambda rank: rank.gradients(batch, loss, **scoring))
    model = oracle.load(folder)
    wanted = oracle.gradients(model, loss(oracle.scores(model, batch), batch).mean())
    oracle.assert_same_tensors(gradients, wanted, 1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("nemotron_h", ""), ("nemotron_h", "pipeline=2"), ("nemotron_h", "context=2"), ("qwen3_next", "")],
)
def test_nothing_runs_from_one_packed_sequence_into_the_next(small_model, family, layout):
    def after(first):
        return Batch.from_sequences([first[:1], [5], [6, 7]], [first[1:], [8], list(range(9, 90))])

    batches = [after(first) for first in ([3, 4, 5], [50, 60, 70])]  # shorter than the convolution
    one, other = on_ranks(
        recipe_for(small_model(family), layout, ONE_PACK), lambda rank: [*map(rank.logprobs, batches)]
    )
    assert not torch.equal(one[:2], other[:2])
    torch.testing.assert_close(one[2:], other[2:], rtol=0, atol=1e-6)


@pytest.mark.parametrize("layout", ["", "context=2"])
def test_positions_start_again_in_each_sequence_of_a_pack(small_model, layout):
    folder, batch = small_model("qwen3"), oracle.random_batch([(1, 4), (2, 10), (3, 4)])
    batches = [batch.select(torch.tensor(order)) for order in itertools.permutations(range(3))]
    recipe, model = recipe_for(folder, layout, ONE_PACK), oracle.load(folder)
    for one, logprobs in zip(batches, on_ranks(recipe, lambda rank: [*map(rank.logprobs, batches)]), strict=True):
        torch.testing.assert_close(logprobs, oracle.scores(model, one).logprobs.detach(), rtol=1e-4, atol=0)
        # With each token's position as its id, the two must agree.
        numbered = dataclasses.replace(one, tokens=torch.cat([torch.arange(length) for length in one.lengths]))
        for rank in range(recipe.parallel.context):
            laid = lay_out(numbered, recipe, rank, torch.device("cpu"))
            assert torch.equal(laid.positions[laid.counts.T > 0], laid.tokens[laid.counts.T > 0])


@pytest.mark.parametrize("lengths", [((5, 7), (9, 30), (3, 1)), ((14, 2),)], ids=["spread", "all on one rank"])
def test_context_parallelism_does_not_scale_the_gradient_of_kl_and_entropy(small_model, lengths):
    def loss(scores, batch):
        return oracle.plain_loss(scores, batch) + (scores.unfiltered + 4) ** 2 / 2 - scores.entropy

    batch = oracle.random_batch(lengths)
    assert_matches_oracle(small_model("llama"), "context=2", batch, loss=loss, unfiltered=True, entropy=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h_moe"])
def test_no_auxiliary_loss_comes_in_from_the_config(small_model, family):
    batch = oracle.random_batch().with_sequence_fields(advantages=torch.zeros(8))

    def step(rank):
        before, gradients = rank.weights(), rank.gradients(batch)
        rank.update(batch)
        return before, gradients, rank.weights()

    before, gradients, after = on_ranks(recipe_for(small_model(family), "", "optimizer.lr=0.1"), step)
    assert not any(gradient.any() for gradient in gradients.values())
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["", "tensor=2 expert=2", "pipeline=2 model.recompute_activations=true"])
def test_the_auxiliary_loss_and_the_load_are_those_of_the_whole_update(small_model, layout):
    folder, batch = small_model("qwen3_moe"), oracle.random_batch()
    recipe = recipe_for(folder, layout, "model.router_aux_loss_coef=0.5")
    gradients, metrics = on_ranks(recipe, lambda rank: (rank.gradients(batch), rank.worker.routers.metrics()))
    model = oracle.load(folder)
    sequences = batch.tokens.long().split(batch.lengths.tolist())
    by_layer = zip(*(model(ids[None, :-1], output_router_logits=True).router_logits for ids in sequences), strict=True)
    logits = torch.stack([torch.cat(layer) for layer in by_layer])
    loads = torch.nn.functional.one_hot(logits.topk(2).indices, 4).float().mean((1, 2)) * 4
    auxiliary = (loads * logits.softmax(2).mean(1)).sum()
    wanted = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean() + 0.5 * auxiliary)
    oracle.assert_same_tensors(gradients, wanted, 1e-4)
    assert metrics["expert_load_max"] == pytest.approx(loads.max().item())
    assert metrics["router_aux_loss"] == pytest.approx(auxiliary.item(), rel=1e-5)


def test_ranks_with_uneven_or_no_work_do_not_hang(small_model):
    folder, whole = small_model("qwen3_moe"), oracle.random_batch([(9, 200), *[(2, 30)] * 7])
    batches = [whole, whole.select(torch.tensor([3])), whole.select(torch.tensor([], dtype=torch.long))]
    masked = whole.with_token_fields(loss_weights=torch.zeros(410))
    results = on_ranks(recipe_for(folder, "data=2 expert=2"), lambda rank: [*map(rank.gradients, [*batches, masked])])
    for batch, gradients in zip(batches[:2], results, strict=False):
        model = oracle.load(folder)
        wanted = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean())
        oracle.assert_same_tensors(gradients, wanted, 1e-4)
    assert not any(gradient.any() for gradients in results[2:] for gradient in gradients.values())


@pytest.mark.parametrize("tied", [True, False])
def test_padded_vocabulary_rows_take_no_probability_and_stay_out_of_the_export(small_model, tied):
    folder, batch = small_model("qwen3", tie_word_embeddings=tied), oracle.random_batch()

    def with_loud_padding(rank):
        chunk = rank.worker.model.chunks[0]
        head = chunk.shared_embedding_or_output_weight() if tied else chunk.output_layer.weight
        if torch.distributed.get_rank() == 1:
            assert 2 * len(head) > 101
            head.data[101 - len(head) :] = 100
        return rank.logprobs(batch), rank.weights()

    logprobs, weights = on_ranks(recipe_for(folder, "tensor=2"), with_loud_padding)
    torch.testing.assert_close(logprobs, oracle.scores(oracle.load(folder), batch).logprobs.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(weights, oracle.read_weights(folder), rtol=0, atol=0)


@pytest.mark.parametrize("stages", [2, 3])
def test_tied_embeddings_stay_equal_across_stages_and_are_sent_once(small_model, stages):
    folder = small_model("llama")
    recipe = recipe_for(folder, f"pipeline={stages}", "optimizer.lr=0.01")

    def three_steps():
        rank = Rank(recipe)
        for seed in range(3):
            rank.update(oracle.random_batch(seed=seed))
        return rank.worker.model.chunks[0].shared_embedding_or_output_weight(), [
            name for name, _ in rank.worker.model.export_weights()
        ]

    (first, names), *_, (last, _) = run_ranks(stages, lambda: [getattr(x, "data", x) for x in three_steps()])
    assert torch.equal(first, last)
    assert not torch.equal(first, oracle.read_weights(folder)["model.embed_tokens.weight"])
    assert sorted(names) == sorted(oracle.read_weights(folder))


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "nemotron_h_moe", "deepseek_v3"])
def test_freezing_the_router_freezes_nothing_else(small_model, family):
    def step(rank):
        before = rank.weights()
        rank.update(oracle.random_batch())
        return {name for name, tensor in rank.weights().items() if torch.equal(tensor, before[name])}, set(before)

    unchanged, names = on_ranks(
        recipe_for(small_model(family), "", "model.freeze_router=true", "optimizer.lr=0.01"), step
    )
    assert {name for name in unchanged if ".experts." not in name} == {name for name in names if ".gate." in name}


def test_a_layout_leaves_the_parallel_state_as_it_found_it(small_model):
    folder, batch = small_model("qwen3_moe"), oracle.random_batch()
    recipes = [recipe_for(folder, layout) for layout in ("tensor=2", "pipeline=2", "data=2 expert=2")]

    def one_inside_another():
        from megatron.core import parallel_state

        outer, results = Rank(recipes[0]), []
        for recipe in recipes[1:]:
            inner = Rank(recipe)
            results.append((inner.weights(), inner.logprobs(batch)))
            inner.worker.close()
        results.append((outer.weights(), outer.logprobs(batch)))
        outer.worker.close()
        return results, parallel_state.is_initialized()

    results, is_initialized = run_ranks(2, one_inside_another)[0]
    assert not is_initialized
    for weights, logprobs in results:
        torch.testing.assert_close(weights, oracle.read_weights(folder), rtol=0, atol=0)
        torch.testing.assert_close(logprobs, results[0][1], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.2.mlp.experts.3.up_proj.weight", None, ""),
        ("model.norm.weight", None, ""),
        ("model.layers.1.adapter.weight", torch.ones(2), "is not part of the model"),
        ("model.embed_tokens.weight", torch.ones(99, 64), r"has the shape \[99, 64\]"),
    ],
)
def test_a_missing_extra_or_misshapen_weight_is_named(small_model, tmp_path, name, tensor, message):
    shutil.copytree(small_model("qwen3_moe"), tmp_path, dirs_exist_ok=True)
    weights = oracle.read_weights(small_model("qwen3_moe")) | {name: tensor}
    save_file({key: value for key, value in weights.items() if value is not None}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        on_ranks(recipe_for(tmp_path, "pipeline=2"), lambda rank: None)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_next"])
def test_overlapping_the_gather_changes_no_later_update(small_model, family):
    def three_steps(rank):
        return [rank.update(oracle.random_batch(seed=seed))["grad_norm"] for seed in range(3)], rank.weights()

    results = [
        on_ranks(
            recipe_for(small_model(family), f"data=2 overlap_communication={overlaps}", "optimizer.lr=0.01"),
            three_steps,
        )
        for overlaps in ("true", "false")
    ]
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    oracle.assert_same_tensors(results[0][1], results[1][1], 1e-4)


def test_the_portable_scan_keeps_memory_linear_in_the_length():
    from nemo_rl_mg.models.portable.mamba import scan

    def saved_bytes(length):
        sizes = []
        inputs = [torch.rand(1, length, *shape, requires_grad=True) for shape in ((1, 2, 8), (1, 2), (1, 8), (1, 8))]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
            scan(*inputs, torch.zeros(1, length))
        return sum(sizes)

    assert saved_bytes(2560) < 10.5 * saved_bytes(256)
