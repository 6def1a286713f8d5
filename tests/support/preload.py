"""What the fork server imports."""

import gc
import importlib

from nemo_rl_mg.models import runtime

runtime.prepare("cpu")
importlib.import_module("tests.support.workers")
importlib.import_module("nemo_rl_mg.generation.transformers_engine")
gc.freeze()
