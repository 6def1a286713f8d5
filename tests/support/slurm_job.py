"""The jobs that tools/test-slurm submits, and what must become of each."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nemo_rl_mg.commands.submit import script
from tests.support import runs
from tests.support.models import save_model

COMMENT = 'it\'s "text" # $(id) \\'
SLOW = "import time\ndef centred(batch):\n    time.sleep(6)\n    return batch['rewards'] - batch['rewards'].mean()\n"
ENDED = ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")
RESOURCE_OPTIONS = [
    {},
    {"gres": "gpu:fake:2"},
    {"gpus": "fake:4"},
    {"gpus-per-task": 2, "cpus-per-task": 1},
    {"gpus-per-task": "fake:1", "ntasks-per-node": 2, "export": "NONE"},
    {"exclusive": False, "cpus-per-task": os.cpu_count(), "mem-per-cpu": 100},
    {"exclusive": False, "cpus-per-gpu": os.cpu_count() // 2, "mem-per-gpu": 100},
]
# In place of `nemo-rl-mg node`, since the GPUs are not real.
SURVEY = """#!/bin/bash
echo "Task: $(nproc) CPUs, GPUs $CUDA_VISIBLE_DEVICES, $RAY_AUTH_MODE"
"""


class Job:
    def __init__(self, folder, output):
        self.number, self.run = re.search(r"batch job (\d+)", output)[1], folder / "run"

    def field(self, form):
        command = ["squeue", "--noheader", "--states=all", f"--job={self.number}", f"--format={form}"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    @property
    def log(self):
        file = self.run / f"logs/slurm-{self.number}.log"
        return file.read_text() if file.exists() else ""

    def wait_until(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.field("%T") in ENDED
            if condition():
                return
            assert not has_ended and time.monotonic() < deadline, self.log
            time.sleep(1)

    def wait_for_end(self, seconds=900):
        self.wait_until(lambda: self.field("%T") in ENDED, seconds)
        return self.field("%T")

    def wait_for_step(self):
        done = len(runs.steps_of(self.run))
        self.wait_until(lambda: len(runs.steps_of(self.run)) > done)

    def processes(self, node):
        for process in psutil.process_iter(["environ", "name", "cmdline"]):
            environment = process.info["environ"] or {}
            place = environment.get("SLURM_JOB_ID"), environment.get("SLURM_STEP_ID"), environment.get("SLURM_NODEID")
            if place == (self.number, "0", str(node)):
                yield process

    def process(self, node, is_wanted):
        return next(process for process in self.processes(node) if is_wanted(process.info))


def submit(folder, model, steps, save_every=1000, **slurm):
    folder.mkdir()
    (folder / "slow.py").write_text(SLOW)
    sections = {
        "cluster": {"nodes": 2},
        "algorithm": {"advantage": "slow.py:centred"},
        "train": {"steps": steps},
        "output": {"save_every": save_every},
        "slurm": slurm,
    }
    return Job(folder, runs.command("submit", runs.write_recipe(folder, model, **sections), cwd=folder).stdout)


def wait_for_ray_to_go():
    """The namespace holds only our processes."""

    def is_running(process):
        is_ray = process.info["name"].startswith(("raylet", "gcs_server", "ray::"))
        return is_ray and process.info["status"] != psutil.STATUS_ZOMBIE

    runs.wait_until(lambda: not any(map(is_running, psutil.process_iter(["name", "status"]))), 60)


def resources(folder, model):
    """Each node runs one task, which has all of its CPUs and both of its GPUs."""
    recipe = runs.write_recipe(folder, model, cluster={"device": "cuda", "nodes": 2, "devices_per_node": 2})
    (folder / "run/logs").mkdir(parents=True)
    (folder / "survey").write_text(SURVEY)
    (folder / "survey").chmod(0o755)
    for options in RESOURCE_OPTIONS:
        text = script.write(str(recipe), [f"slurm.options={json.dumps(options)}"])
        text = text.replace(sys.executable, str(folder / "survey"))
        if "export" in options:  # which would hide where this Slurm's configuration is
            text = text.replace("\ncd ", f"\nexport SLURM_CONF={os.environ['SLURM_CONF']}\ncd ", 1)
        result = subprocess.run(["sbatch"], input=text, capture_output=True, text=True)
        assert result.returncode == 0, (options, result.stderr)
        job = Job(folder, result.stdout)
        assert job.wait_for_end(120) == "COMPLETED", (options, job.log)
        tasks = re.findall(r"Task: (\d+) CPUs, GPUs \d,\d, token", job.log)
        assert tasks == [str(os.cpu_count())] * 2, (options, job.log)


def signals(folder, model):
    """A signal to every node's task saves the last step, and the job is requeued to go on from it."""
    job = submit(folder, model, steps=1000)
    for count, name in enumerate(("USR1", "TERM", "INT"), start=1):
        job.wait_for_step()
        subprocess.run(["scancel", f"--signal={name}", job.number], check=True)
        job.wait_until(lambda: job.field("%T") == "PENDING")
        step = int(re.search(rf"Stopped by SIG{name} after step (\d+)", job.log)[1])
        assert step == len(runs.steps_of(job.run)), job.log
        assert (job.run / f"checkpoints/step_{step:06}/state.json").exists(), job.log
        assert job.log.count("Going on from") == count - 1, job.log
        wait_for_ray_to_go()
    subprocess.run(["scancel", job.number], check=True)


def every_process(folder, model):
    """As from a Slurm that tracks processes by cgroup, and so reaches Ray's on every node too."""
    os.environ["SPT_NOENV"] = "1"  # or a worker's new title hides its environment
    job = submit(folder, model, steps=1000)
    job.wait_for_step()
    processes = [*job.processes(0), *job.processes(1)]
    assert [process.info["name"] for process in processes].count("raylet") == 2
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    job.wait_until(lambda: job.field("%T") == "PENDING")
    step = int(re.search(r"Stopped by SIGTERM after step (\d+)", job.log)[1])
    assert step > 0 and (job.run / f"checkpoints/step_{step:06}/state.json").exists(), job.log
    wait_for_ray_to_go()

    # Cancelled, as at a pre-emption: the job's script and srun get SIGTERM too.
    job.wait_for_step()
    subprocess.run(["scancel", job.number], check=True)
    job.wait_for_end(120)
    step = len(runs.steps_of(job.run))
    assert (job.run / f"checkpoints/step_{step:06}/state.json").exists(), job.log
    wait_for_ray_to_go()


def early_signal(folder, model):
    """While the second node starts Ray, there is nothing to save or to requeue for."""
    job = submit(folder, model, steps=1000)

    def is_ray_start(info):
        return "ray.scripts.scripts" in (info["cmdline"] or ())

    job.wait_until(lambda: any(is_ray_start(process.info) for process in job.processes(1)))
    ray_start = job.process(1, is_ray_start)
    ray_start.suspend()  # so that it doesn't end by itself, as when the head has gone
    subprocess.run(["scancel", "--signal=USR1", job.number], check=True)
    assert job.wait_for_end(120) == "FAILED", job.log
    details = subprocess.run(["scontrol", "show", "job", job.number], capture_output=True, text=True).stdout
    assert " ExitCode=75:0" in details, details + job.log
    assert not ray_start.is_running()
    wait_for_ray_to_go()


def failures(folder, model):
    """The job fails without waiting for Slurm's SIGKILL, is not requeued, and leaves no Ray behind."""
    victims = {
        "second-task": (1, lambda info: "node" in info["cmdline"], "Node 1 of the job"),
        "second-raylet": (1, lambda info: info["name"] == "raylet", "raylet on localhost has died"),
        "first-task": (0, lambda info: "node" in info["cmdline"], "task 0: Killed"),
    }
    folder.mkdir()
    for name, (node, is_victim, message) in victims.items():
        job = submit(folder / name, model, steps=1000, save_every=1)
        job.wait_until((job.run / "checkpoints/step_000001").exists)  # which would allow a requeue
        job.process(node, is_victim).kill()
        killed = time.monotonic()
        assert job.wait_for_end(120) == "FAILED", job.log
        print(f"The job ended {time.monotonic() - killed:.0f} s after its {name} was killed.", flush=True)
        assert message in job.log, job.log
        wait_for_ray_to_go()


def time_limit(folder, model):
    """The steps are slowed so that they can't fit in one job. A job has time for some after a slow start."""
    job = submit(folder, model, steps=50, save_every=3, minutes=5, options={"comment": COMMENT})
    assert job.field("%k") == COMMENT
    assert job.wait_for_end(1500) == "COMPLETED", job.log
    assert "Stopped by the time limit" in job.log and "Going on from" in job.log, job.log
    assert [row["step"] for row in runs.steps_of(job.run)] == list(range(1, 51))
    assert (job.run / "hf/model.safetensors").exists()


if __name__ == "__main__":
    work = Path(sys.argv[1])
    checks = {
        check.__name__: check for check in (resources, signals, every_process, early_signal, failures, time_limit)
    }
    small_model = save_model(work / "model", "llama")
    for chosen in sys.argv[2:] or checks:
        checks[chosen](work / chosen, small_model)
        print(f"Passed: {chosen}", flush=True)
