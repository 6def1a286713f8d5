import json
import shutil
import sys

import pytest
from safetensors.torch import load_file

from nemo_rl_mg.config import bundled_recipes, load_recipe
from tests.support import oracle, runs
from tests.test_suites.runner import SUITES, Entry, read_suite

RUN = "\nfrom nemo_rl_mg.cli import main\nmain()"
FAULTS = {
    "the advantage's sign is flipped": """
from nemo_rl_mg.trainer import loop
right = loop.with_advantages
loop.with_advantages = lambda *inputs: (batch := right(*inputs)).with_token_fields(advantages=-batch["advantages"])
""",
    "only the first weights are sent": """
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.weight_sync.manager import WeightSyncManager
send = WeightSyncManager._transfer
WeightSyncManager._transfer = lambda self, version: version or send(self, version)
EnginePool.sleep = lambda self: None
""",
}


def test_every_recipe_is_in_the_suite_for_its_device():
    entries = {name: list(read_suite(name).values()) for name in SUITES}
    assert {entry.recipe for suite in entries.values() for entry in suite} == set(bundled_recipes())
    for name, suite in entries.items():
        for entry in suite:
            assert (load_recipe(entry.recipe, entry.overrides).cluster.device == "cuda") == (name == "gpu")


@pytest.mark.parametrize(
    ("rewards", "status", "passes"),
    [([0, 0, 1], 0, True), ([0, 1], 0, False), ([0, 0, 1], 75, False), ([1, 1, 0], 0, False), ([None, 1, 1], 0, False)],
)
def test_a_run_passes_only_if_it_is_whole_and_within_its_gates(tmp_path, rewards, status, passes):
    rows = [json.dumps({"step": step, "train/reward": reward}) + "\n" for step, reward in enumerate(rewards, 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(rows))
    (tmp_path / "hf").mkdir()
    gates = [{"metric": "train/reward", "of": "last", "above": 0.5}]
    verdicts = Entry(recipe="quickstart", overrides=["train.steps=3"], gates=gates).judge(tmp_path, status)
    assert all(holds for holds, _ in verdicts) == passes


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches_a_fault(tmp_path, fault):
    verdicts = read_suite("cpu")["hybrid"].run(tmp_path, command=(sys.executable, "-c", FAULTS[fault] + RUN))
    assert int(verdicts[0][1].split()[0]) > 1, "it must fail by its gates, and not by a crash at the start"
    assert [why for holds, why in verdicts if not holds and "last of validation/reward" in why]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "ppo", "sft", "distill", "fully-sharded"])
def test_a_run_resumes_exactly(tmp_path, name):
    entry, run = read_suite("cpu")[name], tmp_path / "run"
    arguments = [entry.recipe, *entry.overrides, "train.steps=6", "output.save_every=3", f"output.dir={run}"]

    def outcome():
        runs.command("train", *arguments)
        metrics = [{key: value for key, value in row.items() if "timing" not in key} for row in runs.steps_of(run)]
        return metrics, {str(file): file.read_bytes() for file in run.glob("*/*.safetensors")}

    whole = outcome()
    for folder in ("checkpoints/step_000006", "hf"):
        shutil.rmtree(run / folder)
    assert outcome() == whole and len(whole[1]) == 1 + (name == "lora")
    assert "Going on from" in (run / "logs/driver.log").read_text()
    assert (run / "logs/generator-0.log").exists() == (name != "sft")
    runs.command("export", run, tmp_path / "exported")
    oracle.assert_same_tensors(oracle.read_weights(tmp_path / "exported"), oracle.read_weights(run / "hf"), 1e-6)
    if name == "lora":
        adapters = (load_file(folder / "adapter/adapter_model.safetensors") for folder in (tmp_path / "exported", run))
        oracle.assert_same_tensors(*adapters, 0)
        other = f"--model={load_recipe('grpo-small-moe-cpu').model.name}"
        assert "is not the model" in runs.command("export", run, tmp_path / "other", other, status=2).stderr
