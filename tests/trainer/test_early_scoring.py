"""Groups that are scored while others are still being sampled get their own values, in their own places."""

import json
import subprocess
import sys

import pytest
import torch

from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.trainer.early_scoring import EarlyScores, score_the_rest
from nemo_rl_mg.trainer.models import Models
from tests.support import oracle
from tests.support.runs import steps_of, write_recipe
from tests.support.workers import recipe_for

pytestmark = pytest.mark.slow


def test_early_and_late_fields_join_in_the_batchs_order(small_model, tmp_path):
    folder, batch = small_model("qwen3"), oracle.random_batch()
    logprobs = oracle.outputs(oracle.load(folder), batch).log_softmax(1).detach()
    settings = f"output.dir={tmp_path}", "algorithm.name=distill", f"teacher.model.name={folder}"
    recipe = recipe_for(folder, *settings, "algorithm.distill_top_k=5", "train.updates_per_step=2")
    with Policy(recipe) as policy, Policy(recipe, cluster=policy.cluster, role="teacher") as teacher:
        models = Models(policy, teacher=teacher)
        early = batch.select(batch.groups == batch.groups.unique()[1])
        batch = score_the_rest(models, batch, EarlyScores(early.groups, models.fields(early)))
        assert torch.equal(batch["top_ids"].long(), logprobs.topk(5).indices)
    sampled = batch.tokens[batch.is_response].long()
    torch.testing.assert_close(batch["old_logprobs"], logprobs.gather(1, sampled[:, None])[:, 0], atol=1e-4, rtol=0)


WAITS_FOR_THE_TRAINER = """
import asyncio
from pathlib import Path

async def reward(solution_str, ground_truth):
    while ground_truth == "last" and not Path({mark!r}).exists():
        await asyncio.sleep(0.1)
    return len(set(solution_str)) / 8
"""
MARKS_SCORING = """
from pathlib import Path
from nemo_rl_mg import train
from nemo_rl_mg.trainer.models import Models

def fields(self, batch, real=Models.fields):
    with open({mark!r}, "a") as file:
        print(len(batch.groups.unique()), file=file)
    return real(self, batch)

if __name__ == "__main__":
    Models.fields = fields
    train({recipe!r})
"""


def test_the_trainer_scores_while_a_group_is_unfinished(small_model, tmp_path):
    recipe = write_recipe(
        tmp_path,
        small_model("qwen3"),
        reward="waits.py:reward",
        data={"validation": None},
        cluster={"devices_per_node": 2},
        generation={"dedicated_devices": 1},
        algorithm={"kl_coef": 0.1},
        train={"steps": 1, "score_early": True, "skip_idle_work": False},
    )
    mark = tmp_path / "scored"
    rows = [{"prompt": f"Count from {row}", "answer": "last" if row == 1 else "soon"} for row in range(4)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "waits.py").write_text(WAITS_FOR_THE_TRAINER.format(mark=str(mark)))
    (tmp_path / "run.py").write_text(MARKS_SCORING.format(mark=str(mark), recipe=str(recipe)))
    subprocess.run([sys.executable, tmp_path / "run.py"], check=True, timeout=600)

    assert mark.read_text().split() == ["3", "1"]
    (step,) = steps_of(tmp_path / "run")
    assert step["train/token_mult_prob_error"] < 1.001
    assert step["train/kl_penalty"] < 1e-6
