"""Whole runs of the examples in docs/, and of the presets that need more than a loss."""

import re
import subprocess
import sys

import pytest

from tests.support import oracle, runs
from tests.support.pages import DOCS

pytestmark = pytest.mark.slow


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["data.md", "rewards.md", "algorithms.md", pytest.param("agents.md", marks=pytest.mark.slow)]
)
def test_a_pages_first_example_runs(small_model, tmp_path, page):
    smaller = f'nemo-rl-mg() {{ {" ".join(runs.COMMAND)} "$@" model.name={small_model("llama")}; }}\n'
    subprocess.run(["bash", "-e", "-c", smaller + blocks(page, "bash")[0]], cwd=tmp_path, check=True)
    assert runs.steps_of(next(tmp_path.glob("runs/*")))[0]["train/samples"] == 64


def test_a_loop_of_ones_own_runs(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks("python.md", "python")[1], {}
    exec(code.replace('"quickstart"', f'"quickstart", ["model.name={small_model("llama")}"]'), names)
    gains = names["batch"].sum_by_sequence(names["after"] - names["before"])
    assert gains[0] > 0 > gains[1]
    exported = oracle.scores(oracle.load(tmp_path / "exported"), names["batch"]).logprobs
    assert exported.tolist() == pytest.approx(names["after"].tolist(), abs=1e-4)


def test_the_generators_example_runs(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks("python.md", "python")[2], {}
    exec(code.replace('"quickstart"', f'"quickstart", ["model.name={small_model("llama")}"]'), names)
    assert len(set(names["texts"])) == 4


@pytest.mark.parametrize("name", ["dapo", "reinforce_pp"])
def test_a_preset_that_changes_the_loop_learns(small_model, tmp_path, name):
    recipe = runs.write_recipe(tmp_path, small_model("llama"), algorithm={"name": name, "kl_coef": 0.001})
    # The task rewards long responses, which the usual penalty would outweigh.
    steps = runs.train(recipe, "train.steps=12", "train.updates_per_step=2", "algorithm.overlong_penalty=0.05")
    assert steps[-1]["train/reward"] > steps[0]["train/reward"] + 0.4


def test_the_example_of_a_whole_loop_learns_in_under_fifty_lines(tmp_path):
    example = DOCS.parent / "recipes/examples/own_loop.py"
    output = subprocess.check_output([sys.executable, example, "grpo-small-hybrid-cpu"], cwd=tmp_path, text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[0] == pytest.approx(0.6931) and losses[-1] < 0.2 and len(example.read_text().splitlines()) < 50
    assert (tmp_path / "dpo-model/model.safetensors").exists()


def test_the_example_of_a_whole_grpo_loop_learns(tmp_path):
    example = DOCS.parent / "recipes/examples/own_grpo.py"
    output = subprocess.check_output([sys.executable, example, "grpo-small-hybrid-cpu"], cwd=tmp_path, text=True)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    print(rewards)
    assert rewards[0] < 0.15 and rewards[-1] > 0.5
    assert (tmp_path / "grpo-model/model.safetensors").exists()


def run_tutorial(folder, steps, shorter):
    """Gives what the commands of these steps print, each followed by its exit status. `shorter` adds overrides."""
    sections = (DOCS / "tutorial.md").read_text().split("\n## ")
    script = "".join(re.findall(r"```bash\n(.*?)```", "".join(sections[step] for step in steps), re.DOTALL))
    for words, overrides in shorter.items():
        script = script.replace(words, f"{words} {overrides}")
    command = f'nemo-rl-mg() {{ {" ".join(runs.COMMAND)} "$@" 2>&1; echo "[$1: $?]"; }}\n'
    output = subprocess.check_output(["bash", "-c", command + script], cwd=folder, text=True)
    print(output)
    return output, re.findall(r"^\[[\w-]+: (\d+)\]$", output, re.MULTILINE)


def test_the_tutorials_commands_run(tmp_path):
    shorter = {"train quickstart": "train.steps=1 validation.max_prompts=2"}
    output, statuses = run_tutorial(tmp_path, [1, 4, 5, 6, 7], shorter)
    assert set(statuses) == {"0"}
    assert all(part in output for part in ("report.html", "It fits", "pass  log-probs", "#SBATCH --account=mine"))


def test_the_tutorials_wrong_reward_is_found_and_mended_and_then_teaches(tmp_path):
    output, statuses = run_tutorial(tmp_path, [2, 3], {"train.steps=2": "validation.max_prompts=2"})
    assert statuses == ["0", "1", "1", "0", "0", "0", "0"]  # an audit exits with 1 if it finds anything
    quoted = [line for block in blocks("tutorial.md", "text") for line in block.splitlines() if line != "..."]
    quoted += ["every sample has the reward 0, so the reward teaches nothing", "The reward is right on all 464 rows."]
    assert [line for line in quoted if line not in output] == []
    assert "Raised most" in output and "Lowered most" not in output
    held_out = [row["validation/reward"] for row in runs.read_metrics(tmp_path / "runs/mended") if row["step"] % 4 == 0]
    assert held_out[0] == 0 and held_out[-1] > 0.5
