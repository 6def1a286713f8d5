"""Slurm sites set TMPDIR to paths that are longer than a unix socket's may be."""

import os
import subprocess
import sys

import pytest

from tests.support import runs

IN_A_WORKER = """
import os, sys, tempfile, uuid
from multiprocessing.connection import Listener
from pathlib import Path
import ray
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.distributed.actor import WorkerActor
from nemo_rl_mg.distributed.heartbeat import Deadlines

def open_sockets():
    Listener().close()  # as multiprocessing's resource sharer does
    Listener(f"{os.environ['TMPDIR']}/{uuid.uuid4()}").close()  # where vLLM and its children put theirs
    return os.path.realpath(tempfile.gettempdir())

with ray_reaper.scratch_folder() as scratch:
    ray_loopback.start(scratch, num_cpus=1, num_gpus=0)
    actor = ray.remote(WorkerActor).remote({}, Path(sys.argv[1]), b"key", Deadlines(60, None))
    assert ray.get(actor.run.remote(open_sockets)) == os.environ["TMPDIR"]
    ray.shutdown()
assert not scratch.exists()
"""


@pytest.fixture
def long_tmpdir(tmp_path):
    folder = tmp_path / "t".ljust(149 - len(str(tmp_path)), "t")
    folder.mkdir()
    return folder


def test_ray_and_its_workers_open_sockets_and_keep_their_files_in_tmpdir(long_tmpdir, tmp_path):
    (long_tmpdir / "kept").touch()
    command = [sys.executable, "-c", IN_A_WORKER, tmp_path / "worker.log"]
    result = subprocess.run(command, env=os.environ | {"TMPDIR": str(long_tmpdir)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (long_tmpdir / "kept").exists()  # the clearing up did not follow the worker's link


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "generation.backend=transformers",
        "generation.backend=vllm cluster.devices_per_node=2 generation.tensor_parallel=2",
    ],
)
def test_a_run_with_colocated_engines_trains(small_model, long_tmpdir, tmp_path, settings):
    recipe = runs.write_recipe(tmp_path, small_model("qwen3"), train={"steps": 2})
    steps = runs.train(recipe, *settings.split(), env=os.environ | {"TMPDIR": str(long_tmpdir)})
    assert len(steps) == 2
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
