import json
import os
import subprocess

import pytest

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.slurm import script
from tests.support import runs

NASTY = 'it\'s "$(touch ran)" `touch ran`; touch ran #\\'


@pytest.fixture
def run_script(small_model, tmp_path, monkeypatch):
    """In bash, with commands that only record their arguments. tools/test-slurm has the real ones."""
    monkeypatch.chdir(tmp_path)
    recipe = runs.write_recipe(tmp_path, small_model("llama"))
    commands = {
        "squeue": "date -d '+1 hour' +%FT%T",
        "scontrol": 'echo "$1" > requeued',
        "srun": 'printf "%s\\0" "$RAY_AUTH_MODE" "${#RAY_AUTH_TOKEN}" "$@" > arguments; eval "$SRUN"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(overrides, srun="exit 0"):
        text = script.write(str(recipe), overrides)
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SRUN": srun, "SLURM_JOB_ID": "7"}
        return text, subprocess.run(["bash", "-c", text], env=environment).returncode

    return run


def test_a_users_values_stay_text(run_script, tmp_path):
    overrides = [
        f"data.system_prompt={NASTY}\ntouch ran",
        f"output.dir={NASTY}",
        f"slurm.container_image={NASTY}",
        f"slurm.options={json.dumps({'comment': NASTY, 'mem': False})}",
    ]
    text, status = run_script(overrides)
    mode, token_length, *arguments = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert (status, mode, token_length, arguments[0], arguments[-4:]) == (
        0,
        "token",
        "64",
        f"--container-image={NASTY}",
        overrides,
    )
    assert not (tmp_path / "ran").exists()
    assert "--mem" not in text
    with pytest.raises(InputError, match="comment"):
        run_script(['slurm.options={comment: "a\\ntouch ran"}'])


@pytest.mark.parametrize(
    ("status", "saves", "requeues"),
    [(75, True, True), (124, True, True), (75, False, False), (0, True, False), (1, True, False)],
)
def test_a_job_is_requeued_only_if_it_stopped_early_and_got_somewhere(run_script, tmp_path, status, saves, requeues):
    assert run_script([], "mkdir -p run/checkpoints/step_000001; " * saves + f"exit {status}")[1] == status
    assert (tmp_path / "requeued").exists() == requeues
