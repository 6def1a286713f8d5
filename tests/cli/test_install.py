"""The package as pip installs it, outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support import runs

pytestmark = pytest.mark.slow


@pytest.mark.timeout(3600)
def test_the_quick_start_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        subprocess.run(
            command, check=True, cwd=tmp_path, env=environment | {"NEMO_RL_MG_CACHE": str(tmp_path / "cache")}
        )

    run(sys.executable, "-m", "venv", "venv")
    pip, command = [tmp_path / "venv/bin/pip", "--quiet"], tmp_path / "venv/bin/nemo-rl-mg"
    run(*pip, "wheel", "--no-deps", ROOT)
    for name, source in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+file://{ROOT}")):
        run(*pip, "uninstall", "--yes", "nemo-rl-mg")
        run(*pip, "install", source)
        run(command, "train", "quickstart", "train.steps=1", "train.prompts_per_step=2", f"output.dir={name}")
        assert runs.steps_of(tmp_path / name)[0]["train/token_mult_prob_error"] < 1.001
        assert (tmp_path / name / "hf/model.safetensors").exists()
