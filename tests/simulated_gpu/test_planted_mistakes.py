"""A device mistake that a CPU would never notice fails a test that CI runs."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

LAYOUT = "test_layouts.py::test_a_worker_matches_transformers[portable-bfloat16-qwen3_moe-EP2]"
BROADCAST = "test_runs.py::test_the_portable_layers_broadcast_to_a_dedicated_vllm"

# In each module: what is right, the mistake, and the test.
MISTAKES = {
    "policy/microbatch.py": ("(1, 0)).int().to(device)", "(1, 0)).int()", LAYOUT),
    "policy/routers.py": ("dtype=torch.float64, device=device)", "dtype=torch.float64)", LAYOUT),
    "kernels/chunk.py": ("else 0, device=targets.device)", "else 0)", LAYOUT),
    "models/portable/experts.py": (".int().to(hidden.device, non_blocking=True)", ".int()", LAYOUT),
    "resharding/exchange.py": ("(size, dtype=torch.uint8, device=device)", "(size, dtype=torch.uint8)", BROADCAST),
}


@pytest.mark.slow
@pytest.mark.parametrize("module", MISTAKES)
def test_the_simulated_gpu_catches_it(tmp_path, module):
    right, wrong, test = MISTAKES[module]
    for folder in ("nemo_rl_mg", "recipes", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    file = tmp_path / "nemo_rl_mg" / module
    assert file.read_text().count(right) == 1
    file.write_text(file.read_text().replace(right, wrong))

    command = [sys.executable, "-m", "pytest", f"tests/simulated_gpu/{test}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed" in result.stdout and "WrongDevice" in result.stdout, result.stdout[-3000:]
