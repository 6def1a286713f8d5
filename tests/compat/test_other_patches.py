"""The patches to torch, `transformers` and Ray do their jobs. vLLM's are tested through its engine."""

import importlib
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from fractions import Fraction

import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader

from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.compat.torch_checkpoints import running_no_code
from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels

HOLD_A_FILE = "import sys; file = open(sys.argv[1], 'w'); print(flush=True); sys.stdin.read()"


def write_packages_that_fail_to_import(folder, *packages):
    for package in packages:
        (folder / f"{package}.py").write_text(f"raise SystemExit('{package} was imported')")


def test_a_checkpoints_index_may_name_only_its_own_classes_with_the_patch(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(OrderedDict()))  # which Megatron's own, wider list allows
    with running_no_code(), pytest.raises(pickle.UnpicklingError, match=r"collections\.OrderedDict"):
        FileSystemReader(tmp_path).read_metadata()
    assert FileSystemReader(tmp_path).read_metadata() == OrderedDict()


def test_a_checkpoints_objects_are_held_to_plain_data_only_with_the_patch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # not even the user's own setting lifts it
    torch.save(Fraction(1, 2), tmp_path / "object")
    with running_no_code(), pytest.raises(pickle.UnpicklingError, match="Weights only"):
        torch.load(tmp_path / "object", weights_only=False)  # as torch's planner calls it
    assert torch.load(tmp_path / "object", weights_only=False) == Fraction(1, 2)


def test_the_least_time_step_changes_what_mamba_computes_only_without_the_patch(small_model):
    with without_gpu_kernels():
        models = [
            transformers.AutoModelForCausalLM.from_pretrained(small_model("nemotron_h"), time_step_min=least)
            for least in (1e-9, 1.0)
        ]

    def largest_difference():
        first, second = (model(torch.arange(8)[None], use_cache=False).logits for model in models)
        return (first - second).abs().max().item()

    assert largest_difference() > 0.01
    for model in models:
        lift_time_step_clamp(model)
    assert largest_difference() == 0


@pytest.mark.parametrize("package", ["mamba_ssm", "causal_conv1d", "fla"])
def test_a_gpu_kernel_is_hidden_from_transformers_only_while_a_model_is_made(tmp_path, monkeypatch, package):
    write_packages_that_fail_to_import(tmp_path, package)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, package, raising=False)
    with without_gpu_kernels(), pytest.raises(ModuleNotFoundError):
        importlib.import_module(package)
    with pytest.raises(SystemExit, match="was imported"):
        importlib.import_module(package)


@pytest.mark.slow
def test_a_process_on_the_cpu_imports_a_gpu_package_only_without_the_patch(tmp_path):
    write_packages_that_fail_to_import(tmp_path, "transformer_engine", "apex", "mamba_ssm", "causal_conv1d", "fla")

    def run(code):
        return subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)

    prepared = run("from nemo_rl_mg.models import runtime; runtime.prepare('cpu'); import nemo_rl_mg.policy.worker")
    assert prepared.returncode == 0, prepared.stderr
    assert "was imported" in run("import megatron.core").stderr


# These two read only Ray's settings. Without the patch, asking Ray for its address or its cloud would use the network.


def test_ray_is_held_to_loopback_here_and_in_the_processes_that_it_starts(monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    from ray._private import ray_constants

    assert ray_constants.ENABLE_RAY_CLUSTER
    code = "from ray._private import ray_constants; print(ray_constants.ENABLE_RAY_CLUSTER)"
    with ray_loopback.on_loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_rays_daemons_get_a_home_with_a_cluster_config_and_workers_can_find_the_real_one(tmp_path):
    environment = ray_loopback.daemon_environment(tmp_path)
    code = "import os; print(open(os.path.expanduser('~/ray_bootstrap_config.yaml')).read())"
    config = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    assert config.strip() == "{}"
    assert environment[ray_loopback.REAL_HOME] == os.environ["HOME"]


def test_the_reaper_ends_only_the_processes_of_ray_that_use_its_folder(tmp_path):
    processes = []

    def start(file, name):
        command = [sys.executable, "-c", HOLD_A_FILE, file, name]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        processes[-1].stdout.readline()  # the file is open
        return processes[-1]

    try:
        with ray_reaper.scratch_folder() as folder:
            agent = start(folder / "agent.log", "/ray/agent.py")
            agent_of_another_run = start(tmp_path / "agent.log", "/ray/agent.py")
            viewer = start(folder / "viewed.log", "viewer")
        assert agent.wait(timeout=10) < 0
        assert agent_of_another_run.poll() is None
        assert viewer.poll() is None
        assert not folder.exists()
    finally:
        for process in processes:
            process.communicate()
