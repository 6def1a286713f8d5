"""What was written against a release, or stored by one, works unchanged."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import runs
from tests.support.releases import RELEASES, check_out

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    environment = check_out(request.param, folder)
    if environment is None:
        pytest.skip("this copy does not have the release's commit")
    where = [sys.executable, "-c", "import nemo_rl_mg; print(nemo_rl_mg.__file__)"]
    assert subprocess.check_output(where, env=environment, cwd=folder.parent, text=True).startswith(str(folder))
    return folder, environment


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("grpo-small-moe-cpu", "algorithm.kl_coef=0.01 train.updates_per_step=2 generation.top_k=8"),
        ("grpo-small-hybrid-cpu", "generation.backend=vllm"),
        ("ppo-small-hybrid-cpu", "algorithm.critic_warmup_steps=1"),
        ("lora-small-hybrid-cpu", ""),
        ("sft-small-moe-cpu", ""),
        ("distill-small-hybrid-cpu", ""),
    ],
)
def test_its_recipe_gives_the_same_samples_and_gradients_and_its_checkpoint_resumes(release, tmp_path, name, settings):
    folder, environment = release
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    recipe = [folder / f"recipes/{name}.yaml", *settings.split(), "train.steps=3", "output.rollouts=all"]
    runs.command("train", *recipe, "output.save_every=2", f"output.dir={theirs}", env=environment, cwd=tmp_path)
    wanted = runs.steps_of(theirs)
    samples = [[row["response_ids"] for row in runs.rollouts(theirs, step)] for step in (1, 2, 3)]

    def assert_same(run):
        assert [[row["response_ids"] for row in runs.rollouts(run, step)] for step in (1, 2, 3)] == samples
        for row, released in zip(runs.steps_of(run), wanted, strict=True):
            assert row.keys() >= released.keys()
            for name in ("train/grad_norm", "train/critic/grad_norm"):
                if name in released:  # a policy has none while its critic warms up
                    assert row[name] == pytest.approx(released[name], rel=1e-5)

    runs.command("report", theirs, "--where", "finished=true")
    if name.startswith("grpo"):
        rescored = json.loads(runs.command("rescore", theirs, "--json").stdout)
        assert (rescored["samples"], rescored["changes"]) == (sum(map(len, samples)), [])

    runs.command("train", *recipe, f"output.dir={ours}", cwd=tmp_path)
    assert_same(ours)
    subprocess.run(["rm", "-r", theirs / "hf", theirs / "checkpoints/step_000003"], check=True)
    assert "step_000002" in runs.command("train", theirs / "recipe.yaml", cwd=tmp_path).stdout
    assert_same(theirs)


def test_its_example_program_prints_the_same(release, tmp_path):
    folder, environment = release
    command = [sys.executable, folder / "recipes/examples/own_loop.py", "grpo-small-hybrid-cpu"]
    printed = []
    for name, own_environment in (("theirs", environment), ("ours", None)):
        (tmp_path / name).mkdir()
        output = subprocess.check_output(command, cwd=tmp_path / name, env=own_environment, text=True)
        printed.append([float(loss) for loss in re.findall(r"loss (\S+)", output)])
    assert len(printed[0]) == 10 and printed[1] == pytest.approx(printed[0], abs=2e-4)  # it prints four decimals
