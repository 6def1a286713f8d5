"""What a fork server imports."""

import gc
import importlib
import os

from nemo_rl_mg.compat import simulated_gpu

device, layer_spec = os.environ["TESTS_MACHINE"].split()
if device == "simulated":
    simulated_gpu.install(8)
if device != "cuda":  # CUDA can't be forked once it has started
    runtime = importlib.import_module("nemo_rl_mg.models.runtime")
    runtime.prepare("cpu" if device == "cpu" else "cuda", layer_spec)
    importlib.import_module("nemo_rl_mg.policy.worker")
importlib.import_module("tests.support.workers")
if device == "cpu":
    importlib.import_module("nemo_rl_mg.inference.transformers_engine")
gc.freeze()
