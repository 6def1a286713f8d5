"""The code of an earlier release, out of git's history."""

import os
import subprocess

from tests.conftest import ROOT

RELEASES = ["6633f5b"]


def check_out(commit, folder):
    """Returns the environment in which a command runs that release, or None if this copy has no such history."""
    archive = subprocess.run(["git", "archive", commit, "nemo_rl_mg", "recipes"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return os.environ | {"PYTHONPATH": str(folder)}
