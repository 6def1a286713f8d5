"""One whole run, of two data-parallel ranks and two replicas of the default engine, and what it leaves."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import load_recipe
from tests.support import offline, oracle, runs

STEPS = 8


@pytest.fixture(scope="module")
def done(small_model, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("training"), small_model("llama")
    sections = {
        "cluster": {"devices_per_node": 2},
        "algorithm": {"kl_coef": 0.01},
        "train": {"steps": STEPS},
        "generation": {"temperature": 1.3},
        "output": {"save_every": 1, "keep_last": None, "profile_step": 2},
        "tracking": {"tensorboard": True},
    }
    recipe = runs.write_recipe(folder, model, **sections)
    prefix = [*offline.PREFIX, folder / "attempts"] if offline.is_possible() else []
    result = runs.command("train", recipe, prefix=prefix)
    return SimpleNamespace(recipe=recipe, model=model, run=folder / "run", result=result, attempts=folder / "attempts")


def batch_of(rows):
    batch = Batch.from_sequences([row["prompt_ids"] for row in rows], [row["response_ids"] for row in rows])
    return batch.with_sequence_fields(advantages=torch.tensor([row["advantage"] for row in rows]))


def test_the_model_learns_and_the_trainer_scores_what_was_sampled(done):
    first, *steps = runs.read_metrics(done.run)
    assert [row["step"] for row in (first, *steps)] == list(range(STEPS + 1))
    assert steps[-1]["validation/reward"] > first["validation/reward"] + 0.3
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    assert steps[0]["train/kl_penalty"] == pytest.approx(0, abs=1e-9)
    assert steps[-1]["train/kl_penalty"] > 0.01
    assert all(row["train/probability_correlation"] > 0.9999 and abs(row["train/gen_kl_error"]) < 1e-6 for row in steps)


def test_the_first_update_is_that_of_plain_transformers(done):
    rows, model = runs.rollouts(done.run, 1), oracle.load(done.model)
    batch = batch_of(rows)
    logprobs = oracle.scores(model, batch, temperature=1.3).logprobs
    torch.testing.assert_close(torch.tensor([value for row in rows for value in row["logprobs"]]), logprobs.detach())
    rewards = torch.tensor([row["reward"] for row in rows]).view(4, 8)
    wanted = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    torch.testing.assert_close(batch["advantages"], wanted.flatten())
    gradients = oracle.gradients(model, -(batch.spread(batch["advantages"]) * logprobs).mean())
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert runs.steps_of(done.run)[0]["train/grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_a_checkpoint_exports_to_the_model_that_sampled_the_next_step(done, tmp_path):
    runs.command("export", done.run / f"checkpoints/step_{STEPS - 1:06}", tmp_path / "hf")
    rows = runs.rollouts(done.run, STEPS)
    logprobs = oracle.scores(oracle.load(tmp_path / "hf"), batch_of(rows), temperature=1.3).logprobs.detach()
    torch.testing.assert_close(logprobs, torch.tensor([v for row in rows for v in row["logprobs"]]), rtol=0, atol=1e-4)
    assert "already exists" in runs.command("export", done.run, tmp_path / "hf", status=2).stderr


def test_the_final_model_scores_in_transformers_what_validation_said(done):
    from transformers import AutoTokenizer

    model, tokenizer = oracle.load(done.run / "hf"), AutoTokenizer.from_pretrained(done.run / "hf")
    reward, rewards = {}, []
    exec(runs.REWARD, reward)
    for line in (done.recipe.parent / "validation.jsonl").read_text().splitlines():
        messages = [{"role": "user", "content": json.loads(line)["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        response = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
        rewards.append(reward["digits"](tokenizer.decode(response, skip_special_tokens=True)))
    assert runs.steps_of(done.run)[-1]["validation/reward"] == pytest.approx(sum(rewards) / len(rewards))


def test_the_run_directory_is_whole_and_its_recipe_runs_again(done):
    assert load_recipe(done.run / "recipe.yaml").model.dtype == "float32"
    assert "has finished" in runs.command("train", done.run / "recipe.yaml").stdout
    assert "model.name" in runs.command("train", done.recipe, f"model.name={done.run / 'hf'}", status=2).stderr
    assert list((done.run / "tensorboard").glob("events.*"))
    trace = json.loads((done.run / "profiles/step_000002/rank_0.json").read_text())
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])


def test_the_terminal_shows_one_line_a_step_and_no_noise(done):
    assert done.result.stderr == ""
    lines = done.result.stdout.splitlines()
    assert sum(line.startswith("step ") for line in lines) == STEPS + 1
    assert len(lines) < STEPS + 11


def test_the_run_tries_no_address_but_loopback(done, tmp_path):
    if not done.attempts.exists():
        pytest.skip("this machine allows no network namespace")
    assert done.attempts.read_text() == "0"
    attempt = "import socket; socket.socket().connect_ex(('192.0.2.1', 80))"  # has no route in the namespace
    runs.subprocess.run([*offline.PREFIX, tmp_path / "attempts", sys.executable, "-c", attempt], check=True)
    assert (tmp_path / "attempts").read_text() == "1"


def test_no_process_outlives_a_killed_driver_and_a_second_run_is_kept_out(small_model, tmp_path):
    recipe = runs.write_recipe(tmp_path, small_model("llama"), train={"steps": 10_000})
    with runs.Running(recipe) as running:
        running.wait_for_step(1)
        assert "another run is using" in runs.command("train", recipe, status=2).stderr
        assert len(running.processes()) > 5
        running.worker("generator-0").suspend()
        running.driver.kill()
        running.finish(-signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", {"tensor": 2, "expert": 2}),
        ("nemotron_h", {"pipeline": 2}),
    ],
)
def test_moe_and_hybrid_models_learn_on_several_ranks(small_model, tmp_path, family, layout):
    recipe = runs.write_recipe(tmp_path, small_model(family), parallel=layout, cluster={"devices_per_node": 2})
    steps = runs.train(recipe, "train.steps=15")
    assert steps[-1]["train/reward"] > steps[0]["train/reward"] + 0.5
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
