"""What the policy does for a generator and for an algorithm."""

import gc
from functools import partial

import pytest
import torch

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.loss import policy_loss
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.algorithm import PRESETS
from nemo_rl_mg.policy.microbatch import Microbatch
from tests.support import oracle
from tests.support.engines import generate, sync, worker_for
from tests.support.workers import on_ranks, recipe_for

# The others need a critic, a teacher or demonstrations, and are in test_post_training.py and the nightly suite.
FROM_REWARDS = [name for name in PRESETS if name not in ("ppo", "sft", "distill")]


def rollout_batch(folder, noise=0.0):
    """With rewards, of which one group's are equal, and the log-probs of an old policy and a generator."""
    batch, random = oracle.random_batch(), torch.Generator().manual_seed(0)
    logprobs = oracle.scores(oracle.load(folder), batch).logprobs.detach()
    names = "old_logprobs", "generator_logprobs", "reference_logprobs", "old_unfiltered"
    fields = {name: logprobs + noise * torch.randn(len(logprobs), generator=random) for name in names}
    rewards = torch.tensor([1.0, 0, 0.5, 1, 0.3, 0.3, 0, 1])
    batch = Batch(batch.tokens, batch.is_response, batch.lengths, torch.tensor([5, 5, 5, 1, 9, 9, 1, 1]))
    batch = batch.with_token_fields(lags=torch.zeros(len(logprobs)), **fields)
    return batch.with_sequence_fields(rewards=rewards, finished=torch.ones(8, dtype=torch.bool))


def update_of(batch, recipe):
    (part,) = minibatches(with_advantages(batch, recipe), recipe)
    return part, partial(policy_loss, recipe.algorithm)


@pytest.mark.parametrize(
    "layout",
    [
        "train.tokens_per_microbatch=1000",
        "train.tokens_per_microbatch=1",
        "context=2",
        "data=2",
        "data=2 train.tokens_per_microbatch=90",
    ],
)
def test_every_preset_gives_the_gradient_of_transformers(small_model, layout):
    folder, updates = small_model("llama"), {}
    for name in FROM_REWARDS:
        algorithm = {"name": name, "kl_coef": 0.1, "entropy_coef": 0.05}
        recipe = load_recipe({"model": {"name": "a/b"}, "algorithm": algorithm, "generation": {"max_new_tokens": 64}})
        updates[name] = update_of(rollout_batch(folder, noise=0.2), recipe)
    results = on_ranks(
        recipe_for(folder, layout),
        lambda rank: [rank.gradients(*one, unfiltered=True, entropy=True) for one in updates.values()],
    )
    for (batch, loss), gradients in zip(updates.values(), results, strict=True):
        model = oracle.load(folder)
        wanted = oracle.gradients(model, loss(oracle.scores(model, batch), batch)[0] @ batch["loss_weights"])
        oracle.assert_same_tensors(gradients, wanted, 1e-4)


@pytest.mark.parametrize("name", FROM_REWARDS)
def test_every_preset_learns_to_write_low_ids(small_model, name):
    recipe = recipe_for(
        small_model("llama"),
        "train.tokens_per_microbatch=1000",
        f"algorithm.name={name}",
        "optimizer.lr=3e-3",
        "train.updates_per_step=2",
    )

    def learn(rank):
        worker, history = worker_for(recipe), []
        prompts = [[10 + index // 8] for index in range(32)]
        for _ in range(8):
            sync(worker, rank.weights())
            completions = generate(worker, prompts, length=4)
            rewards = torch.tensor([(one.ids < 30).sum() / 4 for one in completions])
            batch = Batch.from_sequences(prompts, [one.ids for one in completions], torch.arange(32) // 8)
            sampled = torch.cat([torch.from_numpy(one.logprobs) for one in completions])
            batch = batch.with_token_fields(
                generator_logprobs=sampled, old_logprobs=rank.logprobs(batch), lags=0 * sampled
            )
            for part in minibatches(with_advantages(batch.with_sequence_fields(rewards=rewards), recipe), recipe):
                rank.update(part, partial(policy_loss, recipe.algorithm))
            history.append(rewards.mean().item())
        return history

    history = on_ranks(recipe, learn)
    assert history[-1] > history[0] + 0.4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "nemotron_h_moe"])
def test_the_savings_do_less_work_for_the_same_gradient(small_model, family):
    def gradients_and_tokens(is_on):
        recipe = recipe_for(
            folder,
            "",
            f"train.skip_idle_work={is_on[0]}",
            f"train.share_prompts={is_on[1]}",
            "train.tokens_per_microbatch=200",
        )

        def measure(rank):
            batch = rollout_batch(folder)
            del batch.per_token["old_logprobs"]
            batch = batch if is_on[0] else batch.with_token_fields(old_logprobs=rank.logprobs(batch))
            update = update_of(batch, recipe)
            return rank.gradients(*update), rank.update(*update)["sums"]["computed_tokens"]

        return on_ranks(recipe, measure)

    folder = small_model(family)
    (wanted, most), *others = map(gradients_and_tokens, [(False, False), (True, False), (False, True)])
    distinct = oracle.distinct_inputs(oracle.random_batch())
    assert (most, [tokens for _, tokens in others]) == (157, [157 - 68 - 11 - 16, distinct])
    for gradients, _ in others:
        oracle.assert_same_tensors(gradients, wanted, 1e-4)


def test_the_reference_stays_the_initial_model_and_is_never_filtered(small_model):
    folder, batch = small_model("llama"), oracle.random_batch()
    overrides = "algorithm.kl_coef=0.1", "generation.top_k=2", "generation.temperature=0.7", "optimizer.lr=0.01"

    def before_and_after(rank):
        before = rank.logprobs(batch), rank.logprobs(batch, unfiltered=True)
        rank.update(batch)
        moved = rank.logprobs(batch, unfiltered=True)
        return *before, rank.logprobs(batch, reference=True), moved, rank.logprobs(batch, unfiltered=True)

    filtered, unfiltered, reference, moved, still = on_ranks(recipe_for(folder, "data=2", *overrides), before_and_after)
    wanted = oracle.scores(oracle.load(folder), batch, 0.7).logprobs.detach()
    torch.testing.assert_close([unfiltered, reference], [wanted, wanted], rtol=1e-4, atol=0)
    assert (filtered > wanted).all()
    assert torch.equal(moved, still) and not torch.allclose(moved, wanted, atol=0.01)


def test_weights_that_are_sent_straight_after_a_step_are_the_new_ones(small_model):
    def step(rank):
        return rank.update(oracle.random_batch()) and rank.weights()

    results = [
        on_ranks(recipe_for(small_model("qwen3"), layout, "optimizer.lr=0.1", "optimizer.eps=0.01"), step)
        for layout in ("data=2", "")
    ]
    oracle.assert_same_tensors(*results, 1e-5)


ROUTED_LAYOUTS = [
    "train.packing=false",
    "tensor=2 expert=2",
    "context=2 expert=2",
    "pipeline=2 virtual_pipeline=2 model.recompute_activations=true",
]
OTHER_ROUTERS = ["qwen3_5_moe", "nemotron_3", "glm4_moe", "gpt_oss", "kimi_k25", "minimax_m2", "glm_moe_dsa"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", layout) for layout in ROUTED_LAYOUTS]
    + [pytest.param(family, "pipeline=2", marks=pytest.mark.slow) for family in OTHER_ROUTERS],
)
def test_forced_routes_land_on_their_token_and_layer_and_routers_still_learn(small_model, family, layout):
    folder, plain = small_model(family), oracle.random_batch()
    model = oracle.load(folder)
    layers = model.get_decoder().layers
    chances = torch.rand(len(plain.tokens), len(layers), 4, generator=torch.Generator().manual_seed(0))
    routes = chances.topk(2).indices.short()
    by_sequence, firsts = routes.split(plain.lengths.tolist()), {}
    for own, group in zip(by_sequence, plain.groups.tolist(), strict=True):
        own[:group] = firsts.setdefault(group, own[:group])  # a group's number is its prompt's length
    batch = Batch(plain.tokens, plain.is_response, plain.lengths, plain.groups, {}, plain.per_sequence, routes)
    gradients = on_ranks(recipe_for(folder, layout, "generation.backend=vllm"), lambda rank: rank.gradients(batch))

    def force(queue, gate, inputs, output):
        chosen = next(queue)
        logits = output[0].gather(1, chosen)
        if family.startswith(("qwen", "gpt")):
            return output[0], logits.softmax(1), chosen
        scale = getattr(gate, "routed_scaling_factor", 1.0)
        return output[0], scale * logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True), chosen

    for index, layer in enumerate(layers):
        for module in layer.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(partial(force, iter([own[:, index].long() for own in by_sequence])))
    wanted = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean())
    oracle.assert_same_tensors(gradients, wanted, 1e-4)
    assert any(name.endswith((".gate.weight", ".router.weight")) and one.any() for name, one in gradients.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_frees_the_memory_and_changes_no_update(small_model, dtype):
    def three_steps(offloads, rank):
        for seed in range(3):
            rank.update(oracle.random_batch(seed=seed))
            if offloads:
                rank.worker.offload("optimizer")
                rank.weights()
                rank.worker.offload("optimizer", "weights")
                tensors = [x for p in rank.worker.model.chunks[0].parameters() for x in (p, p.main_grad)]
                for part in rank.worker.optimizer.parts:
                    tensors += [*part.get_parameters(), *(x for s in part.optimizer.state.values() for x in s.values())]
                assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 0
                rank.worker.offload()
        return rank.weights()

    recipe = recipe_for(small_model("qwen3_moe"), "data=2 expert=2", "optimizer.lr=0.01", f"model.dtype={dtype}")
    torch.testing.assert_close(
        *(on_ranks(recipe, partial(three_steps, offloads)) for offloads in (True, False)), rtol=0, atol=0
    )


def test_no_micro_batch_outlives_its_update(small_model):
    def microbatches_left(rank):
        rank.update(oracle.random_batch())
        gc.collect()
        return sum(type(thing) is Microbatch for thing in gc.get_objects())

    assert on_ranks(recipe_for(small_model("qwen3_moe")), microbatches_left) == 0


def test_a_gradient_that_is_not_finite_skips_the_update_and_is_counted(small_model):
    def with_one_bad_step(rank):
        before, batch = rank.weights(), oracle.random_batch()
        bad = rank.update(batch.with_sequence_fields(advantages=torch.tensor([torch.nan, *[1.0] * 7])))
        torch.testing.assert_close(rank.weights(), before, rtol=0, atol=0)
        return bad["skipped_updates"], rank.update(batch)["skipped_updates"]

    assert on_ranks(recipe_for(small_model("llama"), "data=2"), with_one_bad_step) == (1, 0)


def test_the_step_is_adamw_on_the_clipped_gradient_with_warm_up(small_model):
    folder, batches = small_model("qwen3"), [oracle.random_batch(seed=seed) for seed in range(3)]
    recipe = recipe_for(
        folder,
        "tensor=2",
        "optimizer.lr=0.01",
        "optimizer.eps=0.001",
        "optimizer.warmup_steps=2",
        "optimizer.warmup_start_lr=0.002",
    )
    rates, weights = on_ranks(recipe, lambda rank: ([rank.update(batch)["lr"] for batch in batches], rank.weights()))
    assert rates == pytest.approx([0.002, 0.006, 0.01])
    model = oracle.load(folder)
    for rate, batch, optimizer in zip(
        rates, batches, [torch.optim.AdamW(model.parameters(), eps=0.001, weight_decay=0)] * 3, strict=True
    ):
        optimizer.zero_grad()
        oracle.plain_loss(oracle.scores(model, batch), batch).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    oracle.assert_same_tensors(weights, model.state_dict(), 1e-5)
