"""A cluster of two Ray nodes, each its own `ray start`, in a network namespace."""

import subprocess
import sys

import pytest

from tests.support import offline, runs

ON_TWO_NODES = """
import os, secrets, sys
from pathlib import Path
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
from nemo_rl_mg.commands.submit.ray_daemons import ray_node
from tests.support import runs

with ray_node("127.0.0.1") as head, ray_node("127.0.0.2", head):
    arguments = "train", sys.argv[1], f"cluster.address={head}"
    refusal = runs.command(*arguments, "cluster.nodes=3", "parallel.expert=2", status=2)
    assert "needs 3 nodes" in refusal.stderr, refusal.stderr
    runs.command(*arguments)
"""


@pytest.mark.slow
def test_a_run_trains_across_two_nodes(small_model, tmp_path):
    if not offline.is_possible():
        pytest.skip("this machine allows no network namespace")
    sections = {"cluster": {"nodes": 2, "devices_per_node": 2}, "parallel": {"tensor": 2, "expert": 4}}
    recipe = runs.write_recipe(tmp_path, small_model("qwen3_moe"), **sections)
    subprocess.run([*offline.PREFIX, tmp_path / "attempts", sys.executable, "-c", ON_TWO_NODES, recipe], check=True)
    steps = runs.steps_of(tmp_path / "run")
    assert steps[-1]["train/reward"] > steps[0]["train/reward"]
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    nodes = [(tmp_path / f"run/logs/trainer-{rank}.log").read_text().splitlines()[0].split()[-1] for rank in range(4)]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
