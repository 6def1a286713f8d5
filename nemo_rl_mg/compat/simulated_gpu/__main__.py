"""Runs a module or a script on simulated GPUs: python -m nemo_rl_mg.compat.simulated_gpu GPUS nemo_rl_mg train ..."""

import argparse
import runpy
import sys

from nemo_rl_mg.compat.simulated_gpu import machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gpus", type=int)
parser.add_argument("program", help="a module, or a file that ends in .py")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

sys.argv = [options.program, *options.arguments]
with machine(options.gpus):
    if options.program.endswith(".py"):
        runpy.run_path(options.program, run_name="__main__")
    else:
        runpy.run_module(options.program, run_name="__main__")
