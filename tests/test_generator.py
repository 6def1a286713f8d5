"""The public `Policy` and `Generator` together, on two data-parallel ranks or with a dedicated engine."""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from nemo_rl_mg import Generator, InputError, Policy, RunError
from tests.support import oracle

TEMPERATURE = 0.8
STALL_SECONDS = 15
SLOW = pytest.mark.slow
SETTINGS = [
    pytest.param(("transformers", 0), id="transformers-colocated"),
    pytest.param(("vllm", 1), id="vllm-dedicated"),
    pytest.param(("transformers", 1), id="transformers-dedicated", marks=SLOW),
    pytest.param(("vllm", 0), id="vllm-colocated", marks=SLOW),
]


@pytest.fixture(scope="module", params=SETTINGS)
def both(request, small_model, tmp_path_factory):
    backend, dedicated = request.param
    folder = small_model("qwen3_moe", eos_token_id=None, max_position_embeddings=2048)
    recipe = {
        "model": {"name": str(folder)},
        "cluster": {"device": "cpu", "devices_per_node": 2, "stall_seconds": STALL_SECONDS},
        "data": {"max_prompt_tokens": 2000},
        "generation": {
            "backend": backend,
            "dedicated_devices": dedicated,
            "max_new_tokens": 6,
            "temperature": TEMPERATURE,
            "offload": True,
        },
        "optimizer": {"lr": 3e-3},
        "output": {"dir": str(tmp_path_factory.mktemp("run"))},
    }
    with Policy(recipe) as policy, Generator(policy) as generator:
        yield SimpleNamespace(policy=policy, generator=generator, folder=folder, is_default=request.param_index == 0)


def error_against(folder, batch):
    wanted = oracle.scores(oracle.load(folder), batch, TEMPERATURE).logprobs
    return (batch["generator_logprobs"] - wanted).abs().max()


def test_it_samples_from_the_weights_of_the_last_update_or_load(both, tmp_path):
    policy, generator = both.policy, both.generator
    policy.save(tmp_path / "saved")
    before = both.folder
    batch = generator.generate(["a", "bc"], samples_per_prompt=4)
    assert error_against(before, batch) < 1e-4
    for step in range(2):
        policy.update(batch.with_sequence_fields(advantages=torch.linspace(-1, 1, 8)), oracle.plain_loss)
        batch = generator.generate(["a", "bc"], samples_per_prompt=4)
        policy.export(after := tmp_path / str(step))
        assert error_against(after, batch) < 1e-4
        assert error_against(before, batch) > 0.05
        torch.testing.assert_close(policy.logprobs(batch), batch["generator_logprobs"], rtol=0, atol=1e-4)
        before = after
    policy.load(tmp_path / "saved")
    assert error_against(both.folder, generator.generate(["a"])) < 1e-4


def test_text_messages_and_ids_are_one_prompt_and_no_sample_repeats(both):
    tokenizer = AutoTokenizer.from_pretrained(both.folder)
    messages = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    prompts = ["Hi", messages, ids, np.array(ids), torch.tensor(ids)]
    batches = [both.generator.generate(prompts, 2, max_new_tokens=12) for _ in range(2)]
    responses = []
    for batch in batches:
        assert batch.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
        assert batch.tokens[~batch.is_response].tolist() == ids * 10
        assert batch.response_lengths.max() == 12 and "rewards" not in batch
        own = [tuple(one.tolist()) for one in batch.split_by_sequence(batch.tokens[batch.is_response])]
        assert both.generator.decode(batch) == tokenizer.batch_decode(own, skip_special_tokens=True)
        responses += [one for one in own if len(one) == 12]
    assert len(set(responses)) == len(responses) > 10


def test_a_bad_prompt_is_named_and_costs_nothing(both):
    refused = [
        ("Hi", {}, "must be a list"),
        ([], {}, "must be a list"),
        (["Hi", []], {}, r"prompts\[1\]: it has no tokens"),
        ([[3, 101]], {}, "outside the model's 0 to 100"),
        ([[3.5]], {}, "must be text, messages"),
        ([{"role": "user", "content": "Hi"}], {}, "must be text, messages"),
        ([[3] * 2001], {}, "2001 tokens and 6 new ones"),
        (["Hi"], {"samples_per_prompt": 0}, "samples_per_prompt must be"),
    ]
    for prompts, options, message in refused:
        with pytest.raises(InputError, match=message):
            both.generator.generate(prompts, **options)
    assert len(both.generator.generate(["Hi"])) == 8


def test_a_recipe_that_is_too_long_for_the_model_is_refused_before_an_engine_starts(both, monkeypatch):
    recipe = both.policy.recipe
    monkeypatch.setattr(both.policy, "recipe", recipe.replace(data=recipe.data.replace(max_prompt_tokens=2043)))
    with pytest.raises(InputError, match="must fit in the model's 2048 tokens"):
        Generator(both.policy)


def test_a_cancelled_request_leaves_its_engine(both):
    weight_sync, sampler = both.generator._weight_sync, both.generator._sampler

    def count_steps(worker):
        step = worker.engine.step
        worker.steps = 0

        def slow_step():
            threading.Event().wait(0.05)
            worker.steps += 1
            return step()

        worker.engine.step = slow_step

    def remove_counter(worker):
        del worker.engine.step
        return worker.steps, worker.engine.has_work()

    async def cancel_one():
        with sampler.group(both.policy.recipe.validation, 0, 1, validation_step=0) as group:
            endless = asyncio.create_task(group.sample(np.array([7, 8]), 2000, index=0))
            await group.sample(np.array([7, 8]), 3, index=1)
            endless.cancel()
            with suppress(asyncio.CancelledError):
                await endless
            return await group.sample(np.array([7, 8]), 3, index=2)

    weight_sync.engines.pause()
    weight_sync.engines.workers.call(count_steps)
    weight_sync.send_weights(both.policy.changes)
    assert len(weight_sync.generate(cancel_one()).ids) == 3
    weight_sync.engines.pause()
    steps, has_work = weight_sync.engines.workers.call(remove_counter)[0]
    assert steps >= 6 and not has_work


def test_a_stuck_engine_is_named_with_its_stack_and_replaced(both, caplog, request):
    if not (both.is_default or request.config.getoption("--all")):
        pytest.skip("only --all waits for a second kind of engine to start again")

    def a_kernel_that_never_returns():
        threading.Event().wait()

    engines = both.generator._weight_sync.engines
    engines.pause()
    engines.workers.rank(0).call(lambda worker: setattr(worker.engine, "step", a_kernel_that_never_returns))
    batch = both.generator.generate(["a", "b"], samples_per_prompt=2)
    assert len(batch) == 4 and engines.restarts == 1
    torch.testing.assert_close(both.policy.logprobs(batch), batch["generator_logprobs"], rtol=0, atol=1e-4)
    assert f"generator-0 is stuck: no progress for cluster.stall_seconds, {STALL_SECONDS}. Starting it" in caplog.text
    assert "in a_kernel_that_never_returns" in caplog.text


def test_a_stuck_rank_is_named_and_not_the_peer_that_waits_for_it(both):
    """Last, since it ends the policy."""
    if len(both.policy.workers) == 1:
        pytest.skip("the trainer has one rank")

    def a_loss_that_never_returns(scores, batch):
        if torch.distributed.get_rank() == 1:
            threading.Event().wait()
        return -scores.logprobs

    with pytest.raises(RunError, match=r"(?s)trainer-1 is stuck.*in a_loss_that_never_returns"):
        both.policy.update(oracle.random_batch(), a_loss_that_never_returns)
