"""What a release stored opens in every later one. Never write tests/data/format-1 again: add a folder beside it.

It is a run of a tiny hybrid MoE at TP 2 and EP 2, with the checkpoint of step 2, and the metrics and model of step 3.
"""

import shutil

import pytest

from tests.conftest import ROOT
from tests.support import oracle, runs

STORED = ROOT / "tests/data/format-1"


def test_a_run_of_format_1_goes_on_as_it_did_when_it_was_written(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    wanted = runs.steps_of(folder / "run")[-1]
    resumed = runs.train(folder / "recipe.yaml", f"output.dir={folder / 'run'}")[-1]
    for name in ("step", "train/reward", "train/grad_norm", "train/kl_penalty", "train/lr"):
        assert resumed[name] == pytest.approx(wanted[name], rel=1e-4)
    oracle.assert_same_tensors(oracle.read_weights(folder / "run/hf"), oracle.read_weights(STORED / "step-3"), 1e-5)
