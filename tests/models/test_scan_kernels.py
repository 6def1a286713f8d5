"""The Triton kernels under the portable Mamba layer and Megatron's delta net, as far as they go without a GPU."""

import os
import subprocess
import sys

import pytest


def run(mode, **environment):
    command = [sys.executable, "-m", "tests.support.scan_kernels", mode]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_the_kernels_and_their_stand_ins_compute_the_recurrences_and_their_gradients():
    run("interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["90", "100"])
def test_the_kernels_compile_for_hopper_and_blackwell(architecture):
    compiled = set(run(architecture).split())
    assert {"causal_conv1d_bwd_kernel", "chunk_fwd_kernel_h", "chunk_bwd_kernel_dqkwg", "l2norm_fwd_kernel"} <= compiled
