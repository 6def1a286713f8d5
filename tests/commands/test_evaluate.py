"""`evaluate` gives a run's own validation values from its export."""

import json

import pytest

from tests.support import runs

SLOW = pytest.mark.slow
SAMPLED = {"temperature": 1.0, "samples_per_prompt": 4, "pass_reward": 0.3}


def evaluate(recipe, *overrides, **options):
    return json.loads(runs.command("evaluate", recipe, *overrides, "--json", **options).stdout)


def validation_of(row):
    return {name: value for name, value in row.items() if name.startswith("validation/")}


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"validation": SAMPLED}),
        pytest.param("qwen3_moe", {"validation": SAMPLED, "generation": {"backend": "vllm"}}, marks=SLOW),
        pytest.param("nemotron_h", {"generation": {"backend": "vllm"}}, marks=SLOW),
    ],
)
def test_it_starts_no_trainer_and_leaves_the_run_as_it_was(small_model, tmp_path, family, sections):
    recipe = runs.write_recipe(tmp_path, small_model(family), **sections)
    wanted = validation_of(runs.train(recipe)[-1])
    run = tmp_path / "run"
    assert wanted != validation_of(runs.read_metrics(run)[0])
    files = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}

    # Neither the training data nor a layout that fits these devices is needed.
    assert evaluate(recipe, f"model.name={run / 'hf'}", "data.train=null", "parallel.pipeline=2") == wanted
    assert all(file.read_bytes() == content for file, content in files.items())
    folder = run / "evaluations/000001"
    assert {log.name for log in folder.glob("logs/*")} == {"generator-0.log", "rewards.log"}
    rewards = [json.loads(line)["reward"] for line in (folder / "samples.jsonl").read_text().splitlines()]
    assert len(rewards) == wanted["validation/samples"]
    assert sum(rewards) / len(rewards) == pytest.approx(wanted["validation/reward"])


@SLOW
@pytest.mark.parametrize("recipe", ["sft-small-moe-cpu", "distill-small-hybrid-cpu"])
def test_it_gives_the_loss_of_a_recipe_that_imitates(tmp_path, recipe):
    runs.command("train", recipe, "train.steps=2", f"output.dir={tmp_path}")
    first, *_, last = map(validation_of, runs.read_metrics(tmp_path))
    assert evaluate(recipe, f"model.name={tmp_path / 'hf'}", f"output.dir={tmp_path}") == pytest.approx(last)
    table = runs.command("evaluate", recipe, f"output.dir={tmp_path}").stdout.splitlines()
    assert f"validation/loss {first['validation/loss']:.6g}" in [" ".join(line.split()) for line in table]
    assert (tmp_path / "evaluations/000002/metrics.json").exists()


def test_it_needs_held_out_prompts(small_model, tmp_path):
    recipe = runs.write_recipe(tmp_path, small_model("llama"))
    assert "data.validation is required" in runs.command("evaluate", recipe, "data.validation=null", status=2).stderr
    assert not (tmp_path / "run").exists()
