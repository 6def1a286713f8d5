import json
import os
import re
import subprocess

import pytest

from nemo_rl_mg.commands.submit import script
from nemo_rl_mg.errors import InputError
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
    assert (status, mode, token_length) == (0, "token", "64")
    assert arguments[0] == f"--container-image={NASTY}"
    assert arguments[-4:] == overrides
    assert not (tmp_path / "ran").exists()
    assert "--mem" not in text
    with pytest.raises(InputError, match="comment"):
        run_script(['slurm.options={comment: "a\\ntouch ran"}'])


@pytest.mark.parametrize(
    ("status", "saves", "requeues"),
    [(75, True, True), (124, True, True), (75, False, False), (0, True, False), (1, True, False)],
)
def test_a_job_is_requeued_only_if_it_stopped_early_and_got_somewhere(run_script, tmp_path, status, saves, requeues):
    save = "mkdir -p run/checkpoints/step_000001" if saves else "true"
    assert run_script([], f"{save}; exit {status}")[1] == status
    assert (tmp_path / "requeued").exists() == requeues


def test_a_run_that_stopped_early_is_requeued_even_if_srun_had_to_kill_another_node(run_script, tmp_path):
    stops = "mkdir -p run/checkpoints/step_000001 run/logs/job-7-0; touch run/logs/job-7-0/stopped"
    assert run_script([], f"{stops}; exit 137")[1] == 75
    assert (tmp_path / "requeued").exists()


def test_srun_runs_one_unbound_task_on_a_node_and_ends_with_the_first_failure(run_script, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert run_script([], 'test -z "$SLURM_CPUS_PER_TASK"')[1] == 0
    arguments = (tmp_path / "arguments").read_text().split("\0")
    assert {"--ntasks-per-node=1", "--cpu-bind=none", "--kill-on-bad-exit=1"} <= set(arguments)


def on_gpus(options):
    return ["cluster={device: cuda, nodes: 2, devices_per_node: 2}", f"slurm.options={json.dumps(options)}"]


@pytest.mark.parametrize(
    ("options", "dropped"),
    [
        ({"gres": "gpu:h100:2"}, {"gpus-per-node"}),
        ({"gres": "scratch:100,gpu:2"}, {"gpus-per-node"}),
        ({"gres": "gpu_memory:100"}, set()),
        ({"gpus_per_task": 2, "cpus_per_task": 8}, {"gpus-per-node"}),
        ({"tres-per-task": "cpu=8,gres/gpu=2"}, {"gpus-per-node"}),
        ({"gpus": 4, "ntasks": 4}, {"gpus-per-node", "ntasks-per-node"}),
        ({"exclusive": False, "mem-per-gpu": "80G"}, {"exclusive", "mem"}),
        ({"oversubscribe": True, "mem-per-cpu": False}, {"exclusive"}),
    ],
)
def test_our_options_give_way_to_a_users_that_conflict_with_them(run_script, options, dropped):
    text, _ = run_script(on_gpus(options))
    names = set(re.findall(r"^#SBATCH --([a-z-]+)", text, re.MULTILINE))
    assert {"gpus-per-node", "ntasks-per-node", "exclusive", "mem"} - names == dropped


@pytest.mark.parametrize("options", [{"gres": "gpu:h100"}, {"gpus-per-task": 1}, {"gpus": 2}, {"gpus-per-node": "a:1"}])
def test_options_that_give_too_few_gpus_are_refused(run_script, options):
    with pytest.raises(InputError, match="gives each node 1 of the 2 GPUs"):
        run_script(on_gpus(options))


def test_a_job_that_shares_nodes_is_told_to_ask_for_cpus(run_script, caplog):
    run_script(["slurm.options={exclusive: false, cpus-per-task: 8}"])
    assert "only one CPU" not in caplog.text
    run_script(["slurm.options={exclusive: false}"])
    assert "only one CPU" in caplog.text
