"""mypy follows a call across a process boundary."""

import shutil
import subprocess
import sys

from tests.conftest import ROOT

# In a worker's file: a change, and what mypy must then say of the driver's file.
CHANGES = {
    "policy/worker.py": [
        ("def peak_flops(", "def peak_rate(", "policy/handle.py", 'has no attribute "peak_flops"'),
        ("def load(self, folder: Path)", "def load(self, folder: int)", "policy/handle.py", 'Argument 1 to "load"'),
    ],
    "inference/worker.py": [
        ("def take_completions(", "def take(", "inference/replica.py", 'has no attribute "take_completions"'),
    ],
    "weight_sync/sender.py": [
        ("def send(self, verify: bool)", "def send(self, verify: str)", "weight_sync/connection.py", '1 to "send"'),
    ],
}


def test_a_renamed_method_or_a_changed_argument_of_a_worker_fails_where_it_is_called(tmp_path):
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache"]
    if (ROOT / ".mypy_cache").exists():  # which saves a minute
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / "cache")
    for file, changes in CHANGES.items():
        text = (ROOT / "nemo_rl_mg" / file).read_text()
        for old, new, _, _ in changes:
            assert text.count(old) == 1
            text = text.replace(old, new)
        changed = tmp_path / file.replace("/", "-")
        changed.write_text(text)
        command += ["--shadow-file", f"nemo_rl_mg/{file}", changed]

    errors = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    for changes in CHANGES.values():
        for _, _, caller, message in changes:
            assert any(error.startswith(f"nemo_rl_mg/{caller}") and message in error for error in errors), errors
