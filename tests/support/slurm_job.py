"""The job that tools/test-slurm submits. Its steps are slowed so that they can't fit in one time limit."""

import subprocess
import sys
from pathlib import Path

from tests.support import runs
from tests.support.models import save_model

STEPS, COMMENT = 20, 'it\'s "text" # $(id) \\'
SLOW = "import time\ndef centred(batch):\n    time.sleep(6)\n    return batch['rewards'] - batch['rewards'].mean()\n"


def queue(form):
    return subprocess.run(
        ["squeue", "--noheader", "--states=all", f"--format={form}"], capture_output=True, text=True
    ).stdout.strip()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "slow.py").write_text(SLOW)
    sections = {
        "cluster": {"nodes": 2},
        "algorithm": {"advantage": "slow.py:centred"},
        "train": {"steps": STEPS},
        "output": {"save_every": 3},
        "slurm": {"minutes": 3, "options": {"comment": COMMENT}},
    }
    print(runs.command("submit", runs.write_recipe(folder, save_model(folder / "model", "llama"), **sections)).stdout)
    assert queue("%k") == COMMENT
    runs.wait_until(lambda: runs.time.sleep(3) or queue("%T") in ("COMPLETED", "FAILED", "TIMEOUT", ""), 1500)
    print(log := next(folder.glob("run/logs/slurm-*.log")).read_text())
    assert queue("%T") == "COMPLETED"
    assert "Stopped by the time limit" in log and "Going on from" in log
    assert [row["step"] for row in runs.steps_of(folder / "run")] == list(range(1, STEPS + 1))
    assert (folder / "run/hf/model.safetensors").exists()
    print("Passed.")
