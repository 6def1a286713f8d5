"""Fields that stay in the object store, between real engines, teachers and trainer ranks."""

import gc

import pytest
import ray
import torch
from ray._private import internal_api

from nemo_rl_mg import Generator, Policy
from nemo_rl_mg.trainer.models import Models
from tests.support import oracle, runs
from tests.support.workers import recipe_for

pytestmark = pytest.mark.slow


def bytes_in_store():
    # By its address, since another test's Ray may be up too.
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used


def test_a_batch_outlives_its_engine_and_its_ray_and_no_rank_keeps_one(small_model, tmp_path):
    folder = small_model("qwen3_moe", eos_token_id=None)
    settings = "generation.backend=vllm", "generation.top_k=5", "generation.max_new_tokens=6", f"output.dir={tmp_path}"

    def loss(scores, batch):
        is_kept = (batch["kept_ids"] == batch.tokens[batch.is_response, None]).any(1)
        return -scores.logprobs, {"kept": is_kept, "gap": (scores.logprobs - batch["generator_logprobs"]).abs()}

    with Policy(recipe_for(folder, "pipeline=2", *settings)) as policy:
        with Generator(policy) as generator:
            trained, kept = (generator.generate(["a", "bc"], samples_per_prompt=3) for _ in range(2))
        # The engines' processes have been killed.
        both_batches = bytes_in_store()
        metrics = policy.update(trained, loss)
        assert metrics["kept"] == 1 and metrics["gap"] < 1e-4
        gc.disable()
        try:
            del trained
            runs.wait_until(lambda: 0 < bytes_in_store() < 0.6 * both_batches, 30)
        finally:
            gc.enable()

    assert kept["kept_ids"].shape[0] == kept.response_tokens
    model = oracle.load(folder)
    for tokens, routes in zip(*(one.split(kept.lengths.tolist()) for one in (kept.tokens, kept.routes)), strict=True):
        logits = model(tokens[None, :-1].long(), output_router_logits=True).router_logits
        assert routes[:-1].sort().values.equal(torch.stack(logits, 1).topk(2).indices.sort().values.short())


def test_a_teachers_logprobs_reach_ranks_of_another_layout(small_model, tmp_path):
    folder, batch = small_model("qwen3"), oracle.random_batch()
    logprobs, ids = oracle.outputs(oracle.load(folder), batch).log_softmax(1).topk(5)
    batch = batch.with_token_fields(wanted_ids=ids, wanted_logprobs=logprobs.detach())

    def errors(scores, batch):
        gap = (batch["teacher_logprobs"] - batch["wanted_logprobs"]).abs().amax(1)
        return scores.logprobs, {"wrong": (batch["top_ids"] != batch["wanted_ids"]).any(1) | (gap > 1e-4)}

    settings = f"output.dir={tmp_path}", "algorithm.name=distill", f"teacher.model.name={folder}"
    with Policy(recipe_for(folder, "tensor=2", *settings, "algorithm.distill_top_k=5")) as policy:
        with Policy(recipe_for(folder, "data=2", *settings), cluster=policy.cluster, role="teacher") as teacher:
            batch = batch.with_token_fields(**Models(policy, teacher=teacher).teachers_fields(batch))
        assert len(batch.arrays) == 2 * len(batch)
        assert policy.evaluate(batch, errors)["wrong"] == 0


KILLING = """
import os, signal
from pathlib import Path

steps = []
def advantages(batch):
    steps.append(None)
    if len(steps) == 2:  # between this step's generation and its update
        first_line = (Path(__file__).parent / "run/logs/generator-0.log").read_text().partition("Process ")[2]
        os.kill(int(first_line.split()[0]), signal.SIGKILL)
    return batch["rewards"] - batch["rewards"].mean()
"""


def test_a_run_with_a_staleness_trains_on_the_samples_of_an_engine_that_was_killed(small_model, tmp_path):
    (tmp_path / "killing.py").write_text(KILLING)
    sections = {
        "cluster": {"devices_per_node": 2},
        "generation": {"backend": "vllm", "dedicated_devices": 1, "top_k": 20},
        "algorithm": {"advantage": "killing.py:advantages"},
        "optimizer": {"lr": 1e-7},
        "train": {"max_staleness": 2, "steps": 4},
    }
    steps = runs.train(runs.write_recipe(tmp_path, small_model("qwen3_moe"), **sections))
    assert [row["train/generator_restarts"] for row in steps] == [0, 0, 1, 1]
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    # Step 3 trained on tokens from weights that the new engine never had.
    assert min(version for row in runs.rollouts(tmp_path / "run", 3) for version in row["versions"]) < 2
